"""What `import torchkeel` does to a process, and what it must not."""

import json
import os
import re
import shutil

import pytest
import torch

import torchkeel
from processes import copy_package, edit_manifest, output_of, run_python

pytestmark = pytest.mark.lengthy

CALL = (
    "torchkeel.grouped_mm(torch.ones(2, 3), torch.ones(1, 3, 1), offs=torch.tensor([1])).tolist()"
)
RESULT = "[[3.0], [0.0]]"


def test_import_has_no_side_effects_and_survives_a_fork(tmp_path):
    code = f"""
        import os, sys, torch
        def libraries():
            return {{line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}}
        before, threads, written = libraries(), len(os.listdir("/proc/self/task")), []
        def audit(event, args):
            if event == "os.mkdir" or event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
                written.append(args[0])
        sys.addaudithook(audit)
        import torchkeel
        assert written == []
        assert len(os.listdir("/proc/self/task")) == threads
        assert not torch.cuda.is_initialized()
        assert not [name for name in sys.modules if name.startswith("torchkeel_kit")]
        assert "torch._dynamo" not in sys.modules
        new = [path for path in libraries() - before if "/torchkeel" not in path]
        assert not [path for path in new if "omp" in path or "cud" in path or "blas" in path], new
        if os.fork() == 0:
            if torch.cuda.is_available():
                torch.ones(1, device="cuda")
            print({CALL}, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert output_of(code, cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1") == RESULT
    assert list(tmp_path.iterdir()) == []


def test_a_second_import_reuses_the_first_and_a_second_copy_is_refused(tmp_path):
    copy_package(tmp_path)
    code = f"""
        import gc, importlib, sys, torch, torchkeel
        def forget():
            for name in [name for name in sys.modules if name.split(".")[0] == "torchkeel"]:
                del sys.modules[name]
        for name in [name for name in sys.modules if name.startswith("torchkeel.")] + ["torchkeel"]:
            importlib.reload(sys.modules[name])
        forget()
        gc.collect()
        import torchkeel
        forget()
        sys.path.insert(0, {str(tmp_path)!r})
        try:
            importlib.import_module("torchkeel")
        except ImportError as error:
            print(error)
        x = torch.ones(2, 3, requires_grad=True)
        assert torchkeel.grouped_mm(x, torch.ones(1, 3, 1), offs=torch.tensor([1])).requires_grad
        print({CALL})
    """
    refusal, result = output_of(code).splitlines()
    assert f"the copy in {tmp_path}/torchkeel can't be" in refusal
    assert result == RESULT


def test_torchs_thread_count_is_obeyed():
    code = """
        import os, torch, torchkeel
        def ticks():
            files = (f"/proc/self/task/{task}/stat" for task in os.listdir("/proc/self/task"))
            return {name: int(open(name).read().rsplit(")")[-1].split()[11]) for name in files}
        torch.set_num_threads(1)
        x, w, offs = torch.randn(8192, 512), torch.randn(4, 512, 512), torch.arange(1, 5) * 2048
        outputs = []
        for count in (1, 4):
            torch.set_num_threads(count)
            before = ticks()
            while sum(used := [t - before.get(name, 0) for name, t in ticks().items()]) < 60:
                out = torchkeel.grouped_mm(x, w, offs=offs)
            outputs.append(out)
            print(sum(t > 0 for t in used))
        assert torch.equal(*outputs)
    """
    assert output_of(code, OPENBLAS_NUM_THREADS="1").split() == ["1", "4"]


def test_a_tensor_on_a_device_without_its_backend(tmp_path):
    (tmp_path / "torchkeel_cuda").mkdir()
    (tmp_path / "torchkeel_cuda" / "__init__.py").touch()
    code = """
        import torch, torchkeel
        x, w, offs = torch.ones(2, 3), torch.ones(1, 3, 1), torch.tensor([1])
        try:
            if torch.cuda.is_available():
                torchkeel.grouped_mm(x.cuda(), w.cuda(), offs=offs.cuda())
            else:  # no GPU: a tensor that only claims to be on one
                with torch._subclasses.FakeTensorMode():
                    x = torch.empty(2, 3, device="cuda")
                torchkeel._core.kernels.refuse("grouped_mm", x)
        except torchkeel.UnsupportedError as error:
            print(error)
    """
    message = output_of(code, path=[tmp_path])
    assert message.startswith("grouped_mm can't run on cuda: ")
    if torch.version.cuda:
        assert re.search(rf"torchkeel-cuda==?{torchkeel.__version__}", message)
    else:
        assert "was built without CUDA" in message


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: edit_manifest(folder, torch_min="9.0"), "needs torch 9.0 or later"),
        (lambda folder: os.truncate(next(folder.glob("*.so")), 5000), "cut short"),
        (shutil.rmtree, "the cpu backend is not installed"),
    ],
    ids=["old-torch", "cut-short", "missing"],
)
def test_without_its_library_import_fails_clearly_and_doctor_works(tmp_path, damage, reason):
    damage(copy_package(tmp_path) / "lib" / "cpu")
    imported = run_python("-c", "import torchkeel", path=[tmp_path])
    assert imported.stderr.splitlines()[-1].startswith("ImportError: ")
    assert reason in imported.stderr

    examined = run_python("-m", "torchkeel", "selftest", "--json", path=[tmp_path])
    report = json.loads(examined.stdout)
    assert (examined.returncode, report["ok"], report["checks"]) == (1, False, [])
    assert reason in report["backends"][0]["reason"]
    assert "install" in report["backends"][0]["install"]
