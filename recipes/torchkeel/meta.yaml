{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  script: '"{{ PYTHON }}" -m pip install . --no-deps --no-build-isolation --no-compile -v'
  script_env:
    - KEEL_CACHE
    - KEEL_RECEIPT
    - CCACHE_COMPILERCHECK
  # The library uses no CPython API, so one package serves every Python.
  python_version_independent: true
  ignore_run_exports:
    - python
    - python_abi
  # It has no RPATH to relocate: torch is imported first, and has loaded all that it needs.
  binary_relocation: false
  missing_dso_whitelist:
    - "*/libtorch_cpu.so"

requirements:
  build:
    - {{ compiler("cxx") }}
    - {{ stdlib("c") }}
    - ccache
    - cmake >=3.25
    - ninja
  # Not libtorch, whose run export would pin one torch minor. The build links against stubs.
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

test:
  commands:
    - python -m torchkeel selftest

about:
  summary: PyTorch kernels that are built once and run on every torch release
  license: Apache-2.0
  license_file: LICENSE
