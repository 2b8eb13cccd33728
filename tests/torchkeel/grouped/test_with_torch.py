"""The grouped ops under torch.compile, autocast, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from grouped_cases import FORMS, MM
from modes import each_mode
from streams import capture, delayed_side_stream
from tensors import LAYOUTS, dtype_id

each_form = pytest.mark.parametrize("form", FORMS, ids=str)
two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)


@each_form
def test_opcheck(any_device, form):
    left, right, offs = form.inputs([3, 0, 6], any_device, spare=1)
    op = getattr(torch.ops.torchkeel, form.op.__name__).default
    inputs = left.requires_grad_(), LAYOUTS["transposed"](right).requires_grad_(), offs
    assert set(torch.library.opcheck(op, inputs).values()) == {"SUCCESS"}


@each_form
def test_one_graph_serves_changing_sizes(any_device, form):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda a, b, offs: form.op(a, b, offs=offs),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for stance, sizes in [("default", [9, 0, 11, 2]), ("fail_on_recompile", [5, 8, 1, 30, 2])]:
        left, right, offs = form.inputs(sizes, any_device, spare=1)
        leaves = left.requires_grad_(), right.requires_grad_()
        with torch.compiler.set_stance(stance):
            results = compiled(left, right, offs), form(left, right, offs)
        found, expected = ((out, *torch.autograd.grad(out, leaves, out)) for out in results)
        torch.testing.assert_close(found, expected)


@pytest.mark.large
@each_form
@each_mode
def test_every_mode_of_torch(any_device, form, mode):
    left, right, offs = form.inputs([3, 0, 9], any_device, torch.float64, spare=1, k=3, n=2)
    # The product is linear in `left`, so this matrix stands for it in torch's own ops.
    matrix = torch.autograd.functional.jacobian(lambda a: form.reference(a, right, offs), left)
    mode(
        lambda a: form.op(a, right, offs=offs), lambda a: torch.tensordot(matrix, a, a.dim()), left
    )


@each_form
def test_one_tensor_as_both_operands(any_device, form):
    left, _, offs = form.inputs([2, 1], any_device, torch.float64, b=3, k=3, n=3)

    def product(a, function):
        return function(a, a.expand(2, *a.shape) if "g" in form.letters[1] else a, offs)

    left.requires_grad_()
    results = product(left, form), product(left, form.reference)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, left, out)) for out in results))


@each_form
def test_the_meta_device_gives_shapes(form):
    inputs = form.inputs([3, 4], "cpu")
    assert form(*(tensor.to("meta") for tensor in inputs)).shape == form(*inputs).shape


@each_form
def test_autocast(any_device, form):
    left, right, offs = form.inputs([3, 9], any_device)
    weights = right.bfloat16()
    with torch.autocast(any_device, torch.bfloat16):
        out = form(left.requires_grad_(), weights, offs)
        without_grad = form(left.detach(), weights, offs)
        assert form(left.double(), right.double(), offs).dtype == torch.float64
    assert torch.equal(out, form(left.bfloat16(), weights, offs))
    assert torch.equal(out, without_grad)
    assert out.dtype == torch.bfloat16
    assert torch.autograd.grad(out.sum(), left)[0].dtype == torch.float32


def test_autocast_under_compile(any_device):
    x, w, offs = MM.inputs([3, 9], any_device)
    torch.compiler.reset()
    with torch.autocast(any_device, torch.bfloat16):
        found = torch.compile(MM.op, fullgraph=True, backend="aot_eager")(x, w, offs=offs)
        torch.testing.assert_close(found, MM(x, w, offs), rtol=0, atol=0)


def test_agrees_with_torchs_grouped_mm():
    x, w, offs = MM.inputs([8, 0, 24], "cpu", k=16, n=32)
    for left, right in [(x, w), (x.T, x)]:
        expected = torch.nn.functional.grouped_mm(left, right, offs=offs)
        torch.testing.assert_close(MM(left, right, offs), expected, rtol=1e-5, atol=1e-4)


@each_form
@two_dtypes
def test_cuda_graph_replays_with_new_offsets(real_gpu, form, dtype):
    left, right, offs = form.inputs([300] * 40, real_gpu, dtype, k=264, n=520)
    leaves = left.requires_grad_(), right.requires_grad_()

    def step():
        out = form(left, right, offs)
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    graph, captured = capture(real_gpu, step)
    for _ in range(2):
        offs.copy_(torch.randint_like(offs, 11_000).sort().values)
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@each_form
@two_dtypes
def test_a_side_stream_behind_a_delay(real_gpu, form, dtype):
    left, right, offs = form.inputs([40, 90], real_gpu, dtype, k=64, n=64)
    expected, late = form(left, right, offs), torch.zeros_like(left)
    with delayed_side_stream(real_gpu):
        found = form(late.copy_(left), right, offs)
    assert torch.equal(found, expected)


def test_calls_from_many_new_threads(device):
    inputs = MM.inputs([100, 30], device, torch.bfloat16, k=64, n=64)
    expected = MM(*inputs)
    with ThreadPoolExecutor(8) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(lambda _: MM(*inputs), range(32)))
