"""What `keel index` keeps out of a site: a failed build, and other bytes for a release."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pages
from shell import sh
from torchkeel_kit import resources

from ..audit import builders as make
from .sites import DIST, SITE, channel, flip, index, listed, package, refused, report, sdist, wheel

OTHER = {"ext/other.py": ""}


@pytest.mark.parametrize("status", ["failed", "crashed", "timeout", "setup-error"])
def test_a_failed_matrix(status):
    path, _ = wheel(), wheel(name="sound")
    report(path, ("2.11", "passed", "cpu"), ("2.12", status))
    error = refused(f"matrix.json says {status} beside torch 2.12", status=1)
    assert (error.endswith("add --allow-failed ext==1.0.\n"), SITE.exists()) == (True, False)
    refused("says", "--allow-failed", "ext==2.0", "--allow-failed", "sound==1.0", status=1)
    assert (index("--allow-failed", "Ext==1").status, listed()) == (0, [path.name])


def test_a_failure_outside_the_declared_range_is_no_fault_of_the_build():
    report(wheel(), ("2.9", "failed"))
    stored = json.loads((DIST / "matrix.json").read_text())
    stored["artifacts"][0]["cells"][0]["in_declared_range"] = False
    (DIST / "matrix.json").write_text(json.dumps(stored))
    assert index().status == 0


def test_a_later_failure_of_a_published_file_is_shown():
    path = wheel()
    index()
    report(path, ("2.11", "failed", "cuda"))
    assert (index().status, pages.grid(SITE)[path.name][2]) == (0, "failed")


def test_a_failed_audit_unless_it_is_waived():
    wheel(requires=["torch>=2.9"])
    refused("declared-range-too-wide", status=1)
    Path("pyproject.toml").write_text('[tool.keel]\nwaive = ["declared-range-too-wide"]')
    assert index().status == 0


def test_a_wheel_that_cannot_be_installed_is_never_published():
    make.repacked(wheel(), without="WHEEL")
    Path("pyproject.toml").write_text('[tool.keel]\nwaive = ["not-installable"]')
    refused("can't be installed", "--allow-failed", "ext==1.0")


def script(words, status):
    Path("pyproject.toml").touch()
    programs = Path(sys.executable).parent
    variables = {"KEEL_DIST": DIST, "CI": resources.CI, "SITE": SITE}
    return sh(f'"$CI"/{words}', Path(), programs, status=status, **variables)


@pytest.mark.parametrize(("options", "status"), [("--test false", 1), ("--torch wrong", 2)])
def test_the_scripts_publish_nothing_until_the_matrix_succeeds(options, status):
    make.wheel(DIST, {"ext.py": ""}, (), tag="py3-none-any")
    script(f"matrix . {options}", status)
    assert ("--allow-failed ext==1.0" in script('publish . "$SITE"', 1), SITE.exists()) == (
        True,
        False,
    )
    script("matrix . --test true", 0)
    script('publish . "$SITE"', 0)
    assert len(listed()) == 1


def test_a_signal_to_a_script_ends_keel_and_its_test():
    make.wheel(DIST, {"ext.py": ""}, (), tag="py3-none-any")
    Path("pyproject.toml").touch()
    os.mkfifo("started")
    test = "echo $$ $(grep SigIgn /proc/$$/status) > {project}/started; sleep 60"
    command = ["env", "--default-signal", f"KEEL_DIST={DIST}"]
    command += [f"PATH={Path(sys.executable).parent}:{os.defpath}", resources.CI / "matrix"]
    with subprocess.Popen([*command, ".", "--test", test]) as running:
        process, _, ignored = Path("started").read_text().split()
        running.send_signal(signal.SIGHUP)
    assert (Path("/proc", process).exists(), int(ignored, 16) & 0b111) == (False, 0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (wheel, lambda: wheel(name="Ext")),
        (wheel, lambda: wheel("1.0.0")),
        (wheel, lambda: wheel().rename(DIST / f"EXT-1.0-{make.LINUX}.whl")),
        (wheel, lambda: wheel(tag=f"py2.{make.LINUX}", files=OTHER)),
        (sdist, lambda: sdist("1.0.0")),
        (sdist, lambda: sdist(name="Ext")),
        (package, lambda: package(version="1.0.0")),
        (package, lambda: package(suffix=".tar.bz2", text="other")),
        (package, lambda: package(subdir="noarch")),
    ],
)
def test_another_name_for_a_published_file(first, second):
    path = first()
    assert index().status == 0
    path.unlink()
    second()
    refused("users hold its hash")


def test_two_names_for_one_file_in_one_run():
    wheel(), wheel("1.0.0")
    refused("installers can't tell")


def test_a_release_may_gain_builds_and_platforms():
    first = wheel()
    package(), package(suffix=".tar.bz2")
    assert index().status == 0
    first.unlink()
    wheel(files=OTHER).rename(DIST / f"ext-1.0-1-{make.LINUX}.whl")
    wheel(tag="py3-none-manylinux_2_34_x86_64"), package(build="1", build_number=1), sdist()
    assert (index().status, len(listed()), len(channel())) == (0, 4, 3)


@pytest.mark.parametrize("pattern", ["*.whl", "*.metadata", "*.tar.gz", "*.conda"])
@pytest.mark.parametrize("spoil", [flip, lambda path: os.truncate(path, 10)])
def test_a_published_file_that_changed_in_the_site(pattern, spoil):
    wheel(), sdist(), package()
    index(), index()
    originals = DIST.rename("originals")
    (path,) = SITE.rglob(pattern)
    spoil(path)
    wheel("2.0")
    refused(f"{path} was published and has other bytes")
    # The remedy that it gives.
    path.unlink()
    shutil.copytree(originals, DIST, dirs_exist_ok=True)
    assert (index().status, len(listed()), len(channel()), path.exists()) == (0, 3, 1, True)
