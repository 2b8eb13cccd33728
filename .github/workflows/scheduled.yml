name: Scheduled

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The last release's published files and its own tests, beside whatever torch is newest today.
  newest-torch:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: gh-pages
          path: site
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: pip install ./wheels/kit
      - name: Matrix
        run: |
          tag=$(git describe --tags --abbrev=0 --match 'v*')
          git worktree add release "$tag"
          mkdir release/dist
          cp site/files/*-"${tag#v}"-*.whl site/conda/*/*-"${tag#v}"-*.conda release/dist
          ci/matrix release --torch latest

  slow:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
      - run: ci/pixi run slow

  submodules:
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      backends: '["cpu", "cuda", "rocm", "xpu"]'
      submodules: true
