import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import torchkeel_kit
from torchkeel_kit import releases
from torchkeel_kit.errors import InputError
from torchkeel_kit.matrix import recording
from torchkeel_kit.releases import exports

from ..matrix import fake_torch


def test_minors_are_in_numeric_order():
    assert releases.minors()[:8] == [f"2.{minor}" for minor in range(9, 17)]


def test_configure_needs_only_the_standard_library():
    source = Path(torchkeel_kit.__file__).parents[1]
    script = "from torchkeel_kit import releases as r; print(*sorted(r.shims(r.minors()[0])))"
    output = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=source, text=True)
    assert output.split() == ["libtorch_cpu.so", "libtorch_cuda.so"]


def test_shims_are_only_ever_added():
    for older, newer in itertools.pairwise(releases.minors()):
        for soname, names in releases.shims(older).items():
            assert names <= releases.shims(newer)[soname]
    added = releases.shims("2.10")["libtorch_cpu.so"] - releases.shims("2.9")["libtorch_cpu.so"]
    assert "torch_parallel_for" in added
    assert "aoti_torch_get_current_cuda_stream" in releases.shims("2.10")["libtorch_cuda.so"]


@pytest.mark.parametrize("minor", releases.minors())
def test_each_releases_files_agree(minor):
    release = releases.release(minor)
    assert (release.minor, release.python in release.pythons) == (minor, True)
    assert release.libraries[f"libcudart.so.{release.cuda.partition('.')[0]}"].loaded == "global"
    for soname, names in releases.shims(minor).items():
        assert all(minor in exports.table(soname).minors_with(name) for name in names)


@pytest.mark.parametrize("minor", releases.minors())
def test_aarch64_has_each_release_with_every_shim_that_a_build_links_against(minor):
    assert releases.release(minor, "aarch64").version == releases.release(minor).version
    table = exports.table("libtorch_cpu.so", "aarch64")
    lacked = {
        n for n in releases.shims(minor)["libtorch_cpu.so"] if minor not in table.minors_with(n)
    }
    assert {name for name in lacked if "mkl" not in name} == set()


def test_an_unknown_release_is_refused():
    with pytest.raises(InputError, match=r"no facts on torch 2\.8\. Choose from 2\.9, "):
        releases.shims("2.8")


def test_a_table_finds_exactly_what_was_written(tmp_path):
    path = tmp_path / "table.txt.xz"
    symbols = {
        "2.10": {f"s{n}" for n in range(0, 300, 2)},
        "2.9": {f"s{n}" for n in range(0, 300, 3)},
    }
    exports.Table(path).write_with("2.10", {"replaced"})
    for minor, names in symbols.items():
        exports.Table(path).write_with(minor, names)
    table = exports.Table(path)
    for name in ["", "replaced", "s", "zzz", *(f"s{n}" for n in range(300))]:
        assert table.minors_with(name) == {minor for minor in symbols if name in symbols[minor]}


def test_one_step_records_a_new_release(tmp_path, monkeypatch, request):
    """From an index where the second patch gained a shim."""
    for remembering in releases.release, releases._stored, releases._listed:
        request.addfinalizer(remembering.cache_clear)
    shims = {"2.99.0": ("torch_old",), "2.99.1": ("torch_old", "torch_new")}
    monkeypatch.setenv("UV_DEFAULT_INDEX", fake_torch.index(tmp_path / "index", shims))
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(releases, "DATA", tmp_path / "data")
    python = "{}.{}".format(*sys.version_info)
    recording.record("2.99", python)
    monkeypatch.setattr(releases, "minors", lambda: ["2.99"])
    release = releases.release("2.99")
    assert (release.version, release.cuda, release.python) == ("2.99.1", "13.0", python)
    assert {name: entry.loaded for name, entry in release.libraries.items()} == {
        "libtorch_cpu.so": "local",
        "libtorch_cuda_linalg.so": "no",
        "libgomp.so.1": "global",
    }
    assert releases.shims("2.99") == {"libtorch_cpu.so": {"torch_old"}}
    assert exports.fresh_table("libtorch_cpu.so").minors_with("torch_new") == {"2.99"}
    assert exports.fresh_table(exports.HOST).minors_with("dlsym")
    with pytest.raises(InputError, match=r"the index has no torch 2\.98"):
        recording.record("2.98", python)
