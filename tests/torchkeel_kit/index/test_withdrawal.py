"""`keel index --remove`."""

import shutil

import pytest

import pages

from ..audit.running import keel
from .sites import (
    DIST,
    SITE,
    channel,
    contents,
    index,
    listed,
    package,
    refused,
    remove,
    report,
    resolved,
    sdist,
    wheel,
)


@pytest.fixture(autouse=True)
def _published(_in_an_empty_folder):
    report(wheel(), ("2.11", "passed", "cpu"))
    sdist(), package()
    assert index().status == 0


def test_the_last_release_is_gone_and_stays_gone():
    assert remove("Ext==1.0.0").status == 0
    after = contents()
    assert [name for name, data in after.items() if b"ext" in data and "json" in name] == [
        str(SITE / "catalogue.json")
    ]
    assert (list(SITE.rglob("ext*")), pages.grid(SITE), channel()) == ([], {}, [])
    assert (pages.elements(SITE / "simple/index.html", "a"), resolved("ext")) == ([], "")
    again = index()
    assert (again.status, again.err.count("was withdrawn"), contents()) == (0, 3, after)
    assert (remove("ext==1.0").status, contents()) == (0, after)


def test_the_other_releases_stay_even_if_the_same_call_adds_them():
    path, conda = wheel("0.9"), package(version="0.9")
    assert index("--remove", "ext==1.0").status == 0
    assert (listed(), channel(), resolved("ext")) == ([path.name], [conda.name], "ext==0.9")


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda: wheel(files={"ext/new.py": ""}),
        lambda: wheel("1.0.0", tag="py3-none-manylinux_2_34_x86_64"),
        lambda: package(build="1"),
    ],
)
def test_no_other_file_brings_it_back(rebuild):
    remove("ext==1.0")
    rebuild()
    refused("was withdrawn, and")


def test_one_file_of_a_release():
    assert (remove("ext-1.0-0.conda").status, len(listed()), channel()) == (0, 2, [])
    package(text="other")
    refused("with other bytes")
    package(build="1")
    (DIST / "ext-1.0-0.conda").unlink()
    assert (index().status, channel()) == (0, ["ext-1.0-1.conda"])


def test_a_release_whose_files_are_damaged_or_lost():
    shutil.rmtree(SITE / "files")
    (SITE / "conda/linux-64/ext-1.0-0.conda").write_text("")
    assert (remove("ext==1.0").status, list(SITE.rglob("ext*"))) == (0, [])


def test_a_page_that_somebody_else_added_stays():
    page = SITE / "simple/torch/index.html"
    page.parent.mkdir()
    page.write_text('<a href="https://example.org/torch.whl">torch.whl</a>')
    assert (remove("ext==1.0").status, page.exists()) == (0, True)


@pytest.mark.parametrize("word", ["ext==1.1", "ext", "ext>=1", "ext=1.0", ""])
def test_what_the_site_does_not_have(word):
    assert "ext==1.0" in refused("the site has no", "--remove=ext==1.0", f"--remove={word}")


def test_a_call_with_no_site_or_nothing_to_do():
    assert "has no catalogue.json" in keel("index", "--out", DIST, "--remove", "ext==1.0").err
    assert "name a folder" in keel("index", "--out", SITE).err
