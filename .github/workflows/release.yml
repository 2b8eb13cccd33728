name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  kernels:
    permissions: &release
      attestations: write
      contents: write
      id-token: write
      pages: write
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      backends: '["cpu", "cuda", "rocm", "xpu", "python"]'
      formats: wheel sdist conda
      torch: all
      attest: true
      site-branch: gh-pages

  kit:
    needs: kernels
    permissions: *release
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      project: wheels/kit
      name: kit
      backends: '["python"]'
      formats: wheel sdist conda
      attest: true
      site-branch: gh-pages
