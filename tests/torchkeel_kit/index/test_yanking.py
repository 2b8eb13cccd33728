"""`keel index --yank` and `--unyank`, as pip, uv and pixi's solver take them."""

import json
import subprocess
import sys

import pytest

import pages

from ..audit import builders as make
from .sites import (
    DIST,
    SITE,
    change,
    contents,
    index,
    listed,
    package,
    refused,
    remove,
    resolved,
    sdist,
    wheel,
)

# In a process of its own, since rattler's threads can crash an interpreter's shutdown.
SOLVE = """
import asyncio, os, sys
from rattler import Gateway, VirtualPackage, solve
options = {"gateway": Gateway(cache_dir="solver"), "virtual_packages": VirtualPackage.detect()}
for spec in sys.argv[2:]:
    found = asyncio.run(solve([sys.argv[1]], [spec], **options))
    print(*(record.version for record in found if record.name.normalized == "ext"), flush=True)
os._exit(0)
"""


@pytest.fixture(autouse=True)
def _two_releases(_in_an_empty_folder):
    for version in ("1.0", "2.0"):
        wheel(version), sdist(version), package(version=version, depends=())
    assert index().status == 0


def yanks():
    links = pages.elements(SITE / "simple/ext/index.html", "a")
    return {a.text: a.attributes["data-yanked"] for a in links if "data-yanked" in a.attributes}


def notes():
    return [e.text for e in pages.elements(SITE / "index.html", "small") if "yanked" in e.text]


def solved(*specs):
    command = [sys.executable, "-c", SOLVE, (SITE / "conda").absolute().as_uri(), *specs]
    return subprocess.check_output(command, text=True).split()


def test_only_a_pin_gets_a_yanked_release():
    make.conda(DIST, {}, name="python", version="3.12", depends=(), noarch=None)
    assert index().status == 0
    before = contents()
    assert change("--yank", "Ext==2", "--reason", "It rounds wrongly").status == 0
    assert [resolved(word) for word in ("ext", "ext>=2", "ext==2.0")] == [
        "ext==1.0",
        "",
        "ext==2.0",
    ]
    assert (solved("ext", "ext==2.0"), len(listed())) == (["1.0", "2.0"], 4)
    assert notes() == ["yanked: It rounds wrongly"] * 3
    assert (change("--unyank", "ext==2.0").status, contents()) == (0, before)
    assert (resolved("ext"), solved("ext")) == ("ext==2.0", ["2.0"])


def test_a_yank_outlasts_later_runs_and_covers_new_files_of_its_release():
    change("--yank", "ext==2.0", "--reason", "slow")
    (SITE / f"files/ext-2.0-{make.LINUX}.whl").unlink()
    added, _ = wheel("2.0", tag="py3-none-manylinux_2_34_x86_64"), wheel("0.9")
    result = index()
    assert (f"yanked files/{added.name}" in result.err, resolved("ext")) == (True, "ext==1.0")
    assert [*yanks().values()] == ["slow"] * 3


def test_the_reason_is_optional_and_stays_until_another_is_given():
    for options, reason in [((), ""), (("--reason", "a"), "a"), ((), "a"), (("--reason=",), "")]:
        assert change("--yank", "ext-2.0.tar.gz", *options).status == 0
        assert yanks() == {"ext-2.0.tar.gz": reason}
    assert (notes(), resolved("ext")) == (["yanked"], "ext==2.0")


def test_the_reason_stays_text_and_holds_no_secret():
    reason = "\"'><img src=x> é & \x1b[2J\nhttps://me:hunter2@example.org"
    assert change("--yank", "ext==2.0", "--reason", reason).status == 0
    assert {*yanks().values()} == {"\"'><img src=x> é & \\x1b[2J https://****@example.org"}
    assert pages.elements(SITE / "index.html", "img") == []
    assert b"hunter2" not in b"".join(contents().values())


def test_a_package_keeps_the_features_that_it_tracks_itself():
    def tracked():
        repodata = json.loads((SITE / "conda/linux-64/repodata.json").read_text())
        return repodata["packages.conda"]["ext-3.0-0.conda"]["track_features"]

    package(version="3.0", track_features="debug")
    assert (index("--yank", "ext==3.0").status, tracked()) == (0, "debug keel_yanked")
    assert (change("--unyank", "ext==3.0").status, tracked()) == (0, "debug")


def test_what_pins_the_release_is_named():
    wheel("2.0", ["ext==2.0"], name="ext-cuda"), wheel(requires=["ext"], name="tool")
    index()
    warnings = [line for line in change("--yank=ext==2.0").err.splitlines() if "warning" in line]
    assert [line.rpartition("Consider ")[2] for line in warnings] == ["--yank ext-cuda==2.0"]
    assert "ext-cuda==2.0 can't be installed without" in remove("ext==2.0").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--yank=ext==2.0", "--yank=ext==3.0"], "--yank: the site has no ext==3.0. Did you mean"),
        (["--yank=ext"], "Choose from: ext==1.0, ext==2.0"),
        (["--unyank=other==1.0"], "--unyank: the site has no other==1.0"),
        (["--yank=ext==2.0", "--unyank=ext-2.0.tar.gz"], "both name ext-2.0.tar.gz"),
        (["--yank=ext==2.0", "--remove=ext==2.0"], "It was withdrawn"),
        (["--reason=slow"], "Add --yank"),
    ],
)
def test_a_bad_call_gets_one_line_and_changes_nothing(options, cause):
    assert refused(cause, *options).count("\n") == 1
