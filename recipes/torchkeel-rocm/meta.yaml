{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel-rocm
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  # This clang compiles host code too, against gcc's libstdc++ and the sysroot.
  script:
    - export CXX="$BUILD_PREFIX/bin/clang++ --no-default-config --target=$HOST --sysroot=$CONDA_BUILD_SYSROOT --gcc-toolchain=$BUILD_PREFIX"
    - '"{{ PYTHON }}" -m pip install ./wheels/rocm --no-deps --no-build-isolation --no-compile -v'
  script_env:
    - KEEL_CACHE
    - KEEL_RECEIPT
    - CCACHE_COMPILERCHECK
  python_version_independent: true
  ignore_run_exports:
    - python
    - python_abi
  # Relocation would also run patchelf, which is known to corrupt device code.
  binary_relocation: false
  # The vendor's runtime must be the very copy that torch has loaded, so it is no dependency.
  missing_dso_whitelist:
    - "*/libtorch_cpu.so"
    - "*/libtorch_hip.so"
    - "*/libamdhip64.so.*"

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ stdlib("c") }}
    - clangxx 20.1.8.*
    - clang-tools 20.1.8.*
    - lld 20.1.8.*
    - rocm-device-libs 6.4.3.*
    - ccache
    - cmake >=3.25
    - ninja
  host:
    - python
    - pip
    - filelock >=3.13
    - msgspec >=0.19
    - python-uv >=0.9
    - remotezip >=0.12
    - scikit-build-core >=1.1
  run:
    - python >=3.10
    - pytorch >=2.10
    - torchkeel =={{ version }}

test:
  imports:
    - torchkeel_rocm

about:
  summary: torchkeel's kernels for AMD GPUs, for torch built with ROCm 7
  license: Apache-2.0
  license_file: LICENSE
