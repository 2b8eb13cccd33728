"""Builds small libraries with the system's gcc, and packs them as wheels and conda packages."""

import bz2
import functools
import io
import json
import struct
import subprocess
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from torchkeel_kit.artifacts.archives import zstd

# Real symbols, each with the first release that has it, or the releases that do.
SHIM_2_9 = "aoti_torch_get_dim"
SHIM_2_10 = "torch_library_impl"
SHIM_2_13 = "torch_exception_get_what"
CPP_ALWAYS = "_ZN2at13globalContextEv"
CPP_2_9_TO_2_14 = "_ZN3c1015report_overflowEPKc"

TORCH = ("libtorch_cpu.so",)
LINUX = "py3-none-manylinux_2_28_x86_64"


@functools.cache
def library(
    uses=(), needs=(), defines=("entry",), soname=None, flags=(), code="", versions=()
) -> bytes:
    """A shared library. `versions` holds a (SONAME, version, symbol) for each versioned import."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stubs = []
        for needed in dict.fromkeys([*needs, *(owner for owner, _, _ in versions)]):
            own = [(version, symbol) for owner, version, symbol in versions if owner == needed]
            script = folder / f"{needed}.map"
            script.write_text("".join(f"{version} {{ {symbol}; }};" for version, symbol in own))
            options = (f"-Wl,--version-script={script}",) if own else ()
            symbols = tuple(symbol for _, symbol in own)
            stubs.append(folder / needed)
            stubs[-1].write_bytes(library((), (), symbols, needed, ("-nostdlib", *options)))
        used = [*uses, *(symbol for _, _, symbol in versions)]
        source = "".join(f'extern char u{i} __asm__("{s}");' for i, s in enumerate(used))
        addresses = "".join(f"&u{i}, " for i in range(len(used)))
        source += f"__attribute__((used)) static void *table[] = {{{addresses}0}};"
        source += "".join(f"void {symbol}(void) {{}}" for symbol in defines) + "\n" + code
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", *stubs]
        command += [*flags, *([f"-Wl,-soname,{soname}"] if soname else []), "-o", folder / "out"]
        subprocess.run(command, input=source, text=True, check=True)
        return (folder / "out").read_bytes()


def stable(*shims, needs=(), **options):
    return library(shims or (SHIM_2_9,), (*TORCH, *needs), **options)


def chain(length, together=None):
    """Libraries of which each needs the one before it, in runs of `together`."""
    model = stable(needs=("libBBBBB.so",), soname="libAAAAA.so")
    before = [n - 1 if n % (together or length) else None for n in range(length)]
    return {
        f"ext/lib{n:05}.so": model.replace(b"AAAAA", b"%05d" % n).replace(
            b"libBBBBB.so", b"libm.so.6\0\0" if needed is None else b"lib%05d.so" % needed
        )
        for n, needed in enumerate(before)
    }


def with_section(name: str, contents: bytes) -> bytes:
    numbers = ",".join(map(str, contents))
    return library(code=f'__attribute__((section("{name}"))) const char blob[] = {{{numbers}}};')


def without_section_headers(elf: bytes) -> bytes:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    return elf[:0x28] + bytes(8) + elf[0x30:0x3C] + bytes(4) + elf[0x40:table]


def for_aarch64(elf: bytes) -> bytes:
    return elf[:18] + struct.pack("<H", 183) + elf[20:]


def for_ppc64le(elf: bytes) -> bytes:
    return elf[:18] + struct.pack("<H", 21) + elf[20:]


def fatbin(*entries: tuple[int, int, int]) -> bytes:
    """Each entry is (kind, architecture, flags)."""
    body = b"".join(
        struct.pack("<HHIQ12xI8xQ16x8s", kind, 0x101, 64, 8, arch, flags, b"payload")
        for kind, arch, flags in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def offload_bundle(*targets: str) -> bytes:
    names = [b"host-x86_64-unknown-linux--", *(target.encode() for target in targets)]
    entries = b"".join(struct.pack("<QQQ", 0, 0, len(name)) + name for name in names)
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries


SPIRV = struct.pack("<7I", 0x07230203, 0x00010400, 0, 9, 0, 0x00020011, 6)


def zip_of(files, method=zipfile.ZIP_DEFLATED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            archive.writestr(zipfile.ZipInfo(name), contents, method)
    return buffer.getvalue()


def wheel(
    folder, files, requires=("torch>=2.9",), *, name="ext", version="1.0", tag=LINUX, extra=""
):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    members = {
        f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *lines, extra]),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{stem}.dist-info/RECORD": "",
        **files,
    }
    members[f"{stem}.dist-info/RECORD"] = "".join(f"{member},,\n" for member in members)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{tag}.whl"
    path.write_bytes(zip_of(members))
    return path


def repacked(path, *, without=(), files=None, links=None):
    """Changes a wheel in place. It loses the members whose names end as in `without`."""
    with zipfile.ZipFile(path) as archive:
        kept = {n: archive.read(n) for n in archive.namelist() if not n.endswith(without)}
    path.write_bytes(zip_of({**kept, **(files or {})}))
    with zipfile.ZipFile(path, "a") as archive:
        for name, target in (links or {}).items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o120777 << 16
            archive.writestr(info, target)
    return path


@dataclass(frozen=True)
class Link:
    target: str
    kind: bytes = tarfile.SYMTYPE


def tar_of(files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, contents in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(contents, Link):
                info.type, info.linkname, contents = contents.kind, contents.target, b""
            data = contents.encode() if isinstance(contents, str) else contents
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def conda(folder, files, depends=("pytorch >=2.9",), *, suffix=".conda", info=None, **index):
    """By default, a package for every Python, with its files under site-packages/."""
    index = {
        "name": "ext",
        "version": "1.0",
        "build": "0",
        "build_number": 0,
        "subdir": "linux-64",
        "noarch": "python",
        "depends": ["python", "__glibc >=2.28", *depends],
        **index,
    }
    paths = [
        {"_path": name, "path_type": "softlink" if isinstance(contents, Link) else "hardlink"}
        for name, contents in files.items()
    ]
    info = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        **(info or {}),
    }
    stem = f"{index['name']}-{index['version']}-{index['build']}"
    path = folder / f"{stem}{suffix}"
    if suffix == ".conda":
        parts = {f"info-{stem}.tar.zst": info, f"pkg-{stem}.tar.zst": files}
        packed = {name: zstd.compress(tar_of(members)) for name, members in parts.items()}
        packed["metadata.json"] = '{"conda_pkg_format_version": 2}'
        path.write_bytes(zip_of(packed, zipfile.ZIP_STORED))
    else:
        path.write_bytes(bz2.compress(tar_of({**info, **files})))
    return path
