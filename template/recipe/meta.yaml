{% set version = load_file_regex(load_file="../src/keel_template/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: keel-template
  version: {{ version }}

source:
  path: ..

build:
  number: 0
  script: '"{{ PYTHON }}" -m pip install . --no-deps --no-build-isolation --no-compile -v'
  # Through these, `keel build --format conda` lends the build its own kit.
  script_env:
    - KEEL_CACHE
    - KEEL_PYTHON
    - Keel_ROOT
    - CCACHE_COMPILERCHECK
  python_version_independent: true
  ignore_run_exports:
    - python
    - python_abi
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
    - scikit-build-core >=1.1
  run:
    - python >=3.10
    - pytorch >=2.10

test:
  imports:
    - keel_template

about:
  summary: A fused SwiGLU for every torch release
  license: LicenseRef-Proprietary
