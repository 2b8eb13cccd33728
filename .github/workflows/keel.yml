# Builds, audits, runs and publishes any project that uses the kit, through the kit's CI scripts.
name: keel

on:
  workflow_call:
    inputs:
      kit:
        description: Where pip gets the kit, as a path or an address
        type: string
        required: true
      project:
        description: The folder with the project's pyproject.toml
        type: string
        default: .
      name:
        description: Of the uploaded files; give each call in one workflow its own
        type: string
        default: dist
      backends:
        description: A JSON list; each backend is built in a job of its own
        type: string
        default: '["cpu"]'
      formats:
        description: Any of wheel, sdist and conda, with spaces between
        type: string
        default: wheel
      receipt:
        type: string
        default: ""
      submodules:
        description: Whether to check the submodules out, and build from them
        type: boolean
        default: false
      torch:
        description: The releases to run beside, as for `keel matrix --torch`
        type: string
        default: oldest,newest
      runner:
        description: For the matrix; one with a GPU also runs the tests on that
        type: string
        default: ubuntu-24.04
      site-branch:
        description: An existing branch to publish to; the caller must grant `contents` and `pages` write
        type: string
        default: ""

env:
  KIT: ${{ inputs.kit }}
  PROJECT: ${{ inputs.project }}
  KEEL_DIST: ${{ github.workspace }}/dist

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(inputs.backends) }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: inputs.submodules
        run: git submodule update --init --checkout --depth 1
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "${KIT:?Set the input kit to the path or address of the kit}"
      # A job starts from its own backend's last store, or else from any other's.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/ccache
          key: ccache-${{ inputs.name }}-${{ matrix.backend }}-${{ github.run_id }}
          restore-keys: |
            ccache-${{ inputs.name }}-${{ matrix.backend }}-
            ccache-
      - name: Build
        env:
          BACKEND: ${{ matrix.backend }}
          FORMATS: ${{ inputs.formats }}
          RECEIPT: ${{ inputs.receipt }}
        run: |
          read -ra formats <<<"$FORMATS"
          "$(keel path ci)/build" "$PROJECT" --backend "$BACKEND" --receipt "$RECEIPT" \
            "${formats[@]/#/--format=}"
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ inputs.name }}.${{ matrix.backend }}
          path: dist
          if-no-files-found: error

  prove:
    needs: build
    runs-on: ${{ inputs.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$KIT"
      - uses: actions/download-artifact@v7
        with:
          pattern: ${{ inputs.name }}.*
          path: dist
          merge-multiple: true
      - name: Audit
        run: |
          "$(keel path ci)/audit" "$PROJECT"
      - name: Matrix
        env:
          TORCH: ${{ inputs.torch }}
          # A hosted runner's disk holds one torch at a time.
          UV_NO_CACHE: "1"
        run: |
          "$(keel path ci)/matrix" "$PROJECT" --torch "$TORCH" --disk-budget 0
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: ${{ inputs.name }}
          path: dist

  publish:
    if: inputs.site-branch != ''
    needs: prove
    runs-on: ubuntu-24.04
    concurrency: site-${{ inputs.site-branch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.site-branch }}
          path: site
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$KIT"
      - uses: actions/download-artifact@v7
        with:
          name: ${{ inputs.name }}
          path: dist
      - name: Publish
        run: |
          git -C site config user.name "$GITHUB_ACTOR"
          git -C site config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          "$(keel path ci)/publish" "$PROJECT" site --title "${GITHUB_REPOSITORY#*/}"
          git -C site push
      # A push with the workflow's own token starts no build of GitHub Pages.
      - name: Ask GitHub Pages to build the site
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          has_pages=$(gh api "repos/$GITHUB_REPOSITORY" --jq .has_pages)
          if [ "$has_pages" = true ]; then
            gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
          fi
