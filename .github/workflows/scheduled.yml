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
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          ref: gh-pages
          path: site
          persist-credentials: false
      - uses: actions/setup-python@v6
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
      - uses: actions/checkout@v5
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
