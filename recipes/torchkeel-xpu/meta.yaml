{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel-xpu
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  # This clang compiles host code too, against gcc's libstdc++ and the sysroot.
  script:
    - export CXX="$BUILD_PREFIX/bin/icpx --target=$HOST --sysroot=$CONDA_BUILD_SYSROOT --gcc-toolchain=$BUILD_PREFIX"
    - '"{{ PYTHON }}" -m pip install ./wheels/xpu --no-deps --no-build-isolation --no-compile -v'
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
    - "*/libtorch_xpu.so"
    - "*/libsycl.so.*"

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ stdlib("c") }}
    - dpcpp_impl_linux-64 2025.3.2.*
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
    - torchkeel_xpu

about:
  summary: torchkeel's kernels for Intel GPUs, for torch built with oneAPI 2025
  license: Apache-2.0
  license_file: LICENSE
