{% set version = load_file_regex(load_file="../../src/torchkeel/_version.py", regex_pattern='"(.+)"', from_recipe_dir=True)[1] %}

package:
  name: torchkeel-flash-attn
  version: {{ version }}

source:
  path: ../..

build:
  number: 0
  noarch: python
  script: '"{{ PYTHON }}" -m pip install ./wheels/flash-attn --no-deps --no-build-isolation -v'

requirements:
  host:
    - python
    - pip
    - hatchling >=1.27
  run:
    - python >=3.10
    - torchkeel =={{ version }}

test:
  imports:
    - flash_attn

about:
  summary: torchkeel under the name flash_attn, for code that imports it. Not by flash-attn's authors
  license: Apache-2.0
  license_file: LICENSE
