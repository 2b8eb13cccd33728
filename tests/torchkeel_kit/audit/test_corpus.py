"""The audit's verdicts on published packages, against real imports. Run with -s for the table."""

import collections
import platform
import sys
from pathlib import Path

import pytest

from torchkeel_kit import releases

from . import downloads, trials
from .running import audit

MINORS = ("2.10", "2.14", "2.16")
PYTHON = "{}.{}".format(*sys.version_info)
# In the corpus, marks a package whose libraries only serve releases that lack its feature.
BACKPORT = "import-only"


def corpus():
    lines = Path(__file__).with_name("corpus.txt").read_text().splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def works(bench, wheel, module, also):
    """The import succeeds, and one of the libraries that link torch loads, if it has any.

    None where its dependencies can't be installed beside that torch.
    """
    if complaint := bench.install(wheel, [name for name in also if name != BACKPORT]):
        assert "No solution found" in complaint, complaint
        return None
    libraries = [] if BACKPORT in also else trials.torch_libraries(wheel)
    result = bench.run(module, libraries)
    return not result["error"] and bool(result["loaded"] or result["loadable"] or not libraries)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != releases.ARCHITECTURE, reason="the facts are of x86-64")
def test_no_verdict_is_wrong_and_few_are_undecided(tmp_path):
    benches = {m: trials.Bench(tmp_path / m, releases.release(m).version) for m in MINORS}
    cells = collections.defaultdict(list)
    for requirement, module, *also in corpus():
        wheel = downloads.wheel(requirement, PYTHON)
        verdicts = audit(wheel, "--deps").report["torch"]
        for minor, bench in benches.items():
            real, said = works(bench, wheel, module, also), verdicts[bench.version]["loads"]
            word = "right" if said == real else "undecided" if said is None else "wrong"
            cells["not installable" if real is None else word].append((requirement, minor))
            print(requirement, minor, f"works: {real}; audit: {said}", flush=True)
    print({word: len(found) for word, found in cells.items()})
    compared = [*cells["right"], *cells["undecided"], *cells["wrong"]]
    counts = collections.Counter(requirement for requirement, _ in compared)
    assert len({r.partition("==")[0] for r, count in counts.items() if count == len(MINORS)}) >= 50
    assert cells["wrong"] == []
    assert len(cells["undecided"]) <= len(compared) / 10, cells["undecided"]
