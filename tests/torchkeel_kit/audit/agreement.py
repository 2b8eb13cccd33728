"""Compares the audit's predictions with the matrix's loads, on real wheels and every torch release.

    python -m tests.torchkeel_kit.audit.agreement [REQUIREMENT...]

It installs every torch release, which is too much for the test suite.
"""

import collections
import json
import subprocess
import sys
import tempfile

from packaging.specifiers import SpecifierSet

from torchkeel_kit import releases
from torchkeel_kit.artifacts import reader

from . import downloads

WHEELS = (
    "xformers==0.0.35",
    "torchaudio==2.11.1",
    "torchaudio==2.11.0",
    "torchaudio==2.10.0",
    "torchvision==0.25.0",
    "torchvision==0.28.0",
    "torchvision==0.29.2",
    "torchao==0.18.0",
    "bitsandbytes==0.50.2",
    "torchcodec==1.0.0",
    "xformers==0.0.33.post2",
)


def _keel(*words):
    command = [sys.executable, "-m", "torchkeel_kit", *map(str, words), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["artifacts"][0]


def _compare(requirement, release, tally):
    """Returns a word for the table."""
    try:
        wheel = downloads.wheel(requirement, release.python)
    except AssertionError:
        return "-"
    if release.python not in SpecifierSet(reader.read(wheel).requires_python):
        return "-"
    audit = _keel("audit", wheel)
    (cell,) = _keel("matrix", wheel, "--torch", release.minor)["cells"]
    loads = {step["subject"]: step for step in cell["steps"] if step["kind"] == "load"}
    assert loads, cell["reason"]
    for library in audit["libraries"]:
        if library["torch"]:
            verdict, step = library["torch"][release.version], loads[library["path"]]
            agrees = verdict["loads"] == (step["status"] == "passed")
            word = "undecided" if verdict["loads"] is None else "agree" if agrees else "differ"
            tally[word] += 1
            if word == "differ":
                print(f"\n{release.version} {library['path']}: {verdict} but {step}")
    predicted = {True: "yes", False: "NO", None: "?"}[audit["torch"][release.version]["loads"]]
    loaded = all(step["status"] == "passed" for step in loads.values() if step["counts"])
    imported = all(s["status"] == "passed" for s in cell["steps"] if s["kind"] == "import")
    return f"{predicted}/{'yes' if loaded else 'NO'}{'*' * (loaded and not imported)}"


def main(requirements):
    tally = collections.Counter()
    print("audit/matrix; * marks an import that fails although the libraries load")
    print("wheel", *releases.minors(), sep=" | ")
    for requirement in requirements:
        row = [_compare(requirement, releases.release(m), tally) for m in releases.minors()]
        print(requirement, *row, sep=" | ", flush=True)
    print("verdicts on single libraries:", dict(tally))
    return int(tally["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or WHEELS))
