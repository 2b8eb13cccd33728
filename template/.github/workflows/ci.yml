name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  packages:
    uses: ./.github/workflows/keel.yml
    with:
      kit: ${{ vars.KEEL_KIT }}
      backends: '["cpu", "cuda"]'
      formats: wheel sdist conda
