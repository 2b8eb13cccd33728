name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  packages:
    permissions:
      attestations: write
      contents: write
      id-token: write
      pages: write
    uses: ./.github/workflows/keel.yml
    with:
      kit: ${{ vars.KEEL_KIT }}
      backends: '["cpu", "cuda"]'
      formats: wheel sdist conda
      # A private repository can attest only on GitHub Enterprise Cloud.
      attest: ${{ !github.event.repository.private }}
      # Nothing is published until the repository has this variable.
      site-branch: ${{ vars.KEEL_SITE_BRANCH }}
      site-repository: ${{ vars.KEEL_SITE_REPOSITORY }}
    secrets:
      site-token: ${{ secrets.KEEL_SITE_TOKEN }}
