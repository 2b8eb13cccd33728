"""Published packages whose behaviour beside each torch is known from running them."""

import subprocess
import zipfile

import pytest

from torchkeel_kit import releases
from torchkeel_kit.artifacts import reader

from . import downloads
from .running import audit, keel, since

pytestmark = pytest.mark.network


def errors(found):
    return [code for code, severity in found.codes.items() if severity == "error"]


def test_xformers_is_stable_but_loads_on_one_release():
    found = audit(downloads.wheel("xformers==0.0.35"))
    assert (found.report["stable_abi"], found.on(True), found.status) == (True, ["2.10"], 1)
    assert "needs libcudart.so.12" in found.reason("2.11")
    assert found.message("declared-range-too-wide").endswith("Declare torch>=2.10,<2.11.")
    assert found.report["libraries"][0]["gpu_targets"] == ["sm_75", "sm_80", "sm_90a", "compute_80"]
    assert found.codes["borrowed-std"] == "warning"


def test_torchaudio_uses_a_shim_newer_than_it_declares():
    found = audit(downloads.wheel("torchaudio==2.11.1"))
    assert (found.on(True), errors(found)) == (since("2.13"), ["declared-range-too-wide"])
    assert "added in 2.13" in found.reason("2.12")


def test_the_earlier_torchaudio_declares_nothing():
    found = audit(downloads.wheel("torchaudio==2.11.0"))
    assert (found.on(True), found.on(None)) == (since("2.11", "2.14"), since("2.15"))
    assert (found.status, "checks torch's CUDA version" in found.reason("2.15")) == (0, True)
    assert found.message("no-declared-range").endswith("Declare torch>=2.11.")


def test_torchvision_resolves_on_two_releases_and_loads_on_one():
    found = audit(downloads.wheel("torchvision==0.25.0"))
    assert (found.report["stable_abi"], found.on(True), found.status) == (False, ["2.10"], 0)
    assert found.report["symbols_resolve_on"] == ["2.10", "2.11"]


def test_torchao_has_a_library_named_for_one_python():
    found = audit(downloads.wheel("torchao==0.18.0"))
    assert found.on(True) == since("2.11")
    assert "cpython-310, in a wheel tagged cp310-abi3" in found.message("python-tag")


def test_bitsandbytes_chooses_between_libraries_and_links_no_torch():
    found = audit(downloads.wheel("bitsandbytes==0.50.2"))
    assert (found.report["stable_abi"], found.on(True), found.status) == (
        None,
        releases.minors(),
        0,
    )
    targets = {lib["path"].split("_")[-1]: lib["gpu_targets"] for lib in found.report["libraries"]}
    assert "gfx942" in targets["rocm64.so"]
    assert targets["xpu2026.so"] == ["spir64_gen", "spirv"]


def test_torchcodec_does_without_the_hosts_ffmpeg():
    found = audit(downloads.wheel("torchcodec==1.0.0"))
    assert (found.on(True), found.status) == (since("2.11"), 0)
    (core,) = (lib for lib in found.report["libraries"] if "custom_ops7" in lib["path"])
    assert (core["optional"], "libav" in core["torch"]["2.16.0"]["reason"]) == (True, True)


def test_conda_forges_torchaudio_puts_its_libraries_astray():
    found = audit(downloads.conda_package("torchaudio ==2.10.0 cpu_py312hca6d3e1_0"))
    assert errors(found) == ["conda-layout"]


@pytest.mark.parametrize("platform", ["win_amd64", "macosx_11_0_arm64"])
def test_another_systems_wheel_is_refused(platform):
    result = keel("audit", downloads.wheel("torchaudio==2.11.0", platform=platform))
    assert (result.status, result.out) == (2, "")
    assert f"built for {platform}" in result.err


def test_symbols_match_binutils(tmp_path):
    path = downloads.wheel("torchvision==0.25.0")
    for library in reader.read(path).libraries:
        with zipfile.ZipFile(path) as archive:
            file = archive.extract(library.path, tmp_path)
        rows = [
            line.split()
            for line in subprocess.check_output(["nm", "-D", file], text=True).splitlines()
        ]
        names = [(row[-2], row[-1].partition("@")[0]) for row in rows]
        assert {s.name for s in library.elf.imports} == {n for kind, n in names if kind == "U"}
        defined = {n for kind, n in names if kind not in "Uwv" and (kind.isupper() or kind in "ui")}
        assert library.elf.exports == defined
