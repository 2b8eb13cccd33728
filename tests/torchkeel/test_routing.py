"""`enable()` takes a call only where that changes nothing but its speed."""

import re
import threading
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import grouped_mm
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchkeel
from processes import run_python
from torchkeel._routes import route

SDPA = "scaled_dot_product_attention"
CLOSE = partial(assert_close, rtol=1e-3, atol=1e-3)

pytestmark = pytest.mark.skipif(
    torch.ops.torchkeel._path(torch.empty(0)) == "portable", reason="that path takes no call"
)


@pytest.fixture(autouse=True)
def _restored():
    torch.manual_seed(0)
    yield
    torchkeel.disable()
    route._untimed.cache_clear()  # since a test may have capped the path


def qkv(length=256, gradient=False, heads=2):
    return [
        torch.randn(4, n, length, 64, requires_grad=gradient) for n in (4, heads * 2, heads * 2)
    ]


def both(work):
    """What `work` gives without us and with us, and what was routed."""
    results = []
    for switch in torchkeel.disable, torchkeel.enable:
        switch()
        torch.manual_seed(1)
        results.append(work())
    return *results, torchkeel.routed()


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(
        result.square().sum(), [t for t in inputs if t.requires_grad]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"attn_mask": torch.arange(256) % 3 > torch.arange(256)[:, None] % 4},
        {"attn_mask": torch.linspace(-3, 3, 256).expand(1, 4, 256, 256)},
        {"enable_gqa": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_attention_and_its_gradients(options):
    inputs = qkv(gradient=True, heads=1 if "enable_gqa" in options else 2)
    theirs, ours, routed = both(lambda: with_gradients(partial(sdpa, **options), *inputs))
    CLOSE(ours, theirs)
    assert ours[0].stride() == theirs[0].stride()
    assert routed == {SDPA: {"taken": 1, "left": {}}}


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_attention_under_a_mode(mode):
    inputs = qkv()
    with mode():
        theirs, ours, routed = both(lambda: sdpa(*inputs))
    assert_close(ours, theirs, rtol=0.02, atol=0.01)
    assert routed[SDPA] == {"taken": 1, "left": {}}


def chosen(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*inputs)


def second_derivative(q, k, v):
    bias = torch.zeros(256, 256, requires_grad=True)
    (first,) = torch.autograd.grad(sdpa(q, k, v, bias).square().sum(), bias, create_graph=True)
    return torch.autograd.grad(first.square().sum(), bias)


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda q, k, v: sdpa(q[:1, :, :4], k[:1], v[:1]), "small"),
        (partial(sdpa, dropout_p=0.5), "dropout"),
        (chosen, "a backend was chosen"),
        (second_derivative, "second derivative"),
        (lambda *inputs: sdpa(*(t[0] for t in inputs)), "shapes"),
        (lambda *inputs: sdpa(*(t.double() for t in inputs)), "float64"),
    ],
)
def test_what_stays_with_torch_gives_its_very_bits(work, reason):
    theirs, ours, routed = both(partial(work, *qkv()))
    assert_close(ours, theirs, rtol=0, atol=0)
    assert routed[SDPA]["taken"] == 0
    assert [reason in text for text in routed[SDPA]["left"]] == [True]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_and_counters_see_torchs_operators():
    from torch.utils.flop_counter import FlopCounterMode

    q, k, v = qkv()

    def work():
        with FlopCounterMode(display=False) as counter:
            sdpa(q, k, v)
        found = (
            torch.func.grad(lambda q: sdpa(q, k, v).sum())(q),
            torch.vmap(sdpa)(q[None], k[None], v[None]),
        )
        return found, counter.get_total_flops()

    theirs, ours, _ = both(work)
    CLOSE(ours, theirs)


def test_a_bad_call_gets_torchs_own_error():
    def error():
        with pytest.raises(RuntimeError) as raised:
            sdpa(*qkv(), torch.ones(3, 3, dtype=torch.bool))
        return str(raised.value)

    theirs, ours, _ = both(error)
    assert ours == theirs


def test_a_checkpoint_recomputes_alike():
    inputs = qkv(gradient=True)
    theirs, ours, routed = both(
        lambda: with_gradients(partial(checkpoint, sdpa, use_reentrant=False), *inputs)
    )
    CLOSE(ours, theirs)
    assert routed[SDPA]["left"] == {}


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_layers(training):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 64, 0.0, batch_first=True).train(training)
    x = torch.randn(2, 512, 128)
    with torch.set_grad_enabled(training):
        theirs, ours, routed = both(
            lambda: (layer(x), layer.self_attn(x, x, x, need_weights=False)[0])
        )
    CLOSE(ours, theirs)
    assert routed == {SDPA if training else "MultiheadAttention": {"taken": 2, "left": {}}}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_grouped_mm_and_its_gradients(dtype):
    x, w = (torch.randn(shape).to(dtype).requires_grad_() for shape in [(512, 64), (8, 64, 128)])
    offs = torch.arange(64, 513, 64, dtype=torch.int32)
    theirs, ours, routed = both(lambda: with_gradients(partial(grouped_mm, offs=offs), x, w))
    for found, expected in zip((ours[0], *ours[1]), (theirs[0], *theirs[1]), strict=True):
        assert_close(
            found, expected, rtol=0, atol=expected.abs().max().item() * 8 * torch.finfo(dtype).eps
        )
    assert routed == {"grouped_mm": {"taken": 3, "left": {}}}


def positive(count=300):
    a = torch.randn(count, 4, 4, dtype=torch.float64)
    return (a @ a.mT + torch.eye(4)).requires_grad_()


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("eigh", torch.linalg.eigvalsh),
        ("eigh", lambda a: torch.linalg.eigh(a, "U").eigenvectors.abs() ** 3),
        ("cholesky", torch.linalg.cholesky),
        ("cholesky", lambda a: torch.linalg.cholesky_ex(a, upper=True).L),
        ("solve", lambda a: torch.linalg.solve(a, a.flip(0)[..., :2])),
        ("solve", lambda a: torch.linalg.solve(a, a[..., 0])),
    ],
)
def test_linear_algebra(name, work):
    theirs, ours, routed = both(partial(with_gradients, work, positive()))
    assert_close(ours, theirs)
    assert ours[0].dim() == 2 or ours[0].stride() == theirs[0].stride()
    assert routed[f"linalg.{name}"]["taken"] == 1


def test_a_singular_matrix_raises_as_in_torch():
    a = positive().detach().index_fill(0, torch.tensor(7), 0)
    torchkeel.enable()
    for work in torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a):
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 7"):
            work(a)


@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_is_taken_and_given_back(backend):
    from torch._inductor import config

    inputs, matrices = qkv(gradient=True), positive().detach()
    work = torch.compile(
        lambda q, k, v: sdpa(q, k, v, is_causal=True) + torch.linalg.cholesky(matrices).mean(),
        backend=backend,
        fullgraph=True,
    )

    # Inductor would spend most of the time on vector code and headers for its own two loops.
    @config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
    def run():
        with torch.profiler.profile(acc_events=True) as profile:
            found = with_gradients(work, *inputs)
        names = " ".join(event.name for event in profile.events())
        return found, set(re.findall("torchkeel::_?([a-z]+)", names))

    with torchkeel.enable():
        ours, used = run()
    theirs, unused = run()
    CLOSE(ours, theirs)
    assert {"attention", "linalg"} <= used
    assert not unused


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_an_export_holds_only_torchs_operators():
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, q, k, v: sdpa(q, k, v)})()
    with torchkeel.enable():
        program = torch.export.export(module, tuple(qkv())).run_decompositions()
    assert "torchkeel" not in str(program.graph)


def test_everything_is_restored():
    def state():
        table = torch._C._dispatch_dump_table
        names = (SDPA, "_grouped_mm", "_linalg_eigh")
        return [table(f"aten::{name}") for name in names], torch.compiler.config.cache_key_tag

    before = state()
    with torchkeel.enable():
        with torchkeel.enable():
            pass
        assert state() != before
        thread = threading.Thread(target=sdpa, args=qkv())
        thread.start()
        thread.join()
    sdpa(*qkv())
    assert state() == before
    assert torchkeel.routed()[SDPA]["taken"] == 1


SCRIPT = """
import sys, torch, beside
q = torch.ones(1, 4, 256, 64)
for x in q, q[:, :, :2]:
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
print(__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("program", [["work/script.py"], ["-m", "script"]])
def test_running_a_program(tmp_path, program):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/script.py").write_text(SCRIPT)
    (tmp_path / "work/beside.py").touch()
    folder = tmp_path / "work" if "-m" in program else tmp_path
    done = run_python("-m", "torchkeel", "run", "--report", *program, "-m", "--help", cwd=folder)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', '--help']\n")
    assert f"{SDPA}: took 1\n    left 1: torch is as fast" in done.stderr


@pytest.mark.parametrize(
    ("dtype", "shape", "kind", "is_taken"),
    [
        (torch.bfloat16, (8, 32, 2048, 64), "causal", True),
        (torch.bfloat16, (8, 32, 2048, 64), "plain", False),
        (torch.bfloat16, (1, 4, 2048, 128), "causal", False),
        (torch.float16, (16, 16, 1024, 128), "padded", True),
        (torch.bfloat16, (8, 16, 1024, 64), "bias", True),
        (torch.float32, (8, 16, 1024, 64), "padded", True),
        (torch.float32, (8, 16, 1024, 128), "plain", False),
    ],
)
def test_what_a_gpu_takes(real_gpu, dtype, shape, kind, is_taken):
    batch, heads, length, _ = shape
    inputs = [torch.randn(shape, dtype=dtype, device=real_gpu).requires_grad_() for _ in "qkv"]
    if kind == "bias":
        inputs.append(torch.randn(1, heads, length, length).to(inputs[0]).requires_grad_())
    elif kind == "padded":
        inputs.append(torch.rand(batch, 1, 1, length, device=real_gpu) < 0.9)
    attend = partial(sdpa, is_causal=kind == "causal")
    theirs, ours, routed = both(lambda: with_gradients(lambda *t: attend(*t).float(), *inputs))
    for found, expected in zip((ours[0], *ours[1]), (theirs[0], *theirs[1]), strict=True):
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        assert error < max(2 * torch.finfo(dtype).eps, 1e-4)
    is_hopper = torch.ops.torchkeel._path(inputs[0]) == "sm90"
    assert routed[SDPA]["taken"] == (is_taken and is_hopper)
