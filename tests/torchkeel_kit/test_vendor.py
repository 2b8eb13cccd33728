"""Where headers come from, against an index on the loopback interface."""

import subprocess
import tarfile
import zipfile

import pytest
from msgspec.structs import replace

from mirror import serving
from projects import REPOSITORY
from torchkeel_kit import resources, toml_file, vendor
from torchkeel_kit.errors import InputError, KeelError

WHEEL = "library-1.0-py3-none-any.whl"


def headers_in(folder):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib" / "lib.h").write_text("// 1.0")
    return folder


@pytest.fixture
def pin(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    digest = vendor.digest(headers_in(tmp_path / "original"), ("lib",))
    fields = {"submodule": "third_party/library", "wheel": "library", "conda": "library"}
    return vendor.Pin("library", "1.0", "include", ("lib",), "lib/lib.h", digest, **fields)


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    (folder / "library").mkdir(parents=True)
    with zipfile.ZipFile(folder / "library" / WHEEL, "w") as wheel:
        wheel.writestr("include/lib/lib.h", "// 1.0")
        wheel.writestr("huge.so", bytes(20 << 20))
    with serving(folder) as server:
        server.folder = folder
        monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
        yield server


def test_a_download_reads_little_and_is_cached(tmp_path, pin, index):
    headers = vendor.resolve(pin, tmp_path)
    assert (headers.origin, (headers.include / pin.probe).read_text()) == ("download", "// 1.0")
    assert index.sent < 1 << 20
    (index.folder / "library" / WHEEL).unlink()
    assert vendor.resolve(pin, tmp_path) == headers


def test_headers_that_another_packages_sdist_carries(tmp_path, pin, index):
    (index.folder / "carrier").mkdir()
    with tarfile.open(index.folder / "carrier" / "carrier-2.5.tar.gz", "w:gz") as sdist:
        sdist.add(tmp_path / "original", "carrier-2.5/deps/library/include")
        sdist.add(tmp_path / "original", "carrier-2.5/other")
    carried = replace(pin, wheel="", sdist="carrier==2.5", within="deps/library")
    include = vendor.resolve(carried, tmp_path).include
    assert [path.relative_to(include).as_posix() for path in include.rglob("*.h")] == [pin.probe]


def test_a_wrong_hash_is_refused_and_not_cached(tmp_path, pin, index):
    for _ in range(2):
        with pytest.raises(KeelError, match=f"digest {pin.sha256}, but the pin is 00"):
            vendor.resolve(replace(pin, sha256="0" * 64), tmp_path)


def test_a_release_that_the_index_lacks(tmp_path, pin, index):
    with pytest.raises(KeelError, match=r"library==2\.0.*set KEEL_LIBRARY_DIR"):
        vendor.resolve(replace(pin, version="2.0"), tmp_path)


def test_a_channel_that_is_not_there(tmp_path, pin, monkeypatch):
    monkeypatch.setenv("KEEL_CONDA_CHANNEL", (tmp_path / "nowhere").as_uri())
    with pytest.raises(KeelError, match=r"could not install library==1\.0"):
        vendor.resolve(replace(pin, wheel=""), tmp_path)


def test_a_named_folder_beats_the_submodule_which_beats_a_package(tmp_path, pin, monkeypatch):
    package = headers_in(tmp_path / "env" / "include")
    (tmp_path / "env" / "conda-meta").mkdir()
    (tmp_path / "env" / "conda-meta" / "library-1.0-h0_0.json").touch()
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "env"))
    (tmp_path / pin.submodule).mkdir(parents=True)
    assert vendor.resolve(pin, tmp_path) == vendor.Headers(package, "package")

    submodule = headers_in(tmp_path / pin.submodule / "include")
    assert vendor.resolve(pin, tmp_path) == vendor.Headers(submodule, "submodule")

    monkeypatch.setenv("KEEL_LIBRARY_DIR", str(tmp_path / "original"))
    assert vendor.resolve(pin, tmp_path) == vendor.Headers(tmp_path / "original", "folder")
    monkeypatch.setenv("KEEL_LIBRARY_DIR", str(tmp_path))
    with pytest.raises(InputError, match=r"KEEL_LIBRARY_DIR is .* no lib/lib\.h"):
        vendor.resolve(pin, tmp_path)


def test_each_pinned_library_has_its_licence():
    pinned = {*toml_file.read(resources.PINS).table("headers")} - {"aten"}  # a part of torch
    assert {path.stem for path in resources.LICENCES.iterdir()} == pinned


def test_each_submodule_is_at_its_pinned_commit():
    pins = toml_file.read(REPOSITORY / "third_party/pins.toml").table("headers").values.values()
    listing = subprocess.check_output(["git", "ls-files", "--stage"], cwd=REPOSITORY, text=True)
    links = [line.split() for line in listing.splitlines() if line.startswith("160000")]
    pinned = {pin["submodule"]: pin["commit"] for pin in pins if "submodule" in pin}
    assert {path: commit for _, commit, _, path in links} == pinned != {}
