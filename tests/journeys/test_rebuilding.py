"""Someone checks our wheels by building them again."""

import json
import re
import zipfile

import pytest

from projects import REPOSITORY, SYSTEM_LIBRARIES, linkage
from shell import sh

pytestmark = pytest.mark.network


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchkeel", "torchkeel_cuda", "torchkeel_kit"])
def test_the_sdist_gives_the_same_wheel_in_another_folder(tmp_path, wheels, kit, receipt, name):
    folder = tmp_path / "anöther folder"
    folder.mkdir()
    option = "" if name == "torchkeel_kit" else f"--receipt {receipt}"
    command = f"umask 077 && tar xf {wheels}/{name}-*.tar.gz && keel build {name}-* {option}"
    sh(command, folder, kit, CCACHE_DISABLE=1)
    (again,) = folder.glob("dist/*.whl")
    with zipfile.ZipFile(again) as second, zipfile.ZipFile(wheels / again.name) as first:
        differing = {(m.filename, m.CRC) for m in first.filelist} ^ {
            (m.filename, m.CRC) for m in second.filelist
        }
    assert not differing
    assert again.read_bytes() == (wheels / again.name).read_bytes()


@pytest.mark.parametrize(
    ("name", "backend", "licences", "torch"),
    [
        ("torchkeel", "cpu", {"keel", "torch"}, {"libtorch_cpu.so"}),
        (
            "torchkeel_cuda",
            "cuda",
            {"keel", "torch", "cutlass", "cuda-runtime"},
            {"libtorch_cpu.so", "libtorch_cuda.so"},
        ),
    ],
)
def test_a_wheel_says_what_went_into_it(tmp_path, wheels, name, backend, licences, torch):
    with zipfile.ZipFile(next(wheels.glob(f"{name}-*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    folder = tmp_path / name / "lib" / backend
    assert {path.stem for path in folder.glob("licenses/*.txt")} == licences
    manifest = json.loads((folder / f"lib{name}_ops.json").read_text())
    assert manifest["receipt"]["name"] == "least"
    assert [compiler.split()[0] for compiler in manifest["compilers"]] == [
        "GNU",
        *["NVIDIA"] * (backend == "cuda"),
    ]
    assert {*manifest["headers"]} == licences - {"keel", "cuda-runtime"}
    assert all(pin["version"] for pin in manifest["headers"].values())
    needed, search_paths, exported = linkage(folder / manifest["library"])
    assert (needed - SYSTEM_LIBRARIES, search_paths, exported) == (torch, [], [])


def test_the_version_has_one_source(wheels):
    version = re.search(r'"(.+)"', (REPOSITORY / "src/torchkeel/_version.py").read_text())[1]
    built = [path.name.removesuffix(".tar.gz") for path in wheels.glob("torchkeel*")]
    assert {
        name.rsplit("-", 2)[1] if ".conda" in name else name.split("-")[1] for name in built
    } == {version}
    places = "pyproject.toml CMakeLists.txt pixi.toml cmake recipes wheels src/torchkeel*/*.py"
    assert (
        sh(f"git grep -lF '\"{version}\"' -- {places}", REPOSITORY) == "src/torchkeel/_version.py\n"
    )
