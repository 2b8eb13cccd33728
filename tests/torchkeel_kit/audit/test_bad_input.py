"""Damaged, foreign and hostile input gets one line and status 2."""

import bz2
import json
import os
import struct
import tarfile
import zipfile

import pytest

from torchkeel_kit.artifacts import archives, layout, reader

from . import builders as make
from .builders import Link, stable
from .running import audit, keel

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def refused(path, cause):
    result = keel("audit", path)
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert line.startswith(f"keel: error: {path}: ")
    assert cause in line


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda: POINTER, "Git LFS pointer"),
        (lambda: b"", "not an ELF file"),
        (lambda: stable()[:40], "cut short"),
        (lambda: stable()[:5000], "cut short"),
        (lambda: stable()[:-1], "cut short"),
        (lambda: make.without_section_headers(stable())[:5000], "cut short"),
        (lambda: b"MZ" + bytes(100), "a Windows binary"),
        (lambda: b"\xcf\xfa\xed\xfe" + bytes(100), "a macOS binary"),
    ],
)
def test_a_library_that_is_not_one(tmp_path, contents, cause):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "libk.so.1").write_bytes(contents())
    files = {"ext/good.so": stable(), "ext/libk.so": contents()}
    for path in (
        folder / "libk.so.1",
        folder,
        make.wheel(tmp_path, files),
        make.conda(tmp_path, files),
    ):
        refused(path, cause)


def test_a_linker_script_and_a_cubin_are_not_libraries(tmp_path):
    cubin = stable()[:18] + struct.pack("<H", 190) + stable()[20:]
    files = {"ext/k.so": stable(), "ext/libs.so": "INPUT(libk.so.1)", "ext/k.cubin": cubin}
    found = audit(make.wheel(tmp_path, files))
    assert ([lib["path"] for lib in found.report["libraries"]], found.codes) == (["ext/k.so"], {})


def test_other_systems(tmp_path):
    refused(make.wheel(tmp_path, {}, tag="cp312-cp312-win_amd64"), "built for win_amd64")
    refused(make.wheel(tmp_path, {"ext/k.pyd": b"MZ"}, tag="py3-none-any"), "Windows or macOS")
    refused(make.conda(tmp_path, {}, subdir="osx-arm64"), "built for osx-arm64")


def test_what_is_no_artifact(tmp_path):
    refused(tmp_path / "absent.whl", "no such file")
    refused(tmp_path, "holds no library")
    os.mkfifo(tmp_path / "pipe.so")
    refused(tmp_path / "pipe.so", "not a regular file")
    (tmp_path / "notes.txt").write_text("hello")
    refused(tmp_path / "notes.txt", "not a wheel")
    for suffix in (".whl", ".conda", ".tar.bz2"):
        (tmp_path / f"page{suffix}").write_text("<html>404</html>")
        refused(tmp_path / f"page{suffix}", "damaged")
    (tmp_path / "plain.whl").write_bytes(make.zip_of({"a.txt": "a"}))
    refused(tmp_path / "plain.whl", "METADATA")


def test_an_archive_cut_anywhere(tmp_path):
    files = {"ext/libk.so": stable()}
    packages = [make.conda(tmp_path, files, suffix=suffix) for suffix in (".conda", ".tar.bz2")]
    for path in (make.wheel(tmp_path, files), *packages):
        whole = path.read_bytes()
        for length in (*range(0, len(whole), 97), len(whole) - 1):
            path.write_bytes(whole[:length])
            refused(path, "damaged")


def test_a_changed_byte_in_a_member_that_is_no_library(tmp_path):
    noise = bytes(range(256)) * 64
    path = make.wheel(tmp_path, {"ext/data.bin": noise})
    whole = bytearray(path.read_bytes())
    whole[whole.index(b"ext/data.bin") + 200] ^= 1
    path.write_bytes(whole)
    refused(path, "damaged")


def test_members_that_share_their_bytes(tmp_path):
    path = make.wheel(tmp_path, {"ext/twin": ""})
    whole = bytearray(path.read_bytes())
    struct.pack_into("<I", whole, whole.rindex(b"PK\x01\x02") + 42, 0)
    path.write_bytes(whole)
    refused(path, "share their bytes")


def test_a_conda_package_that_lacks_a_listed_file(tmp_path):
    listed = json.dumps({"paths": [{"_path": "lib/libk.so"}]})
    refused(make.conda(tmp_path, {}, info={"info/paths.json": listed}), "lacks lib/libk.so")


def test_malformed_metadata(tmp_path):
    refused(make.wheel(tmp_path, {}, ["torch>>2"]), "its Requires-Dist is 'torch>>2'")
    refused(make.wheel(tmp_path, {}, version="one"), "its Version is 'one'")
    refused(make.conda(tmp_path, {}, ["pytorch >>[2"]), "its dependency is 'pytorch >>[2'")
    refused(make.conda(tmp_path, {}, [7]), "no valid 'depends'")
    for text in ("[]", "{", "[" * 100_000):
        refused(make.conda(tmp_path, {}, info={"info/index.json": text}), "damaged")


@pytest.mark.parametrize(
    "name", ["../escape.py", "ext/../../escape.py", "/escape.py", "..\\escape.py"]
)
def test_a_member_that_would_leave_the_folder(tmp_path, name):
    refused(make.wheel(tmp_path, {name: ""}), "would leave the folder")
    refused(make.conda(tmp_path, {name: ""}), "would leave the folder")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"lib/libk.so": Link("../../outside")}, "leads out"),
        ({"lib/libk.so": Link("/outside")}, "leads out"),
        ({"a/up": Link(".."), "b": Link("a/up/..")}, "leads out"),
        ({"hard": Link("../outside", tarfile.LNKTYPE)}, "would leave"),
        ({"lib": Link("share"), "lib/file": ""}, "through a link"),
        ({"a": Link("b"), "b": Link("a")}, "in a circle"),
        ({"pipe": Link("", tarfile.FIFOTYPE)}, "not a plain file"),
        ({"a" * 6000: ""}, "6,000 characters"),
        ({"a": Link("b/" * 3000)}, "impossibly long"),
    ],
)
def test_links_and_special_files(tmp_path, files, cause):
    refused(make.conda(tmp_path, files), cause)


def test_a_link_inside_the_package_leads_to_its_library(tmp_path):
    files = {
        "lib/libcore-build7.so": stable(defines=("helper",)),
        "lib/libcore.so.1": Link("libcore-build7.so"),
        "lib/libk.so": stable("helper", needs=("libcore.so.1",), flags=("-Wl,-rpath,$ORIGIN",)),
    }
    found = audit(make.conda(tmp_path, files))
    assert (found.on(None), found.on(False), found.codes) == ([], [], {})


def test_a_folders_link_is_not_followed_out(tmp_path):
    (tmp_path / "outside.so").write_bytes(stable())
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "libk.so").symlink_to("../outside.so")
    refused(tmp_path / "folder", "leads out")


def tar_claiming(tmp_path, size, kind=tarfile.REGTYPE):
    """Nothing follows the header, so only a refusal from the header alone names the limit."""
    info = tarfile.TarInfo("big")
    info.size, info.type = size, kind
    path = tmp_path / "big-1-0.tar.bz2"
    path.write_bytes(bz2.compress(info.tobuf(tarfile.GNU_FORMAT)))
    return path


def test_size_limits_apply_before_unpacking(tmp_path):
    refused(tar_claiming(tmp_path, archives.RATIO_FROM + 1), "past its limit")
    refused(tar_claiming(tmp_path, 1 << 29, tarfile.XHDTYPE), "header claims")
    path = make.wheel(tmp_path, {"ext/big": ""})
    whole = bytearray(path.read_bytes())
    struct.pack_into("<I", whole, whole.rindex(b"PK\x01\x02") + 24, 3 << 30)
    path.write_bytes(whole)
    refused(path, "past its limit")


def test_the_member_limit(tmp_path, monkeypatch):
    end = struct.pack("<4s28xQ16x", b"PK\x06\x06", archives.MOST_MEMBERS + 1) + bytes(42)
    (tmp_path / "many.whl").write_bytes(end)
    refused(tmp_path / "many.whl", "limit of 250,000 members")
    monkeypatch.setattr(archives, "MOST_MEMBERS", 10)
    files = {f"ext/{number}.py": "" for number in range(11)}
    refused(make.wheel(tmp_path, files), "limit of 10 members")
    refused(make.conda(tmp_path, files), "limit of 10 members")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_compression_that_would_be_unpacked_all_at_once(tmp_path, method):
    for path in (make.wheel(tmp_path, {}), make.conda(tmp_path, {})):
        with zipfile.ZipFile(path, "a", method) as archive:
            archive.writestr("zeros", bytes(1 << 20))
        refused(path, "another method than deflate")


def test_the_limits_on_metadata_and_libraries(tmp_path, monkeypatch):
    refused(make.wheel(tmp_path, {"a/" * 101 + "b": ""}), "limit of 100 folders")
    chain = make.wheel(tmp_path, make.chain(5))
    for module, name, most, cause in (
        (layout, "MOST_PAIRS", 10, "limit of 9 pairs"),
        (reader, "MOST_BINARIES", 5, "limit of 4 libraries"),
    ):
        monkeypatch.setattr(module, name, most)
        assert audit(chain).status == 0
        monkeypatch.setattr(module, name, most - 1)
        refused(chain, cause)
        monkeypatch.setattr(module, name, most)
    refused(make.wheel(tmp_path, {}, extra=" " * reader.MOST_METADATA), "limit of 64 MiB")


def test_names_stay_plain_text(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    name = "ext/[bold red]\x1b[2J\u202e\n:smile:.so"
    out = keel("audit", make.wheel(tmp_path, {name: stable(make.SHIM_2_13)})).out
    assert r"[bold red]\x1b[2J\u202e\n:smile:.so" in out
    assert not {"\x1b", "\u202e"} & set(out)
    refused(make.wheel(tmp_path, {name: POINTER}), r"[bold red]\x1b[2J")


def test_one_bad_file_does_not_stop_the_others(tmp_path):
    good = make.wheel(tmp_path, {"ext/libk.so": stable()})
    result = keel("audit", "absent.whl", good, "--json")
    assert (result.status, [a["file"] for a in result.artifacts]) == (2, [str(good)])
    assert [entry["file"] for entry in json.loads(result.out)["unreadable"]] == ["absent.whl"]
