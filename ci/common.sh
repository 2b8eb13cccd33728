# shellcheck shell=bash
# What build, audit, matrix and publish share. Each takes a project's folder first, and works on
# the files in KEEL_DIST, which is that project's dist/ by default. Reports go there as well.
set -euo pipefail
shopt -s nullglob

fail() {
  echo "$(basename "$0"): error: $1" >&2
  exit 2
}

[ $# -gt 0 ] || fail "no project is named. Usage: $(basename "$0") ${usage:?}"
[ -f "$1/pyproject.toml" ] || fail "$1 has no pyproject.toml. Name the project's top folder."
command -v keel >/dev/null || fail "keel is not on PATH. Install the kit from your clone of torchkeel: pip install ./wheels/kit"
project=$(realpath -- "$1")
dist=$(realpath -m -- "${KEEL_DIST:-$project/dist}")

program=$(realpath -s -- "$(command -v keel)")

# Runs keel, and passes on a signal that only this script gets, which would leave keel running.
keel() {
  # A shell ignores these two in the background, and so would every test that keel runs.
  (trap - INT QUIT && exec "$program" "$@") &
  trap 'kill $! && wait $!; exit 143' HUP INT TERM
  wait $!
  trap - HUP INT TERM
}

# Sets `artifacts` to the wheels and conda packages that were built.
find_artifacts() {
  artifacts=("$dist"/*.whl "$dist"/*.conda "$dist"/*.tar.bz2)
  [ ${#artifacts[@]} -gt 0 ] || fail "$dist has no wheel or conda package. Run the build first."
}
