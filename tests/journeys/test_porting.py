"""Follows docs/porting.md, with the very code that it shows."""

import json
import re
import shlex
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from processes import output_of
from projects import REPOSITORY
from shell import sh
from torchkeel_kit import resources, vendor
from torchkeel_kit.build import toolchain

pytestmark = pytest.mark.network

GUIDE = (REPOSITORY / "docs" / "porting.md").read_text()
# A block whose first line is a comment with a path is that file.
FILES = dict(re.findall(r"```\w+\n(?://|#) (\S+\.\w+)\n(.*?)```", GUIDE, re.S))

COMPARE = """
import torch, before, norms
for dtype in (torch.float32, torch.float64):
    x = torch.randn(7, 100, dtype=dtype).T
    torch.testing.assert_close(before.rms_norm(x, 0.5), torch.rms_norm(x, [7], eps=0.5))
    torch.testing.assert_close(norms.rms_norm(x, 0.5), before.rms_norm(x, 0.5))
torch.library.opcheck(norms.rms_norm, (x, 0.5))
print("same")
"""


def compile_with(*arguments, folder):
    compiler = shlex.split(toolchain.environment("cpu")["CXX"])
    subprocess.run([*compiler, *arguments], cwd=folder, check=True)


def test_the_port_gives_the_same_results_on_the_stable_abi(tmp_path, kit):
    sh("keel new norms && rm -r norms/cuda", tmp_path, kit)
    project, site = tmp_path / "norms", tmp_path / "site"
    for name, text in FILES.items():
        (project / name).write_text(text)
    sh("keel build", project, kit)
    (wheel,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    includes.append(Path(includes[-1]).parent)
    libraries = [f"-L{Path(torch.__file__).parent / 'lib'}", "-ltorch_python"]
    options = ["-std=c++20", "-shared", "-fPIC", *(f"-isystem{folder}" for folder in includes)]
    compile_with(*options, "before.cpp", *libraries, "-o", site / "before.so", folder=project)

    assert output_of(COMPARE, path=[site]) == "same"
    sh(f"keel audit {site}/before.so {wheel} --report audit.json || true", tmp_path, kit)
    old, new = json.loads((tmp_path / "audit.json").read_text())["artifacts"]
    assert "unstable-abi" in [finding["code"] for finding in old["findings"]]
    assert (new["stable_abi"], new["min_torch"], new["findings"]) == (True, "2.10", [])


TABLE = """
#include <cuda_runtime.h>
#include <keel/binding.h>
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/core/Dispatch_v2.h>
namespace stable = torch::stable;
using torch::headeronly::ScalarType;
void f(stable::Tensor x, stable::Tensor y, keel::Call call, bool ok, ScalarType type, int value) {{
  auto body = [](int64_t, int64_t) {{}};
  {};
}}
"""


def test_every_stable_call_of_the_table_compiles_for_the_oldest_torch(tmp_path):
    rows = re.findall(r"^\| `.* \| (`.*) \|$", GUIDE.partition("## From ATen")[2], re.M)
    calls = [call for row in rows for call in re.findall(r"`(.+?)`", row)]
    assert len(rows) > 20
    (tmp_path / "table.cpp").write_text(TABLE.format(";\n".join(calls)))
    includes = [
        vendor.resolve(vendor.pin("torch"), tmp_path).include,
        resources.PACKAGE / "include",
        toolchain.compilers("cuda") / "targets/x86_64-linux/include",
    ]
    options = ["-DUSE_CUDA", "-DKEEL_BACKEND_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    options += [f"-I{folder}" for folder in includes]
    compile_with("-std=c++17", "-fsyntax-only", *options, "table.cpp", folder=tmp_path)
