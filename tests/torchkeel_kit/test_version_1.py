"""What release 0.1.0 stored, and the fields of its reports.

That release wrote the files in version_1/, from packages that audit/builders.py made: a site with a
wheel, an sdist and a conda package of `ext` and a conda package of `tool`, and the wheel's reports.
"""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pages

from .audit import builders as make
from .audit.running import keel
from .index.sites import (
    DIST,
    SITE,
    change,
    channel,
    contents,
    index,
    listed,
    package,
    refused,
    remove,
    resolved,
    wheel,
)
from .matrix import fake_torch

STORED = Path(__file__).with_name("version_1")
WHEEL = SITE / f"files/ext-1.0-{make.LINUX}.whl"


@pytest.fixture(autouse=True)
def _site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    subprocess.run(["tar", "-xzf", STORED / "site.tar.gz"], check=True)
    Path("site").rename(SITE)
    DIST.mkdir()


def read(path):
    return json.loads(path.read_text())


def test_a_site_opens_whole_and_can_be_added_to():
    before, grid, catalogue = contents(), pages.grid(SITE), read(SITE / "catalogue.json")
    commands = pages.commands(SITE, "ext")
    added = [wheel("2.0", ["torch>=2.10"], extra="Provides-Extra: cuda"), package(version="2.0")]
    assert index().status == 0
    after = contents()
    assert all(after[name] == before[name] for name in before if "-1.0" in name)
    assert listed() == [WHEEL.name, "ext-1.0.tar.gz", added[0].name]
    assert channel() == ["ext-1.0-0.conda", added[1].name]
    assert channel("noarch") == ["tool-1.0-0.tar.bz2"]
    assert all(pages.grid(SITE)[name][: len(row)] == row for name, row in grid.items())
    assert (grid[WHEEL.name][1], pages.commands(SITE, "ext")) == ("passed", commands)
    assert pages.elements(SITE / "index.html", "h1")[0].text == "Ours & yours"
    entries = {entry["path"]: entry for entry in read(SITE / "catalogue.json")["files"]}
    for old in catalogue["files"]:
        whole = {**old, "requires": ["torch>=2.10"] if old["requires"] else []}
        assert whole.items() <= entries[old["path"]].items()
    assert resolved("ext<2", "--exclude-newer", "2099-01-01") == "ext==1.0"


def test_the_channel_says_of_a_package_what_conda_index_said():
    stored = {page: read(page) for page in SITE.glob("conda/*/repodata.json")}
    for page in stored:
        page.unlink()
    shutil.copy(STORED / "matrix.json", DIST)
    assert index().status == 0
    for page, old in stored.items():
        assert {**read(page), "removed": []} == old


def test_its_releases_are_guarded_and_can_be_withdrawn():
    wheel("1.0.0")
    refused("with other bytes")
    assert (remove("ext==1.0", "tool==1.0").status, pages.grid(SITE)) == (0, {})
    assert [*SITE.rglob("ext*"), *SITE.rglob("tool*")] == []


def test_it_is_verified_as_it_is_and_its_releases_can_be_yanked():
    before = contents()
    assert (change("--verify").status, contents()) == (0, before)
    assert (change("--yank", "ext==1.0").status, pages.commands(SITE, "ext")) == (0, {})
    assert (resolved("ext"), resolved("ext==1.0"), change("--verify").status) == ("", "ext==1.0", 0)
    assert (change("--unyank", "ext==1.0").status, resolved("ext")) == (0, "ext==1.0")
    after = contents()
    assert all(after[name] == before[name] for name in before if "-1.0" in name)


def test_the_dead_links_of_a_withdrawal_by_hand_go():
    catalogue = read(SITE / "catalogue.json")
    for entry in catalogue["files"]:
        (SITE / entry["path"]).unlink()
    (SITE / "catalogue.json").write_text(json.dumps({**catalogue, "files": []}))
    wheel(name="other")
    assert (index().status, channel(), (SITE / "simple/ext").exists()) == (0, [], False)


def fields(value, path=""):
    """Each place in a report that holds something, with the type of that."""
    if isinstance(value, dict):
        return {field for key in value for field in fields(value[key], f"{path}/{key}")}
    if isinstance(value, list) and value:
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {(path, type(value))}


def test_the_audits_json_keeps_its_fields():
    new, old = (
        json.loads(keel("audit", WHEEL, "absent.whl", "--json").out),
        read(STORED / "audit.json"),
    )
    assert (new["schema"], fields(old) - fields(new)) == (1, set())


def test_the_matrixs_json_and_junit_keep_their_fields(tmp_path, monkeypatch):
    torch = fake_torch.index(tmp_path / "index", {"2.10.0": (make.SHIM_2_10,)})
    monkeypatch.setenv("UV_DEFAULT_INDEX", torch)
    result = keel("matrix", WHEEL, "--torch=2.10", "--test=true", "--json", "--junit=matrix.xml")
    new, old = json.loads(result.out), read(STORED / "matrix.json")
    assert (new["schema"], fields(old) - fields(new)) == (1, set())

    def attributes(path):
        return {(e.tag, key) for e in ElementTree.parse(path).iter() for key in ("", *e.attrib)}

    assert attributes(STORED / "matrix.xml") <= attributes("matrix.xml")
