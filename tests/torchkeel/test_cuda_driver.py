"""The ops beside what else a program does with NVIDIA's driver. Each case has its own process."""

import textwrap

import pytest
import torch

import torchkeel
from backends import backend_of
from processes import output_of

# Only copies touch the GPU here, since torch's own kernels need not have PTX.
PRELUDE = """
import ctypes, torch, torchkeel
from torchkeel import linalg
from torchkeel.flash_attn import flash_attn_func

def check(function, *inputs):
    found = function(*(tensor.cuda() for tensor in inputs)).cpu()
    torch.testing.assert_close(found, function(*inputs), rtol=2**-7, atol=1e-3)

def product(dtype):
    x, w = torch.randn(200, 64).to(dtype), torch.randn(2, 64, 64).to(dtype)
    check(lambda x, w, offs: torchkeel.grouped_mm(x, w, offs=offs), x, w, torch.tensor([70, 200]))

def attention():
    q, k, v = torch.rand(3, 1, 200, 2, 128).bfloat16()
    check(flash_attn_func, q, k, v)

def every_code():
    # Hopper has an instruction that widens FP8, which the PTX for older GPUs does without.
    v = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).view(2, 1, 1, 128)
    q, one = torch.zeros(v.shape).bfloat16(), torch.ones(()).cuda()
    inputs = (tensor.cuda() for tensor in (q, q.to(v.dtype), v))
    found = torchkeel.attention(*inputs, k_descale=one, v_descale=one).cpu()
    torch.testing.assert_close(found, v.bfloat16(), rtol=0, atol=0, equal_nan=True)

def factor(n):
    check(linalg.cholesky, torch.eye(n) + 0.5)

driver = ctypes.CDLL("libcuda.so.1")
"""


@pytest.fixture
def run(any_device):
    if backend_of(any_device) != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    return lambda code, **variables: output_of(PRELUDE + textwrap.dedent(code), **variables)


def test_forced_ptx_takes_a_path_that_has_some(run):
    said = run(
        """
        try:
            product(torch.bfloat16), product(torch.float32), attention(), every_code(), factor(8)
            print("ran")
        except torchkeel.UnsupportedError as error:
            print(error)
        """,
        CUDA_FORCE_PTX_JIT="1",
    )
    targets = torchkeel._core.native.BACKENDS["cuda"].manifests[0]["gpu_targets"]
    has_ptx = any(target.startswith("compute_") for target in targets)
    assert said == "ran" if has_ptx else "CUDA_FORCE_PTX_JIT" in said


def test_a_failed_launch_is_not_blamed_on_the_next(run):
    run("""
        x, offs = torch.ones(64, 64).bfloat16().cuda(), torch.tensor([64]).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            torchkeel.grouped_mm(x, x[None], offs=offs)
            # Waiting during a capture spoils it, and every launch fails until it ends.
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            assert driver.cuStreamBeginCapture_v2(stream, 2) == 0
            assert driver.cuStreamSynchronize(stream) != 0
            try:
                torchkeel.grouped_mm(x, x[None], offs=offs)
                raise SystemExit("the launch did not fail")
            except RuntimeError as error:
                assert "launching a kernel" in str(error), error
            driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
        product(torch.float32)
    """)


def test_a_green_context_stays_current(run):
    if not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("this torch has no green contexts")
    run("""
        def current():
            context = ctypes.c_void_p()
            assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
            return context.value

        def every_op():
            before = current()
            product(torch.bfloat16), product(torch.float32), attention(), factor(8), factor(80)
            assert current() == before

        torch.ones(1).cuda()
        every_op()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        every_op()
        green.pop_context()
        every_op()
    """)
