"""The front page offers no command that the site can't serve."""

import pages

from ..audit import builders as make
from .sites import DIST, SITE, change, index, package, remove, wheel


def base(version):
    line = f'ext-cuda=={version}; extra == "cuda"'
    return wheel(version, ["torch>=2.11", line], extra="Provides-Extra: cuda")


def backend(version):
    wheel(version, [f"ext=={version}"], name="ext-cuda")
    package(name="ext-cuda", version=version, depends=[f"ext =={version}"])


def requests(project="ext"):
    return {label: line.split()[-1] for label, line in pages.commands(SITE, project).items()}


def gaps():
    found = pages.elements(SITE / "index.html", "p")
    return [element.text for element in found if element.attributes.get("class") == "gap"]


def test_an_extra_is_offered_once_its_backend_is_there():
    base("1.0")
    index()
    assert requests() == {"pip": "ext", "uv": "ext"}
    assert gaps() == ["Its extra cuda needs ext-cuda==1.0, which this site doesn't offer."]
    wheel("1.0", ["ext==1.0"], name="ext-cuda")
    index()
    assert (requests()["pip, with cuda"], gaps()) == ("'ext[cuda]'", [])


def test_a_backend_without_its_base():
    backend("1.0")
    index()
    assert (requests("ext-cuda"), len(gaps())) == ({}, 2)
    package()
    index()
    assert requests("ext-cuda") == {"conda": "ext-cuda", "pixi": "ext-cuda"}


def test_a_command_names_the_last_release_that_needs_nothing_yanked():
    for version in ("1.0", "2.0"):
        base(version), package(version=version), backend(version)
    index()
    change("--yank", "ext-cuda==2.0")
    assert (requests()["pip"], requests()["pip, with cuda"]) == ("ext", "'ext[cuda]==1.0'")
    change("--unyank", "ext-cuda==2.0", "--yank", "ext==2.0")
    assert {*requests("ext-cuda").values()} == {"ext-cuda==1.0"}
    change("--yank", "ext==1.0")
    assert (requests(), requests("ext-cuda")) == ({}, {})
    assert "Every release of it is yanked." in gaps()


def test_what_pip_installs_first_is_for_the_release_that_it_will_take():
    for version, needed in (("1.0", "numpy"), ("2.0", "rich"), ("3.0rc1", "tqdm")):
        make.wheel(DIST, {"ext.py": ""}, [needed], version=version, tag="py3-none-any")
    index()
    assert pages.commands(SITE, "ext")["pip"].startswith("pip install rich && ")
    change("--yank", "ext==2.0")
    assert pages.commands(SITE, "ext")["pip"].startswith("pip install numpy && ")


def test_a_name_that_was_withdrawn_is_not_sought_elsewhere():
    wheel(), wheel(name="tool", requires=["ext"])
    index()
    remove("ext==1.0")
    assert requests("tool") == {}
