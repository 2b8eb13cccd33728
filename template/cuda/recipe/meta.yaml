{% set version = load_file_regex(load_file="../../src/keel_template/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: keel-template-cuda
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  script: '"{{ PYTHON }}" -m pip install ./cuda --no-deps --no-build-isolation --no-compile -v'
  # Through these, `keel build --format conda` lends the build its own kit.
  script_env:
    - KEEL_CACHE
    - KEEL_PYTHON
    - Keel_ROOT
    - CCACHE_COMPILERCHECK
  python_version_independent: true
  # The CUDA runtime is static and hidden, so the package is tied to no CUDA major.
  ignore_run_exports:
    - cuda-version
    - python
    - python_abi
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
  # Not libtorch, whose run export would pin one torch minor. The build links against stubs.
  host:
    - python
    - pip
    - scikit-build-core >=1.1
  run:
    - python >=3.10
    - pytorch >=2.10
    - keel-template =={{ version }}

test:
  imports:
    - keel_template_cuda

about:
  summary: keel-template's kernels for NVIDIA GPUs, for torch built with CUDA 12 or 13
  license: LicenseRef-Proprietary
