"""A small project that uses the Keel macros, as someone else's would."""

import os
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

from torchkeel_kit import resources
from torchkeel_kit.build import toolchain

REPOSITORY = Path(__file__).parents[2]

# For tests of our own packaging, which the least of kernels shows as well as all of them.
LEAST_RECEIPT = """
families = ["grouped_gemm"]
dtypes = ["fp32"]
gpu-targets = { cuda = ["sm_75"] }
"""

OP = """
#include <keel/binding.h>
#include <vector>

keel::Tensor twice(const keel::Tensor& x) {
  const keel::Call call("twice", "x", x);
  call.check_rank("x", x, 1, "[n]");
  keel::Tensor out = call.copy(x, call.place());
  for (int64_t i = 0; i < out.size(0); ++i) static_cast<float*>(out.data_ptr())[i] *= 2;
  return out;
}

STABLE_TORCH_LIBRARY(demo, m) { m.def("twice(Tensor x) -> Tensor"); }
KEEL_LIBRARY_IMPL(demo, m) { m.impl("twice", TORCH_BOX(&twice)); }
"""

PYPROJECT = """
[build-system]
requires = ["scikit-build-core>=1.1", "torchkeel-kit"]
build-backend = "scikit_build_core.build"

[project]
name = "demo"
version = "1.2"
dependencies = ["torch>=2.10"]

[tool.scikit-build]
wheel.py-api = "py3"
"""

INIT = """
from pathlib import Path
from . import _loader
BACKENDS = _loader.Package("demo", "1.2", Path(__file__).parent).load(["cpu"])
"""


def write_project(folder, arguments="BACKEND cpu SOURCES op.cpp", source=OP):
    (folder / "demo").mkdir(parents=True)
    (folder / "demo" / "__init__.py").write_text(INIT)
    (folder / "op.cpp").write_text(source)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(demo VERSION 1.2 LANGUAGES CXX)\n"
        "find_package(Keel CONFIG REQUIRED)\n"
        f"keel_add_library(ops {arguments})\nkeel_install_loader()\n"
    )
    return folder


def cmake(source, build, *definitions, **variables):
    """Configures, builds and installs into `build / "site"`. Returns success and the output."""
    environment = {**os.environ, **toolchain.environment("cpu"), **variables}
    configure = ["-S", source, "-B", build, f"-DKeel_DIR={resources.CMAKE}", *definitions]
    output = ""
    for arguments in (
        [*configure, f"-DKEEL_PYTHON={sys.executable}", "-DCMAKE_BUILD_TYPE=Release"],
        ["--build", build],
        ["--install", build, "--prefix", build / "site"],
    ):
        result = subprocess.run(
            ["cmake", *arguments], env=environment, capture_output=True, text=True, check=False
        )
        output += result.stdout + result.stderr
        if result.returncode != 0:
            break
    return result.returncode == 0, " ".join(output.split())


def linkage(library):
    """The libraries that `library` needs, its search paths, and the symbols that it exports."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        symbols = list(elf.get_section_by_name(".dynsym").iter_symbols())
    return (
        {tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"},
        [tag for tag in tags if tag.entry.d_tag in ("DT_RPATH", "DT_RUNPATH")],
        [
            s.name
            for s in symbols
            if s["st_shndx"] != "SHN_UNDEF" and s["st_info"].bind != "STB_LOCAL"
        ],
    )


SYSTEM_LIBRARIES = {
    "ld-linux-x86-64.so.2",
    *("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"),
    *("libgcc_s.so.1", "libstdc++.so.6"),
}
