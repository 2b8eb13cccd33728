"""The codes that the audit reports, and that a project may waive. docs/audit.md explains each."""

ERROR, WARNING = "error", "warning"

# Each code, with its usual severity.
CODES = {
    "not-installable": ERROR,
    "invalid-metadata": WARNING,
    "declared-range-too-wide": ERROR,
    "declared-range-too-narrow": WARNING,
    "no-declared-range": WARNING,
    "loads-nowhere": ERROR,
    "unknown-shim": ERROR,
    "unstable-abi": WARNING,
    "unstable-range": ERROR,
    "undecided": WARNING,
    "other-torch-build": WARNING,
    "borrowed-std": WARNING,
    "wrong-architecture": ERROR,
    "python-tag": ERROR,
    "glibc-too-new": ERROR,
    "libstdcxx-too-new": ERROR,
    "bundled-torch": ERROR,
    "bundled-driver": ERROR,
    "bundled-runtime": WARNING,
    "bundled-openmp": WARNING,
    "absolute-rpath": WARNING,
    "links-blas": WARNING,
    "links-libpython": ERROR,
    "conda-layout": ERROR,
    "conda-python-pin": WARNING,
}
