"""A project from `keel new` with a header-only, a static and a shared library of conda-forge."""

import json
import zipfile

from others import installed
from processes import output_of
from torchkeel_kit.cli import main

NEEDS = ("xxhash", "zlib >= 1.3", "zstd")
# Each of them, on the bytes "abc".
USES = """
#define XXH_INLINE_ALL
#include <xxhash.h>
#include <zlib.h>
#include <zstd.h>

#include <vector>

static std::vector<int64_t> sums() {
  char packed[100], again[3];
  const size_t size = ZSTD_compress(packed, sizeof packed, "abc", 3, 1);
  ZSTD_decompress(again, 3, packed, size);
  return {XXH32(again, 3, 0), int64_t(crc32(0, reinterpret_cast<const Bytef*>(again), 3))};
}
"""
SUMS = "[852579327, 891568578]"
_OPERATORS = """
#include <keel/binding.h>

static void crash(int64_t address) { *reinterpret_cast<volatile int*>(address) = 1; }

STABLE_TORCH_LIBRARY_FRAGMENT(sums, m) {
  m.def("sums() -> int[]");
  m.def("crash(int address) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(sums, CompositeExplicitAutograd, m) {
  m.impl("sums", TORCH_BOX(&sums));
  m.impl("crash", TORCH_BOX(&crash));
}
"""
_CMAKE = """
set(ZLIB_USE_STATIC_LIBS ON)
find_package(ZLIB REQUIRED)
find_package(zstd CONFIG REQUIRED)
target_sources(ops PRIVATE csrc/sums.cpp)
target_link_libraries(ops PRIVATE ZLIB::ZLIB zstd::libzstd_shared)
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def new_project(folder, needs=()):
    assert main(["new", str(folder), "--license", "mit"]) == 0
    edit(folder / "pyproject.toml", "host-requires = []", f"host-requires = {json.dumps(needs)}")
    return folder


def dependent_project(folder, needs=NEEDS, uses=USES):
    new_project(folder, needs)
    append(folder / "csrc" / "sums.cpp", uses + _OPERATORS)
    append(folder / "CMakeLists.txt", _CMAKE)
    return folder


def unpacked(wheel, into):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(into)
    return into


def bill_of(site):
    """Its SBOM, once CycloneDX's own validator has accepted it."""
    (path,) = site.glob("*.dist-info/sboms/keel.cdx.json")
    validator = installed(
        *("cyclonedx-python-lib==11.5.0", "jsonschema==4.25.1", "jsonschema-specifications"),
        *("referencing", "rpds-py", "attrs", "typing-extensions"),
    )
    code = f"""
        from pathlib import Path
        from cyclonedx.schema import SchemaVersion
        from cyclonedx.validation.json import JsonStrictValidator
        check = JsonStrictValidator(SchemaVersion.V1_6).validate_str
        text = Path({str(path)!r}).read_text()
        assert check(text.replace('"library"', '"no such type"'))
        print(check(text))
    """
    assert output_of(code, path=[validator]) == "None"
    return json.loads(path.read_text())


def parts_of(bill):
    return {part["name"]: part for part in bill["components"]}
