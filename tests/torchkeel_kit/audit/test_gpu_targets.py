import re
import struct
import subprocess
import zipfile
import zlib

import pytest

from torchkeel_kit import cache, conda
from torchkeel_kit.artifacts import reader
from torchkeel_kit.artifacts.archives import zstd

from . import builders as make
from . import downloads

FATBIN = make.fatbin((2, 80, 0), (2, 90, 1 << 20), (2, 100, 1 << 21), (1, 80, 0x2000), (8, 75, 0))
NVIDIA = ("sm_80", "sm_90a", "sm_100f", "compute_80", "lto_75")
BUNDLE = make.offload_bundle(
    "hipv4-amdgcn-amd-amdhsa--gfx942", "hip-amdgcn-amd-amdhsa-gfx90a:xnack+"
)
AMD = ("gfx90a:xnack+", "gfx942")
SYCL = "__CLANG_OFFLOAD_BUNDLE__sycl-spir64"


def compressed(version, method, payload):
    return b"CCOB" + struct.pack("<HH", version, method) + bytes({2: 16, 3: 24}[version]) + payload


def targets(tmp_path, binary):
    (tmp_path / "libk.so").write_bytes(binary)
    return reader.read(tmp_path / "libk.so").libraries[0].gpu_targets


@pytest.mark.parametrize("change", [bytes, make.without_section_headers])
@pytest.mark.parametrize(
    ("section", "contents", "expected"),
    [
        (".nv_fatbin", FATBIN, NVIDIA),
        (".nv_fatbin", make.fatbin((2, 75, 0)) + bytes(8) + FATBIN, ("sm_75", *NVIDIA)),
        (".hip_fatbin", BUNDLE, AMD),
        (".hip_fatbin", compressed(2, 0, zlib.compress(BUNDLE)), AMD),
        (".hip_fatbin", compressed(3, 1, zstd.compress(BUNDLE)), AMD),
        (SYCL, make.SPIRV, ("spirv",)),
        (SYCL, zstd.compress(make.SPIRV), ("spirv",)),
        (".rodata", make.SPIRV, ("spirv",)),
        (".rodata", b"CCOB and __CLANG_OFFLOAD_BUNDLE__ are only words here", ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_container(tmp_path, section, contents, expected, change):
    assert targets(tmp_path, change(make.with_section(section, contents))) == expected


@pytest.mark.parametrize("contents", [b"not device code", FATBIN[:20] + bytes(len(FATBIN) - 20)])
def test_unreadable_device_code_is_unknown(tmp_path, contents):
    assert targets(tmp_path, make.with_section(".nv_fatbin", contents)) == ("unknown",)


def cuobjdump(version):
    def fill(prefix):
        conda.create(prefix, [f"cuda-cuobjdump {version}.*"], dependencies=False)

    folder = cache.root() / "test-downloads" / f"cuobjdump-{version}"
    return cache.ensure(folder, fill) / "bin" / "cuobjdump"


# Between them: CUDA 11.8 to 13.2, both of NVIDIA's compressions, PTX and sm_90a.
@pytest.mark.parametrize(
    "requirement",
    ["xformers==0.0.35", "torchao==0.18.0", "torchaudio==2.11.1", "bitsandbytes==0.50.2"],
)
def test_nvidia_targets_match_cuobjdump(tmp_path, requirement):
    path = downloads.wheel(requirement)
    libraries = [lib for lib in reader.read(path).libraries if lib.device == "cuda"]
    assert any(library.gpu_targets for library in libraries)
    for library in libraries:
        with zipfile.ZipFile(path) as archive:
            file = archive.extract(library.path, tmp_path)
        # 12.9 drops the "a" from CUDA 13's sm_90a, and 13 gives up on cubins from CUDA 12.1.
        version = "12.9" if "cuda121" in library.name else "13"
        command = [cuobjdump(version), "--list-elf", "--list-ptx", file]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0 or "does not contain device code" in done.stderr, done.stderr
        listing = done.stdout
        expected = {
            f"{'sm' if kind == 'cubin' else 'compute'}_{arch}"
            for arch, kind in re.findall(r"\.sm_(\w+)\.(cubin|ptx)$", listing, re.MULTILINE)
        }
        assert set(library.gpu_targets) == expected, library.path
