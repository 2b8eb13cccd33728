"""Seeded mutations of each format. KEEL_FUZZ_RUNS sets how many of each."""

import bz2
import os
import random
import zipfile

import pytest

from torchkeel_kit.artifacts import reader
from torchkeel_kit.audit import report, rules
from torchkeel_kit.audit.subject import Subject
from torchkeel_kit.errors import InputError

from . import builders as make
from .test_gpu_targets import BUNDLE, FATBIN, compressed, zstd

RUNS = int(os.environ.get("KEEL_FUZZ_RUNS", "250"))
EDGES = [bytes([byte]) * width for byte in (0, 0x7F, 0x80, 0xFF) for width in (1, 2, 4, 8)]
DEVICE_CODE = FATBIN + BUNDLE + compressed(3, 1, zstd.compress(BUNDLE)) + make.SPIRV


def mutate(data, rng):
    """Changes a few places that hold something: padding is most of a small library."""
    changed = bytearray(data)
    places = [index for index, byte in enumerate(data) if byte]
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        at = rng.choice(places) + rng.choice((0, 0, 1, 3))
        source = rng.choice(places)
        patch = rng.choice([rng.choice(EDGES), rng.randbytes(1), data[source : source + 4]])
        changed[at : at + len(patch)] = patch
    return bytes(changed[: rng.randrange(len(data))] if rng.random() < 0.05 else changed)


def rich_library(style="gnu"):
    versions = (
        ("libcudart.so.12", "libcudart.so.12", "cudaMalloc"),
        ("libm.so.6", "GLIBC_2.29", "f"),
    )
    flags = ("-Wl,-rpath,$ORIGIN:/opt", f"-Wl,--hash-style={style}", "-s")
    return make.stable(
        make.SHIM_2_10, make.CPP_ALWAYS, soname="k.so", flags=flags, versions=versions
    )


def in_wheel(binary):
    return lambda folder, rng: make.wheel(folder, {"ext/k.so": mutate(binary(), rng)})


def device_code(folder, rng):
    binary = make.with_section(".nv_fatbin", DEVICE_CODE)
    if rng.random() < 0.5:
        binary = make.without_section_headers(binary)
    damaged = mutate(DEVICE_CODE, rng).ljust(len(DEVICE_CODE), b"\0")[: len(DEVICE_CODE)]
    (folder / "k.so").write_bytes(binary.replace(DEVICE_CODE, damaged))
    return folder / "k.so"


def whole_file(build):
    def damage(folder, rng):
        path = build(folder, {"ext/k.so": rich_library()})
        path.write_bytes(mutate(path.read_bytes(), rng))
        return path

    return damage


def tar_stream(folder, rng):
    files = {"lib/" + "long" * 40: "a", "lib/k.so": make.Link("k.so.1")}
    path = make.conda(folder, files, suffix=".tar.bz2")
    path.write_bytes(bz2.compress(mutate(bz2.decompress(path.read_bytes()), rng)))
    return path


def wheel_metadata(folder, rng):
    requires = ['torch>=2.10,<3; python_version >= "3.10" and sys_platform == "linux"']
    files = {
        "ext/k.so": rich_library(),
        "ext-1.0.dist-info/entry_points.txt": "[console_scripts]\na=b:c",
    }
    path = make.wheel(folder, files, requires, extra="Requires-Python: >=3.10")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([name for name in members if "dist-info" in name and "RECORD" not in name])
    (folder / "renamed.whl").write_bytes(make.zip_of({**members, name: mutate(members[name], rng)}))
    return folder / "renamed.whl"


def conda_metadata(folder, rng):
    lines = [b"pytorch >=2.10,<2.11.0a0 cpu*", b"python_abi 3.12.* *_cp312", b"__glibc >=2.17"]
    depends = [(mutate(x, rng) if rng.random() < 0.4 else x).decode("latin-1") for x in lines]
    files = {"lib/python3.12/site-packages/ext/k.so": rich_library()}
    return make.conda(folder, files, depends, noarch=None)


CASES = {
    "elf": in_wheel(rich_library),
    "elf without sections": in_wheel(lambda: make.without_section_headers(rich_library("sysv"))),
    "device code": device_code,
    "wheel": whole_file(make.wheel),
    "conda": whole_file(make.conda),
    "tar": tar_stream,
    "wheel metadata": wheel_metadata,
    "conda metadata": conda_metadata,
}


@pytest.mark.parametrize("case", CASES)
def test_every_mutation_is_audited_or_refused_in_one_line(tmp_path, case):
    outcomes = set()
    for seed in range(RUNS):
        path = CASES[case](tmp_path, random.Random(seed))
        try:
            subject = Subject(reader.read(path))
            outcomes.add(str(report.as_json({subject: rules.apply(subject, ())}, {})))
        except InputError as error:
            outcomes.add(str(error))
            assert str(error).isprintable(), seed  # noqa: PT017 (either outcome is right)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert len(outcomes) > 3, "the mutations never reached the parser"
