name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0  # Tests take the last release's files from the history.
          persist-credentials: false
      # .ci/run needs 26 GB, and a hosted runner promises 14. These SDKs take about 25 more.
      - name: Make room
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift \
            /opt/hostedtoolcache/CodeQL
          free=$(df --output=avail --block-size=1GB . | tail -n 1)
          [ "$free" -ge 30 ] || { echo "::error::Only $((free)) GB is free. Use a larger runner."; exit 1; }
      - run: .ci/run

  packages:
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      backends: '["cpu", "cuda", "rocm", "xpu"]'
      formats: wheel sdist conda
      receipt: ci
