{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel-kit
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  noarch: python
  script: '"{{ PYTHON }}" -m pip install ./wheels/kit --no-deps --no-build-isolation -v'
  entry_points:
    - keel = torchkeel_kit.cli:main

requirements:
  host:
    - python
    - pip
    - hatchling >=1.27
  run:
    - python >=3.10
    - auditwheel >=6.4
    - backports.zstd >=1
    - filelock >=3.30
    - httpx >=0.27
    - jinja2 >=3.1
    - junitparser >=4
    - msgspec >=0.19
    - packaging >=24.2
    - pip >=23
    - py-rattler >=0.26
    - pyelftools >=0.31
    - python-build >=1.2
    - python-uv >=0.9
    - pyyaml >=6
    - remotezip >=0.12
    - rich >=13
    - tomli >=2
    - unearth >=0.18

test:
  commands:
    - keel --help

about:
  summary: Build a PyTorch extension once on the stable ABI, and prove where it loads
  license: Apache-2.0
  license_file: LICENSE
