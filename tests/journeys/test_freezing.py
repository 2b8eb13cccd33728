"""Someone freezes an application with PyInstaller."""

import json
import shutil
import subprocess
import sys

import pytest

from processes import INSTALLED, run_python

pytestmark = pytest.mark.network

# Freezing torch takes minutes, so the application borrows it. torchkeel it must bring itself.
APPLICATION = """
import importlib.machinery, json, sys

class Borrower:
    def find_spec(name, path, target=None):
        parent = name.split(".")[:-1]
        folders = ["/".join([folder, *parent]) for folder in sys.argv[1:]]
        if not name.startswith("torchkeel"):
            return importlib.machinery.PathFinder.find_spec(name, folders)

sys.meta_path.append(Borrower)
import torch, torchkeel
from torchkeel._core.native import BACKENDS
print(json.dumps([
    torchkeel.__file__,
    torchkeel.grouped_mm(torch.ones(1, 3), torch.ones(1, 3, 1), offs=torch.tensor([1])).item(),
    torchkeel.linalg.cholesky(torch.tensor([[4.0]])).item(),
    len(BACKENDS["cuda"].manifests),
]))
"""


def test_the_application_has_the_kernels_the_lazy_libraries_and_the_backends(tmp_path):
    backend = tmp_path / "site" / "torchkeel_cuda"
    shutil.copytree(INSTALLED / "lib" / "cpu", backend / "lib" / "cuda")
    (backend / "__init__.py").touch()
    (tmp_path / "app.py").write_text(APPLICATION)
    left_out = (f"--exclude-module={name}" for name in ("torch", "transformers", "numpy"))
    frozen = run_python(
        "-m", "PyInstaller", *left_out, "app.py", cwd=tmp_path, path=[backend.parent]
    )
    assert frozen.returncode == 0, frozen.stderr
    shutil.rmtree(backend)

    folder = tmp_path / "dist" / "app"
    borrowed = [path for path in sys.path if path.startswith(sys.base_prefix)]
    # conda's torch finds its libraries through Python's own RPATH.
    command = ["env", f"LD_LIBRARY_PATH={sys.base_prefix}/lib", folder / "app", *borrowed]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    file, *results = json.loads(done.stdout)
    assert (file.startswith(str(folder)), results) == (True, [3.0, 2.0, 1])
    assert not list(folder.rglob("torchkeel_kit"))
