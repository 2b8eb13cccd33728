"""The linear algebra ops under torch.compile, autocast, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from linalg_cases import USES, each_use, largest, positive
from modes import each_mode
from streams import capture, delayed_side_stream
from torchkeel import linalg

# torch says this when a matrix product is the first thing that a thread does.
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


@pytest.fixture
def any_gpu(any_device):
    if any_device == "cpu":
        pytest.skip("needs a GPU")
    return any_device


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def every_use(a):
    return [use(linalg, a) for use in USES.values()]


@pytest.mark.parametrize("name", ["eigh", "cholesky", "solve", "solve_checked"])
def test_opcheck(any_device, name):
    a = positive(2, n=3, device=any_device).requires_grad_()
    b = torch.randn_like(a[..., :2]).requires_grad_()
    inputs = {"eigh": (a, True), "cholesky": (a, 0), "solve": (a, b, 0)}.get(name, (a, b, 1))
    op = getattr(torch.ops.torchkeel, f"linalg_{name}").default
    assert set(torch.library.opcheck(op, inputs).values()) == {"SUCCESS"}


def test_one_graph_serves_changing_sizes(any_device):
    function = compiled(every_use, fullgraph=True, dynamic=True)
    for stance, batch, n in [("default", 3, 5), ("fail_on_recompile", 9, 7)]:
        a = positive(batch, n=n, device=any_device).requires_grad_()
        with torch.compiler.set_stance(stance):
            results = function(a), every_use(a)
        found, expected = ((*out, *torch.autograd.grad(out, a, out)) for out in results)
        torch.testing.assert_close(found, expected)


def test_a_compiled_call_raises_what_an_eager_one_does(any_device):
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 0"):
        compiled(linalg.cholesky, fullgraph=True)(-positive(2, n=3, device=any_device))


@pytest.mark.large
@pytest.mark.parametrize("name", ["eigvalsh", "cholesky", "solve_ex"])
@each_mode
def test_every_mode_of_torch(any_device, name, mode):
    def function(module, a):
        return USES[name](module, (a + a.mT) / 2)

    a = positive(2, n=3, device=any_device)
    mode(partial(function, linalg), partial(function, torch.linalg), a)


@pytest.mark.parametrize("name", ["eigvalsh", "cholesky"])
@pytest.mark.parametrize(
    "transform", [partial(compiled, fullgraph=True), torch.vmap], ids=["compile", "vmap"]
)
def test_a_traced_matrix_that_goes_to_torch_is_checked_too(name, transform):
    def function(a):
        return linalg.eigvalsh(a) if name == "eigvalsh" else linalg.cholesky_ex(a).info

    a, traced = positive(2, n=33), transform(function)
    torch.testing.assert_close(traced(a), function(a))
    a[1, 5, 5] = torch.inf
    if name == "cholesky":
        assert traced(a).tolist() == [0, 6]
    else:
        with pytest.raises(torch.linalg.LinAlgError, match=r"element 1.* NaN or infinity"):
            traced(a)


@each_use
def test_the_meta_device_gives_shapes(use):
    for a in (positive(2, n=3), positive(2, n=3).to(torch.complex128)):
        assert use(linalg, a.to("meta")).shape == use(linalg, a).shape


@pytest.mark.parametrize("name", [name for name in USES if name != "eigh"])
def test_autocast_costs_no_precision(any_device, name):
    def step(a):
        out = USES[name](linalg, a)
        return out, *torch.autograd.grad(out, a, out)

    a = positive(2, n=6, device=any_device, dtype=torch.float32).requires_grad_()
    with torch.autocast(any_device, torch.bfloat16):
        found = step(a)
        assert USES[name](linalg, a.bfloat16()).dtype == torch.float32
    torch.testing.assert_close(found, step(a), rtol=0, atol=0)


@pytest.mark.parametrize(("batch", "n"), [(50, 8), (50, 80), (1, 200)])
def test_a_cuda_graph_replays_the_ex_forms(any_gpu, batch, n):
    a = positive(batch, n=n, device=any_gpu, dtype=torch.float32)

    def step():
        return *linalg.cholesky_ex(a), *linalg.solve_ex(a, a[..., :2].cos())

    def waiting_is_refused():
        with pytest.raises(RuntimeError, match="graph can't capture"):
            linalg.eigh(a)

    graph, captured = capture(any_gpu, step, waiting_is_refused)
    a.copy_(positive(batch, n=n))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
    a[-1] = 0
    graph.replay()
    assert captured[1].tolist() == captured[3].tolist() == [0] * (batch - 1) + [1]


@each_use
@pytest.mark.parametrize("n", [8, 80])
def test_a_side_stream_behind_a_delay(any_gpu, use, n):
    a = positive(5, n=n, device=any_gpu)
    expected, late = use(linalg, a), torch.zeros_like(a)
    with delayed_side_stream(any_gpu):
        found = use(linalg, late.copy_(a))
    torch.testing.assert_close(found, expected)


def test_calls_from_many_new_threads(any_device):
    def run(a):
        with torch.Stream(any_device) if not a.is_cpu else torch.no_grad():
            return [out.cpu() for out in every_use(a)]

    inputs = [positive(9, n=n, device=any_device) for n in largest(any_device)] * 8
    expected = [[out.cpu() for out in every_use(a)] for a in inputs]
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), expected)
