"""`keel index`, on small packages. tests/journeys installs from a real site."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from datetime import datetime, timezone
from pathlib import Path

import pytest

import pages

from ..audit import builders as make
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
    sha256,
    wheel,
)


def test_a_link_has_the_hash_the_python_range_and_the_metadata():
    path = wheel("1.0+cu129", name="My.Ext", extra="Requires-Python: >=3.10,<4")
    assert index().status == 0
    assert [a.attributes["href"] for a in pages.elements(SITE / "simple/index.html", "a")] == [
        "my-ext/"
    ]
    assert listed("my-ext") == [path.name]
    with zipfile.ZipFile(path) as archive:
        metadata = archive.read("My.Ext-1.0+cu129.dist-info/METADATA")
    (link,) = pages.elements(SITE / "simple/my-ext/index.html", "a")
    assert link.attributes["data-requires-python"] == "<4,>=3.10"
    assert link.attributes["data-core-metadata"] == f"sha256={sha256(metadata)}"
    assert (SITE / "files" / f"{path.name}.metadata").read_bytes() == metadata


def test_a_new_release_keeps_the_earlier_ones_their_runs_and_other_files():
    first = wheel("1.9")
    report(first, ("2.11", "passed", "cpu"))
    make.conda(DIST, {"site-packages/ext.py": ""}, version="1.9", suffix=".tar.bz2")
    assert index().status == 0
    (SITE / "CNAME").write_text("example.org")
    shutil.rmtree(DIST)
    second, package = wheel("1.10"), make.conda(DIST, {"site-packages/ext.py": ""}, version="1.10")
    assert index().status == 0
    assert set(listed()) == {first.name, second.name}
    repodata = json.loads((SITE / "conda/linux-64/repodata.json").read_text())
    assert [*repodata["packages"]] == ["ext-1.9-0.tar.bz2"]
    assert repodata["packages.conda"][package.name]["sha256"] == sha256(package.read_bytes())
    assert (SITE / "conda/noarch/repodata.json").exists()
    grid = pages.grid(SITE)
    assert (next(iter(grid)), grid[first.name][2], grid[second.name][2]) == (
        second.name,
        "passed",
        "loads",
    )
    assert (SITE / "CNAME").read_text() == "example.org"


def test_the_grid_tells_what_was_run_from_what_was_audited():
    path = wheel(files={"ext/libg.so": make.with_section(".nv_fatbin", make.fatbin((2, 80, 0)))})
    cells = [("2.11", "passed", "cpu"), ("2.12", "device-absent"), ("2.13", "crashed", "cpu")]
    report(path, *cells, ("2.14", "setup-error"), ("2.15", "host-library-absent"))
    # A pass on another device doesn't hide the crash.
    report(path, ("2.13", "passed", "cuda"), name="gpu.json")
    assert index("--allow-failed", "ext==1.0").status == 0
    expected = ["no", "\N{EN DASH}", "passed", "loaded", "failed", "loads", "?", "loads"]
    assert pages.grid(SITE)[path.name][:8] == expected
    assert "sm_80" in [cell.text for cell in pages.elements(SITE / "index.html", "td")]

    report(path, ("2.13", "passed", "cpu"))
    assert (index().status, pages.grid(SITE)[path.name][4]) == (0, "passed")


def test_a_backend_for_another_build_of_torch_is_not_shown_as_broken():
    wheel(extra='Provides-Extra: rocm\nRequires-Dist: ext-rocm==1.0; extra == "rocm"')
    files = {"ext_rocm/libk.so": make.stable(make.SHIM_2_10, needs=("libtorch_hip.so",))}
    path = make.wheel(DIST, files, ["ext==1.0"], name="ext-rocm")
    assert index().status == 0
    assert pages.grid(SITE)[path.name][:8] == ["no", "\N{EN DASH}", *["other"] * 6]
    commands = pages.commands(SITE, "ext")
    assert commands["pip"].startswith("pip install torch && ")
    assert " torch " not in commands["pip, with rocm, beside a torch built for that GPU"]


def test_a_run_of_other_bytes_is_not_shown():
    report(wheel(), ("2.11", "passed", "cpu"))
    path = wheel(files={"ext/new.py": ""})
    result = index()
    assert ("leaving out the runs" in result.err, pages.grid(SITE)[path.name][2]) == (True, "loads")


def test_pip_never_looks_for_the_sites_names_on_another_index():
    wheel(requires=["torch>=2.11", "numpy<3; python_version > '3.9'", "pywin32; os_name == 'nt'"])
    more = ["ext", "rich>=13", "tool-cuda==1.0; extra == 'all'", "tqdm; extra == 'all'"]
    wheel(name="tool", requires=more, extra="Provides-Extra: all")
    wheel(name="tool-cuda")
    assert index("--url", "https://example.org/a/").status == 0
    first = """pip install 'numpy<3; python_version > "3.9"' 'rich>=13' torch"""
    own = "pip install --index-url https://example.org/a/simple"
    commands = pages.commands(SITE, "tool")
    assert commands["pip"] == f"{first} && {own} tool"
    assert commands["pip, with all"] == f"{first} tqdm && {own} 'tool[all]'"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:hunter2@example.org/a", "https://example.org/a"),
        ("https://example.org/t/hunter2/a", "SITE_URL"),
        ("https://example.org/a?key=hunter2", "SITE_URL"),
    ],
)
def test_the_site_holds_no_secret(url, shown):
    wheel()
    result = index("--url", url, "--title", url)
    assert pages.commands(SITE, "ext")["uv"] == f"uv pip install --index {shown}/simple ext"
    assert b"hunter2" not in b"".join([result.err.encode(), *contents().values()])


def test_a_name_that_masking_would_break_is_refused(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "project123")
    wheel(name="project123")
    refused("holds one of your passwords")


def test_the_title_and_the_address_stay_until_others_are_given():
    wheel()
    index("--title", "Ours", "--url", "https://example.org")
    before = contents()
    assert (index().status, contents()) == (0, before)
    index("--url", "")
    assert "SITE_URL" in pages.commands(SITE, "ext")["uv"]


def test_a_file_keeps_the_time_of_its_upload():
    wheel()
    index()
    between = datetime.now(timezone.utc).isoformat()
    wheel("2.0")
    index()
    assert resolved("ext", "--exclude-newer", "2099-01-01") == "ext==2.0"
    assert resolved("ext", "--exclude-newer", between) == "ext==1.0"


def test_only_what_changed_is_read_and_no_toolchain_is_installed():
    for number in range(3):
        package(version=f"1.{number}")
    wheel(name="other")
    index()
    new = wheel()
    script = (
        "import sys; from torchkeel_kit import cli\n"
        "sys.addaudithook(lambda event, a: event == 'open' and print(a[0], file=sys.__stdout__))\n"
        "sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", script, "index", DIST, "--out", SITE]
    opened = {Path(line).name for line in subprocess.check_output(command, text=True).splitlines()}
    assert {name for name in opened if name.endswith((".whl", ".conda"))} == {new.name}
    assert (len(channel()), os.listdir("cache")) == (3, ["sites"])  # noqa: PTH208


def test_a_backend_is_audited_with_a_base_that_was_published_earlier():
    wheel()
    index()
    path = wheel(name="ext-cuda", requires=["ext==1.0"])
    assert (index().status, pages.grid(SITE)[path.name][1:3]) == (0, ["\N{EN DASH}", "loads"])


def test_a_damaged_page_of_the_channel_is_made_again():
    package()
    index()
    before = contents()
    (SITE / "conda/linux-64/repodata.json").write_text("{")
    assert (index().status, contents()) == (0, before)


def test_an_invalid_python_range_is_left_out_of_the_index():
    wheel(extra="Requires-Python: >=3.6.*")
    sdist(text="Requires-Python: >=3.6.*")
    assert index().status == 0
    assert "requires-python" not in (SITE / "simple/ext/index.html").read_text()


def test_runs_at_the_same_time_lose_nothing():
    for name in "abc":
        make.wheel(Path(name), {"a.py": ""}, (), name=name)
    command = [sys.executable, "-m", "torchkeel_kit", "index", "--out", SITE]
    running = [subprocess.Popen([*command, name]) for name in "abc"]
    assert ([run.wait() for run in running], len(pages.grid(SITE))) == ([0] * 3, 3)


def test_a_published_file_is_never_replaced():
    path = wheel()
    assert index().status == 0
    before = contents()
    assert (index().status, contents()) == (0, before)
    wheel("2.0")
    wheel(files={"ext/new.py": ""})
    result = index()
    assert (result.status, "other bytes" in result.err, contents()) == (2, True, before)
    (SITE / "files" / path.name).unlink()
    assert "other bytes" in index().err
    path.unlink()
    assert "was published and is gone" in index().err


KILLED = """
import os, signal, sys
from torchkeel_kit import cli
left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.lengthy
def test_a_run_that_is_killed_at_any_rename_leaves_a_whole_site():
    first = wheel()
    assert index().status == 0
    original = shutil.copytree(SITE, "original")
    first.unlink()
    second = wheel("2.0")
    seen = set()
    for renames in range(100):
        shutil.rmtree(SITE)
        shutil.copytree(original, SITE)
        command = [sys.executable, "-c", KILLED, str(renames), "index", DIST, "--out", SITE]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        seen.add((status, *listed()))
        assert all((SITE / "files" / name).exists() for name in pages.grid(SITE))
        assert (index().status, listed()) == (0, [first.name, second.name])
        assert not list(SITE.rglob(".*"))
        if status == 0:
            break
    assert seen == {(-9, first.name), (-9, first.name, second.name), (0, first.name, second.name)}


def test_a_withdrawal_that_is_killed_leaves_no_dead_link_and_the_next_run_ends_it():
    wheel()
    package()
    index()
    original = shutil.copytree(SITE, "original")
    # Four pages are drafted, and then moved: the catalogue first, and then the channel's.
    for renames in (5, 7):
        shutil.rmtree(SITE)
        shutil.copytree(original, SITE)
        command = [sys.executable, "-c", KILLED, str(renames), "index", "--out", SITE]
        assert subprocess.run([*command, "--remove", "ext==1.0"], check=False).returncode == -9
        assert (len(listed()), len(channel())) == (1, int(renames == 5))
        assert (remove("ext==1.0").status, list(SITE.rglob("ext*"))) == (0, [])


def test_text_from_packages_stays_text():
    attack = "\"'><script>alert(1)</script><img src=x onerror=alert(1)> $(id)"
    files = {f"ext/{attack.replace('/', '')}.so": make.stable(make.SHIM_2_13)}
    path = wheel(files=files, extra=f"Summary: {attack}\nProvides-Extra: {attack}")
    report(path, ("2.16", "passed", attack))
    assert (
        index("--title", attack, "--url", "https://example.org", "--allow-failed=ext==1.0").status
        == 0
    )
    everything = pages.elements(SITE / "index.html")
    assert not [e for e in everything if e.tag in ("script", "img") or "onerror" in e.attributes]
    assert [e.tag for e in everything if e.text == attack] == ["title", "h1", "p"]
    assert shlex.split(pages.commands(SITE, "ext")[f"pip, with {attack}"])[-1] == f"ext[{attack}]"


def _foreign_site():
    SITE.mkdir()
    (SITE / "index.html").write_text("mine")


def _catalogue(text):
    SITE.mkdir()
    (SITE / "catalogue.json").write_text(text)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no wheel, sdist, conda package or matrix report"),
        (lambda path: shutil.rmtree(DIST), "is not a folder"),
        (lambda path: os.truncate(path, 100), "it is damaged"),
        (lambda path: path.rename(str(path).replace("1.0", "2.0")), "not what its name says"),
        (lambda path: make.conda(DIST, {}, subdir="linux-64/../../.."), "no conda subdir"),
        (lambda path: (DIST / "ext-1.0.tar.gz").write_text("x"), "not a whole sdist"),
        (lambda path: (DIST / "matrix.json").write_text("{"), "can't be read as a report"),
        (lambda path: report(path, ("<b>", "passed")), "is not a release"),
        (lambda path: _foreign_site(), "is not of a site that keel made"),
        (lambda path: _catalogue('{"schema": 3}'), "Install a later torchkeel-kit"),
        (lambda path: sdist().rename(DIST / "ext-2.0.tar.gz"), "not what its name says"),
        (lambda path: package().rename(DIST / "ext-1.0-1.conda"), "not what its name says"),
        (lambda path: make.repacked(path, without="RECORD"), "has no ext-1.0.dist-info/RECORD"),
        (lambda path: make.repacked(path, links={"ext/b.so": "libk.so"}), "is a symbolic link"),
        (lambda path: SITE.write_text("mine"), "is a file"),
        (lambda path: _catalogue("[]"), "catalogue.json is damaged"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(spoil, message):
    spoil(wheel())
    before = contents()
    result = index()
    assert (result.status, result.err.count("\n"), contents()) == (2, 1, before)
    assert message in result.err
