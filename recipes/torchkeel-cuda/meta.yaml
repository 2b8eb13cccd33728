{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel-cuda
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  script: '"{{ PYTHON }}" -m pip install ./wheels/cuda --no-deps --no-build-isolation --no-compile -v'
  script_env:
    - KEEL_CACHE
    - KEEL_RECEIPT
    - CCACHE_COMPILERCHECK
  python_version_independent: true
  # The CUDA runtime is static and hidden, so the package is tied to no CUDA major.
  ignore_run_exports:
    - cuda-version
    - python
    - python_abi
  # Relocation would also run patchelf, which is known to corrupt device code.
  binary_relocation: false
  missing_dso_whitelist:
    - "*/libtorch_cpu.so"
    - "*/libtorch_cuda.so"

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ compiler("cuda") }}
    - {{ stdlib("c") }}
    - ccache
    - cmake >=3.25
    - ninja
  host:
    - python
    - pip
    - filelock >=3.13
    - msgspec >=0.19
    - py-rattler >=0.26
    - python-uv >=0.9
    - pyyaml >=6
    - remotezip >=0.12
    - scikit-build-core >=1.1
  run:
    - python >=3.10
    - pytorch >=2.10
    - torchkeel =={{ version }}

test:
  imports:
    - torchkeel_cuda

about:
  summary: torchkeel's kernels for NVIDIA GPUs, for torch built with CUDA 12 or 13
  license: Apache-2.0
  license_file: LICENSE
