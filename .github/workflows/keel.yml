# Builds, audits, runs and publishes any project that uses the kit, through the kit's CI scripts.
name: keel

on:
  workflow_call:
    inputs:
      kit:
        description: Where pip gets the kit, as a path or an address; needed unless the secret is given
        type: string
        default: ""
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
      arch:
        description: x86_64 or aarch64; by default the build runner's
        type: string
        default: ""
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
        description: For the matrix, as a label or a JSON list of them; with a GPU, the tests also run on that
        type: string
        default: ubuntu-24.04
      build-runner:
        description: For the other jobs, as a label or a JSON list of them
        type: string
        default: ubuntu-24.04
      index-url:
        description: A mirror of PyPI
        type: string
        default: ""
      conda-channel:
        description: A mirror of conda-forge
        type: string
        default: ""
      attest:
        description: Whether to sign where the packages were built; the caller must grant `id-token` and `attestations` write
        type: boolean
        default: false
      site-branch:
        description: The branch to publish to; for its own repository, the caller must grant `contents` and `pages` write
        type: string
        default: ""
      site-repository:
        description: OWNER/NAME, if the site is in another repository; needs the secret site-token
        type: string
        default: ""
      site-url:
        description: Where the site is served, for the commands on its front page
        type: string
        default: ""
      site-environment:
        description: A GitHub environment whose rules, such as a review, guard the publishing
        type: string
        default: ""
    secrets:
      kit:
        description: In place of the input, if the address holds a login
      index-url:
        description: In place of the input, if the address holds a login
      conda-channel:
        description: In place of the input, if the address holds a login
      site-token:
        description: A token that may write to the site's repository

env:
  PROJECT: ${{ inputs.project }}
  KEEL_DIST: ${{ github.workspace }}/dist

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(inputs.backends) }}
    runs-on: &runner ${{ startsWith(inputs.build-runner, '[') && fromJSON(inputs.build-runner) || inputs.build-runner }}
    permissions:
      contents: read
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - if: inputs.submodules
        run: git submodule update --init --checkout --depth 1
      - &python
        uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      # A mirror that isn't named leaves the runner's own. The kit gets a new environment, since a
      # self-hosted runner keeps what an earlier job installed. Every job needs these logins, which
      # only read, so no environment guards them.
      - &kit
        name: Install the kit
        env:
          KIT: ${{ secrets.kit || inputs.kit }} # zizmor: ignore[secrets-outside-env]
          INDEX: ${{ secrets.index-url || inputs.index-url }} # zizmor: ignore[secrets-outside-env]
          CHANNEL: ${{ secrets.conda-channel || inputs.conda-channel }} # zizmor: ignore[secrets-outside-env]
        run: |
          if [ -n "$INDEX" ]; then
            export PIP_INDEX_URL=$INDEX
            printf '%s\n' "PIP_INDEX_URL=$INDEX" "UV_DEFAULT_INDEX=$INDEX" >>"$GITHUB_ENV"
          fi
          [ -z "$CHANNEL" ] || echo "KEEL_CONDA_CHANNEL=$CHANNEL" >>"$GITHUB_ENV"
          python -m venv "$RUNNER_TEMP/kit"
          "$RUNNER_TEMP/kit/bin/pip" install "${KIT:?Set the input kit to the path or address of the kit}"
          echo "$RUNNER_TEMP/kit/bin" >>"$GITHUB_PATH"
      # A job starts from its own backend's last store, or else from any other's. What is to be
      # attested is compiled from its sources.
      - if: ${{ !inputs.attest }}
        uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/ccache
          key: ccache-${{ inputs.name }}-${{ matrix.backend }}-${{ github.run_id }}
          restore-keys: |
            ccache-${{ inputs.name }}-${{ matrix.backend }}-
            ccache-
      - name: Build
        env:
          ARCH: ${{ inputs.arch }}
          BACKEND: ${{ matrix.backend }}
          FORMATS: ${{ inputs.formats }}
          RECEIPT: ${{ inputs.receipt }}
        run: |
          read -ra formats <<<"$FORMATS"
          "$(keel path ci)/build" "$PROJECT" --backend "$BACKEND" --receipt "$RECEIPT" \
            "${formats[@]/#/--format=}" ${ARCH:+"--arch=$ARCH"}
      # With the debug symbols in dist/debug, which gdb finds through the hidden folder .build-id.
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: ${{ inputs.name }}.${{ matrix.backend }}
          path: dist
          include-hidden-files: true
          if-no-files-found: error

  prove:
    needs: build
    runs-on: ${{ startsWith(inputs.runner, '[') && fromJSON(inputs.runner) || inputs.runner }}
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *kit
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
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
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: ${{ inputs.name }}
          path: dist
          include-hidden-files: true

  # This job and the next have the caller's permissions. If they named more than some caller grants,
  # GitHub would refuse that caller's whole workflow, even where they are skipped.
  attest:
    if: inputs.attest
    needs: prove
    runs-on: *runner
    steps:
      # The builds' own files, which no test can have changed. None of the project's code runs here.
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          pattern: ${{ inputs.name }}.*
          path: ${{ runner.temp }}/built
          merge-multiple: true
      - uses: actions/attest@59d89421af93a897026c735860bf21b6eb4f7b26 # v4.1.0
        with:
          subject-path: |
            ${{ runner.temp }}/built/*.whl
            ${{ runner.temp }}/built/*.conda
            ${{ runner.temp }}/built/*.tar.*

  # No `concurrency`: GitHub keeps one job of a group waiting, and cancels the one before it, whose
  # release would be lost. The script starts again if another push comes first.
  publish:
    if: ${{ inputs.site-branch != '' && !cancelled() && needs.prove.result == 'success' && (needs.attest.result == 'success' || !inputs.attest) }}
    needs: [prove, attest]
    environment: ${{ inputs.site-environment }}
    runs-on: *runner
    steps:
      - *checkout
      - *python
      - *kit
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: ${{ inputs.name }}
          path: dist
      - name: Publish
        env:
          BRANCH: ${{ inputs.site-branch }}
          SHARED: ${{ inputs.site-repository }}
          URL: ${{ inputs.site-url }}
          KEEL_SITE_TOKEN: ${{ secrets.site-token || github.token }}
        run: |
          export GIT_AUTHOR_NAME=$GITHUB_ACTOR GIT_AUTHOR_EMAIL=$GITHUB_ACTOR@users.noreply.github.com
          options=("--branch=$BRANCH")
          [ -n "$SHARED" ] || options+=("--title=${GITHUB_REPOSITORY#*/}")
          [ -z "$URL" ] || options+=("--url=$URL")
          "$(keel path ci)/publish" "$PROJECT" "$GITHUB_SERVER_URL/${SHARED:-$GITHUB_REPOSITORY}" "${options[@]}"
      # A push with the workflow's own token starts no build of GitHub Pages.
      - name: Ask GitHub Pages to build the site
        if: inputs.site-repository == ''
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          has_pages=$(gh api "repos/$GITHUB_REPOSITORY" --jq .has_pages)
          if [ "$has_pages" = true ]; then
            gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
          fi
