name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  pages: write

jobs:
  kernels:
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      backends: '["cpu", "cuda", "rocm", "xpu", "python"]'
      formats: wheel sdist conda
      torch: all
      site-branch: gh-pages

  kit:
    needs: kernels
    uses: ./.github/workflows/keel.yml
    with:
      kit: ./wheels/kit
      project: wheels/kit
      name: kit
      backends: '["python"]'
      formats: wheel sdist conda
      site-branch: gh-pages
