"""`keel audit NAME==VERSION`, and the dependencies that it follows."""

import sys

import pytest

from torchkeel_kit import releases

from . import really, serving
from .builders import SHIM_2_10, SHIM_2_13, library, stable
from .running import audit, keel, since

OPENS = "import ctypes\nctypes.CDLL(__path__[0] + '/{}')\n"
LINUX = "manylinux_2_28_x86_64"


def refusal(*words):
    result = keel("audit", *words)
    assert (result.status, result.out, result.err.count("keel: error: ")) == (2, "", 1)
    assert "Traceback" not in result.err
    return result.err.splitlines()[-1]


def test_the_wheel_is_the_one_for_this_python_on_linux(publish):
    own = "cp{}{}".format(*sys.version_info)
    publish({"ext/k.pyd": b"MZ"}, tag=f"{own}-{own}-win_amd64")
    publish({"ext/libk.so": stable(SHIM_2_13)}, "torch>=2.13", tag=f"cp39-cp39-{LINUX}")
    publish({"ext/libk.so": stable(SHIM_2_10)}, "torch>=2.10", tag=f"{own}-{own}-{LINUX}")
    publish({"ext/libk.so": stable()}, "torch>=2.9", version="2.0")
    found = audit("ext==1.0")
    assert (found.report["file"], found.on(True), found.status) == ("ext==1.0", since("2.10"), 0)
    assert audit("ext==1.0", "--python", "3.9").on(True) == since("2.13")
    assert audit("Ext").report["file"] == "ext==2.0"


def test_only_the_releases_asked_about_are_shown_and_decide_the_status(publish):
    publish({"ext/libk.so": stable(SHIM_2_13)}, "torch>=2.13")
    found = audit("ext==1.0", "--torch", "2.16,2.12")
    assert (found.on(False), found.on(True), found.status) == (["2.12"], ["2.16"], 1)
    assert "Use torch 2.13 to " in found.message("does-not-load")
    result = keel("audit", "ext==1.0", "--torch", "2.16")
    assert (result.status, result.out.splitlines()[1].split()) == (0, ["torch", "2.16"])


def with_dependencies(publish, base_flags):
    """ext needs a library of `base`, which needs a runtime from a dependency of its own."""
    runtime = "libcudart.so.12"
    files = {"ext/__init__.py": "import base\n" + OPENS.format("libk.so")}
    files["ext/libk.so"] = stable(needs=("libbase.so", runtime))
    base = library(needs=(runtime,), soname="libbase.so", flags=base_flags)
    base_files = {"base/__init__.py": OPENS.format("libbase.so"), "base/libbase.so": base}
    return (
        publish(files, "torch>=2.9", "base"),
        publish(base_files, "runtime", name="base"),
        publish({f"runtime/{runtime}": library(soname=runtime)}, name="runtime"),
    )


def test_dependencies_supply_libraries_at_any_depth(publish, tmp_path):
    wheels = with_dependencies(publish, ("-Wl,-rpath,$ORIGIN/../runtime",))
    assert really.imports(tmp_path, "2.16.0", *wheels)
    for found in (audit("ext==1.0"), audit(wheels[0], "--deps")):
        assert (found.on(True), found.codes) == (releases.minors(), {})
    alone = audit(wheels[0])
    assert (alone.on(None), alone.codes) == (releases.minors(), {"undecided": "warning"})
    assert "--deps" in alone.message("undecided")


def test_a_dependency_that_nothing_leads_to_is_no_reason_to_narrow_the_range(publish):
    with_dependencies(publish, ())
    found = audit("ext==1.0")
    assert (found.on(False), found.report["range_to_declare"]) == (since("2.11"), None)
    assert "Add the folder of libcudart.so.12" in found.message("declared-range-too-wide")


def test_what_the_index_lacks_gets_one_line(publish, tmp_path):
    publish({"ext/libk.so": stable()})
    publish({"mac/k.py": ""}, name="mac", tag="py3-none-macosx_11_0_arm64")
    (tmp_path / "source-1.0.tar.gz").touch()
    serving.publish(tmp_path / "index", "source", tmp_path / "source-1.0.tar.gz")
    assert "has no such package" in refusal("absent==1.0")
    assert "has no ext==2.0. Its latest releases are 1.0." in refusal("ext==2.0")
    assert "no wheel for x86_64 Linux" in refusal("mac==1.0")
    assert "Run `keel port source==1.0`" in refusal("source")
    assert "there is no such file" in refusal("ext-1.0-py3-none-any.whl")


def test_a_file_that_is_not_what_the_index_lists_is_not_kept(publish, tmp_path):
    path = publish({"ext/libk.so": stable()})
    path.write_bytes(path.read_bytes() + b"\0")
    assert "SHA-256 differs" in refusal("ext==1.0")
    assert not list((tmp_path / "cache").rglob("*.whl"))


def test_no_network_gets_one_line(no_network):
    assert "could not fetch ext==1.0" in refusal("ext==1.0")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "name artifacts to audit, or give --env"),
        (("ext", "--env"), "one of these"),
        (("ext", "--torch", "two"), "'two' is not a release"),
        (("ext", "--torch", "2.99"), "run `keel audit --learn 2.99`"),
        (("ext", "--python", "py3"), "Write it as 3.12"),
        (("--learn", "../2.17"), "is not a minor release"),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(words, cause):
    assert cause in refusal(*words)
