"""Someone exports wheels, and another loads them with Hugging Face's `kernels`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import others
from shell import sh

pytestmark = pytest.mark.network

PROGRAMS = Path(sys.executable).parent
LOAD = """
import pathlib, sys, torch, kernels
kernel = kernels.get_local_kernel(pathlib.Path("repo"))
assert {name!r} not in sys.modules
print(pathlib.Path(kernel.__file__).parent.name)
"""


def loaded(folder, name, code):
    """transformers has brought the rest of what `kernels` needs."""
    path = others.installed("kernels==0.19.3", "tomlkit")
    variables = {**os.environ, "PYTHONPATH": str(path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", LOAD.format(name=name) + code]
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "digest" in done.stderr) == (0, False), done.stderr
    return done.stdout.splitlines()


def test_our_own_wheels(tmp_path, wheels):
    sh(f"keel export hub {wheels}/torchkeel{{,_cuda}}-*.whl --out repo", tmp_path, PROGRAMS)
    variants = sorted(path.name.split("-")[3] for path in tmp_path.glob("repo/build/*"))
    assert variants == ["cpu", "cu120", "cu130"]
    code = """if True:
        w = torch.arange(6.0).view(2, 3, 1)
        print(kernel.grouped_mm(torch.ones(2, 3), w, offs=torch.tensor([1, 2])).tolist())
    """
    expected = ["torch-stable-abi210-cpu-x86_64-linux", "[[3.0], [12.0]]"]
    assert loaded(tmp_path, "torchkeel", code) == expected


def test_a_new_project(tmp_path):
    steps = "keel new my-ops && keel build my-ops --out . && keel export hub *.whl --out repo"
    sh(steps, tmp_path, PROGRAMS)
    code = """if True:
        gate, up = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(kernel.swiglu(gate, up), torch.nn.functional.silu(gate) * up)
        print(torch.autograd.gradcheck(kernel.swiglu, (gate, up)), kernel.__version__)
    """
    expected = ["torch-stable-abi210-cpu-x86_64-linux", "True 0.1.0"]
    assert loaded(tmp_path, "my_ops", code) == expected
