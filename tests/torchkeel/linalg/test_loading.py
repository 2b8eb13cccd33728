"""When the linear algebra library is loaded, and what happens if it can't be."""

import json
import os

import pytest

from backends import STAND_IN, backend_of
from processes import INSTALLED, copy_package, output_of, run_python

LAZY = "lib/cpu/lazy/libtorchkeel_linalg.so"

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(
        not (INSTALLED / LAZY).parent.exists() and os.environ.get("KEEL_LAZY") == "OFF",
        reason="this build links the library in",
    ),
    pytest.mark.skipif(bool(STAND_IN), reason="a new process has no stand-in"),
]

PRELUDE = """
        import os, sys, threading, torch
        def mapped(word):
            return {line.split()[-1] for line in open("/proc/self/maps") if word in line}
        def other_ops(device):
            x, w = torch.ones(2, 3, device=device), torch.ones(1, 3, 1, device=device)
            assert torchkeel.grouped_mm(x, w, offs=torch.tensor([2], device=device)).sum() == 6
            q = torch.ones(1, 4, 2, 64, device=device, dtype=torch.bfloat16)
            assert torch.equal(torchkeel.flash_attn.flash_attn_func(q, q, q), q)
"""


def test_nothing_is_loaded_until_eight_threads_need_it_at_once(any_device):
    backend = backend_of(any_device)
    code = f"""
        device = {any_device!r}
        small, large = (4 * torch.eye(n, device=device) for n in (3, 70))
        brought_by_torch = mapped("cusolver")
        import torchkeel
        other_ops(device)
        assert not [name for name in sys.modules if "keel" in name and "linalg" in name]
        assert torchkeel.linalg.cholesky(small.to("meta")).is_meta
        assert not mapped("libtorchkeel_linalg") and not mapped("libtorchkeel_{backend}_linalg")

        def first_calls(a):
            barrier, results = threading.Barrier(8), []
            def call():
                barrier.wait()
                results.append(torchkeel.linalg.cholesky(a)[0, 0].item())
            threads = [threading.Thread(target=call) for _ in range(8)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            assert results == [2] * 8

        first_calls(small)
        (library,) = [path for path in mapped("/lazy/") if "torchkeel" in path]
        assert mapped("cusolver") == brought_by_torch
        first_calls(large)
        assert len(mapped("libcusolver.so")) == 1 or {backend != "cuda"}
        print(library)
    """
    assert f"/lib/{backend}/lazy/" in output_of(PRELUDE + code)


def test_first_use_in_a_forked_child_and_under_compile(any_device):
    code = f"""
        import torchkeel
        def roots(a):
            return torchkeel.linalg.eigh(a).eigenvalues.sqrt()
        if os.fork() == 0:
            print(roots(4 * torch.eye(2, device={any_device!r})).tolist(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0 and not mapped("/lazy/libtorchkeel")
        roots = torch.compile(roots, fullgraph=True, backend="aot_eager")
        print(roots(9 * torch.eye(2, device={any_device!r})).tolist())
    """
    assert output_of(PRELUDE + code).splitlines() == ["[2.0, 2.0]", "[3.0, 3.0]"]


def test_a_broken_library_fails_only_its_own_ops(tmp_path):
    library = copy_package(tmp_path) / LAZY
    whole = library.read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "bare").write_bytes(whole.replace(b"keel_lazy_table_", b"keel_lazy_other_"))
    library.unlink()
    code = f"""
        import torchkeel
        def error_of(op):
            try:
                op(torch.eye(2))
            except torchkeel.UnsupportedError as error:
                return str(error)
        for replacement in (None, "cut", "bare"):
            if replacement:
                os.replace(replacement, {str(library)!r})
            ops = [torchkeel.linalg.eigh, torchkeel.linalg.cholesky] * 2
            (message,) = set(map(error_of, ops))
            print(message)
            other_ops("cpu")
    """
    messages = output_of(PRELUDE + code, path=[tmp_path], cwd=tmp_path).splitlines()
    reasons = ["it is missing", "it is cut short", "it lacks the symbol"]
    for message, reason in zip(messages, reasons, strict=True):
        assert message.startswith(f"{library} can't be loaded: {reason}")
        assert ". Reinstall torchkeel " in message

    examined = run_python("-m", "torchkeel", "doctor", "--load", "--json", path=[tmp_path])
    assert examined.returncode == 1
    assert json.loads(examined.stdout)["backends"][0]["lazy"][0]["error"] == messages[-1]
