"""`keel index --verify`, and a catalogue that is damaged."""

import json

import pytest

from ..audit import builders as make
from .sites import DIST, SITE, change, contents, flip, index, package, report, sdist, wheel

WHEEL, PACKAGE = f"files/ext-1.0-{make.LINUX}.whl", "conda/linux-64/ext-1.0-0.conda"
PAGE, REPODATA = "simple/ext/index.html", "conda/linux-64/repodata.json"


@pytest.fixture(autouse=True)
def _published(_in_an_empty_folder):
    report(wheel(), ("2.11", "passed", "cpu"))
    sdist(), package(), wheel("2.0")
    # What `keel build` keeps beside the packages.
    (DIST / "debug").mkdir()
    (DIST / "debug/libk.so.debug").write_bytes(make.stable())
    assert index("--title", "Ours").status == 0
    assert change("--yank", "ext==2.0").status == 0


def faults():
    before, result = contents(), change("--verify")
    assert contents() == before
    return result.status, result.out.splitlines()


def test_a_whole_site_with_files_of_the_users():
    (SITE / "files/notes.txt").touch()
    assert faults() == (0, [f"{SITE}: every page and package is as it was published (4 checked)"])


def test_every_damaged_file_is_named():
    flip(SITE / WHEEL), flip(SITE / PACKAGE)
    (SITE / f"{WHEEL}.metadata").unlink()
    status, lines = faults()
    assert status == 1
    assert [line.partition(": ")[0] for line in lines] == [PACKAGE, WHEEL, f"{WHEEL}.metadata"]
    assert (change("--remove", "ext==1.0").status, faults()[0]) == (0, 0)


@pytest.mark.parametrize(
    ("page", "old", "new", "fault"),
    [
        (PAGE, ' data-yanked=""', "", "says other things of ext-2.0"),
        (PAGE, "tar.gz#sha256=", "tar.gz#sha256=0", "says other things of ext-1.0.tar.gz"),
        (PAGE, "</body>", '<a href="other.whl">', "lists other.whl, which the catalogue doesn't"),
        ("simple/index.html", "<a ", "<b ", "doesn't list ext/"),
        (REPODATA, '"pytorch >=2.9"', '"a b c d ["', "says other things of ext-1.0-0.conda"),
        (REPODATA, "{", "", "is damaged"),
        *((page, None, None, "is missing") for page in (PAGE, REPODATA, "index.html")),
    ],
)
def test_a_damaged_page_is_named_and_written_again(page, old, new, fault):
    before, path = contents(), SITE / page
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    status, (line,) = faults()
    assert (status, line.startswith(f"{page}: {fault}")) == (1, True), line
    assert (change("--refresh").status, contents()) == (0, before)


def test_a_withdrawn_file_that_came_back():
    data = (SITE / WHEEL).read_bytes()
    change("--remove", "ext==1.0")
    (SITE / WHEEL).write_bytes(data)
    assert faults() == (1, [f"{WHEEL}: was withdrawn, and is still there"])


def test_it_is_not_mixed_with_a_change():
    results = index("--verify"), change("--verify", "--yank=ext==1.0")
    assert [(r.status, "Run it by itself" in r.err) for r in results] == [(2, True)] * 2


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "\0\xff",
        "[" * 100_000,
        '{"schema": "2", "files": []}',
        '{"files": []}',
        {"path": "files/../../x"},
        {"path": "files/a.whl"},
        {"name": "../x"},
        {"sha256": "abc"},
        {"requires": ["a b\nc"]},
        {"audit": {"2.10": ["maybe", ""]}},
        {"audit": {"new": ["yes", ""]}},
        {"yanked": True},
    ],
    ids=lambda damage: str(damage)[:24].encode("unicode_escape").decode(),
)
def test_a_damaged_catalogue_gets_one_line_and_changes_nothing(damage):
    path = SITE / "catalogue.json"
    if isinstance(damage, dict):
        stored = json.loads(path.read_text())
        next(entry for entry in stored["files"] if entry["path"] == WHEEL).update(damage)
        damage = json.dumps(stored)
    path.write_text(damage, "latin-1")
    before = contents()
    for result in (index(), change("--verify"), change("--yank=ext==1.0")):
        assert (result.status, result.err.count("\n"), contents()) == (2, 1, before)
        assert "catalogue.json is damaged" in result.err
