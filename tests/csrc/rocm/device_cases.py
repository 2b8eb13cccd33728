"""What the shared cases don't show of the ROCm backend. test_rocm_kernels.py runs these."""

import re
import struct

import emulated_gpu
import pytest
import torch
from ck_draws import INSTANCES
from emulated_gpu import GPU, STREAM

import torchkeel
from attention_cases import Call, over_cache, paginate, starts, with_gradients
from bounds import assert_matches
from byte_cases import BYTES, Product, Step
from grouped_cases import FORMS, MM
from linalg_cases import check_all, positive
from torchkeel import linalg
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

BF16 = torch.bfloat16
each_instance = pytest.mark.parametrize(("dtype", "size"), INSTANCES, ids=str)


def launched(step):
    """The kernels that `step` launches, by the last two parts of their names."""
    GPU.launches.clear()
    step()
    assert {launch.stream for launch in GPU.launches} == {STREAM}
    names = [re.search(r"(\w+::\w+)[<(]", launch.kernel)[1] for launch in GPU.launches]
    return list(dict.fromkeys(names))


def operands(form, dtype=BF16, **shape):
    return form.inputs([40, 0, 150], "cpu", dtype, spare=5, **{"b": 2, "k": 136, "n": 72} | shape)


def random(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def train(dtype=BF16, size=128, value_size=0, **options):
    call = Call([40], [40], size=size, options=options, value_size=value_size)
    with_gradients(call.ours, call.inputs("cpu", dtype))


def prefill():
    pages, rows = random(3, 16, 1, 128), starts([40], "cpu")
    table = torch.tensor([[2, 0, 1]])
    flash_attn_varlen_func(random(40, 2, 128), pages, pages, rows, rows, 40, 40, block_table=table)


def decode(cache=None):
    cache = random(1, 40, 1, 128) if cache is None else cache
    flash_attn_with_kvcache(random(1, 1, 2, 128), cache, cache, num_splits=2)


CK_TRAINING = [
    "forward::ck_kernel",
    "portable::forward_kernel",  # which leaves at once, unless a peak is large
    "statistics::kernel",
    "backward::ck_kernel",
    "gpu::each_kernel",
    "portable::backward_kernel",
]
GUARD = "faults::guard_kernel"
PORTABLE_TRAINING = ["portable::forward_kernel", "statistics::kernel", "portable::backward_kernel"]
PORTABLE_DECODING = ["portable::forward_kernel", "cache::merge_kernel"]
CK_GEMM = ["grouped::ck_kernel", "gpu::bad_offsets_kernel"]
PORTABLE_GEMM = ["gpu::grouped_portable_kernel", "gpu::bad_offsets_kernel"]

# A call, its kernels on CK, and those that it takes elsewhere.
ROUTES = {
    "training": (train, CK_TRAINING, PORTABLE_TRAINING),
    "prefill": (prefill, ["forward::ck_kernel", GUARD], ["portable::forward_kernel", GUARD]),
    "decode": (
        decode,
        ["forward::ck_kernel", "cache::merge_kernel", "portable::forward_kernel"],
        PORTABLE_DECODING,
    ),
    **{f.name: (lambda f=f: f(*operands(f)), CK_GEMM, PORTABLE_GEMM) for f in FORMS},
}


@pytest.mark.parametrize("route", ROUTES)
def test_ck_is_taken_on_its_gpus_unless_it_is_capped(route, monkeypatch):
    step, on_ck, elsewhere = ROUTES[route]
    with GPU.posing_as("gfx942:sramecc+:xnack-") as index:
        assert launched(step) == on_ck
        assert GPU.state.selected == index
        monkeypatch.setenv("TORCHKEEL_ROCM", "portable")
        assert launched(step) == elsewhere
    with GPU.posing_as("gfx1100"):
        monkeypatch.setenv("TORCHKEEL_ROCM", "ck")
        assert launched(step) == elsewhere


NOT_FOR_CK = {
    "dropout": (lambda: train(dropout_p=0.1), PORTABLE_TRAINING),
    "softcap": (lambda: train(softcap=30.0), PORTABLE_TRAINING),
    "alibi": (lambda: train(alibi_slopes=torch.ones(4)), PORTABLE_TRAINING),
    "negative scale": (lambda: train(softmax_scale=-0.1), PORTABLE_TRAINING),
    "values of their own size": (lambda: train(value_size=64), PORTABLE_TRAINING),
    "float32": (lambda: train(torch.float32), PORTABLE_TRAINING),
    "head size 100": (lambda: train(size=100), PORTABLE_TRAINING),
    "head size 264": (lambda: train(size=264), PORTABLE_TRAINING),
    "unaligned cache": (lambda: decode(random(1, 40, 1, 132)[..., 4:]), PORTABLE_DECODING),
    "k of 132": (lambda: MM(*operands(MM, k=132)), PORTABLE_GEMM),
    "n of 68": (lambda: MM(*operands(MM, n=68)), PORTABLE_GEMM),
    "thin": (lambda: MM(*operands(MM, k=16, n=16)), PORTABLE_GEMM),
}


@pytest.mark.parametrize("case", NOT_FOR_CK)
def test_what_ck_would_get_wrong_takes_the_portable_kernels(case):
    step, kernels = NOT_FOR_CK[case]
    with GPU.posing_as("gfx942"):
        assert launched(step) == kernels


def test_a_gpu_without_code_is_named():
    complaint = r"code for .*gfx942.* emulated GPU \(gfx906\)"
    with GPU.posing_as("gfx906:xnack-"), pytest.raises(torchkeel.UnsupportedError, match=complaint):
        train()


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_ROCM", "sm90")
    with pytest.raises(RuntimeError, match=r"TORCHKEEL_ROCM is 'sm90'.* portable, ck"):
        train()


def test_more_threads_than_a_grid_can_count_are_refused():
    q = random(1, 1, 1, 1).expand(2**24, 1, 1, 1)
    with GPU.posing_as("gfx942"), pytest.raises(RuntimeError, match="Split the batch"):
        flash_attn_func(q, q, q)


def test_many_short_sequences_fit_the_grid_of_a_large_gpu(monkeypatch):
    monkeypatch.setattr(GPU.state, "multiprocessors", 304)
    q, ends = random(90_000, 1, 72).requires_grad_(), torch.arange(90_001)
    with GPU.posing_as("gfx942:sramecc-"):
        out = flash_attn_varlen_func(q, q, q, ends, ends, 1, 1)
        assert "backward::ck_kernel" in launched(lambda: out.backward(out))
    # No more than one for each sequence, and for the rows on either side of them.
    assert GPU.launches[1].blocks == 90_002


def test_a_read_outside_a_tensor_fails_the_launch(monkeypatch):
    x, w, offs = operands(MM)
    pack = emulated_gpu.pack

    def moved(*arguments):
        packed = pack(*arguments)
        right, wrong = (struct.pack("Q", w.data_ptr() + shift) for shift in (0, 16))
        packed.raw = packed.raw.replace(right, wrong)
        return packed

    with monkeypatch.context() as patch:
        patch.setattr(emulated_gpu, "pack", moved)
        with pytest.raises(RuntimeError, match=r"HIP failed while launching .* outside every"):
            MM(x, w, offs)
    MM.check(x, w, offs)


def test_only_checked_linear_algebra_waits_and_not_in_a_graph():
    a, before = positive(2, n=3), GPU.state.waits
    for step, *_ in ROUTES.values():
        step()
    assert launched(lambda: linalg.cholesky_ex(a)) == ["gpu::team_kernel"]
    assert GPU.state.waits == before
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
        linalg.cholesky(torch.stack([a[0], -a[1]]))
    assert (GPU.state.waits, GPU.state.stream) == (before + 1, STREAM)
    GPU.state.is_capturing = True
    try:
        with pytest.raises(RuntimeError, match="graph can't capture"):
            linalg.cholesky(a)
    finally:
        GPU.state.is_capturing = False


@each_instance
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (70, 9)}], ids=str)
def test_rows_of_no_sequence_empty_sequences_and_blind_queries(dtype, size, options):
    call = Call([0, 150, 5, 70], [3, 270, 0, 20], 6, 2, size, (3, 140), options)
    assert {*launched(lambda: call.check("cpu", dtype))} == {*CK_TRAINING, GUARD}
    out, _, *grads = with_gradients(call.ours, call.inputs("cpu", dtype))
    for tensor in (out, *grads):
        assert not tensor[:3].any()
        assert not tensor[-140:].any()


@each_instance
def test_the_order_of_blocks_and_waves_changes_no_bit(dtype, size, monkeypatch):
    # Four blocks share the tiles of keys for each head.
    monkeypatch.setattr(GPU, "backwards", False)
    call = Call([90], [700], 4, 2, size, options={"window_size": (600, 0)})
    inputs = call.inputs("cpu", dtype)
    first = call.check("cpu", dtype, inputs)
    GPU.backwards = True
    torch.testing.assert_close(with_gradients(call.ours, inputs), first, rtol=0, atol=0)


@each_instance
def test_a_nan_shows_and_stays_in_its_sequence(dtype, size):
    call = Call([20, 30, 20], [20, 30, 20], size=size, spare=(0, 0))
    q, k, v = call.inputs("cpu", dtype)
    k[25] = v[49] = q[20] = torch.nan
    out, _, *grads = with_gradients(call.ours, (q, k, v))
    for tensor in (out, *grads):
        assert tensor.isnan().flatten(1).any(1).tolist() == [20 <= row < 50 for row in range(70)]


@each_instance
@pytest.mark.parametrize("queries", [1, 40])
def test_rubbish_in_unused_slots_changes_no_bit(dtype, size, queries):
    q, k, v = (random(1, n, 2, size, dtype=dtype) for n in (queries, 64, 64))

    def run(fill):
        *paged, table = paginate((k, v), [13], 4, fill)
        return flash_attn_with_kvcache(q, *paged, cache_seqlens=13, block_table=table)

    assert torch.equal(run(torch.nan), run(0.0))


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_past_2_to_the_31(queries):
    # Only the pages in use are ever touched, so the rest takes no memory.
    pages = torch.empty(2**20 + 4, 16, 1, 128, dtype=BF16)
    q, k = random(1, queries, 1, 128), random(3, 16, 1, 128)
    table = torch.tensor([[2**20 + 3, 0, 2**20 + 1]])
    pages[table[0]] = k
    found = flash_attn_with_kvcache(q, pages, pages, block_table=table)
    keys = k.flatten(0, 1)[None]
    assert_matches([found], over_cache(q, keys, keys, [48])[:1])


def test_rows_past_2_to_the_31():
    memory = torch.empty(40, 2**26 + 128, dtype=BF16)
    spread = memory[:, :384].copy_(random(40, 384))
    q, k, v = spread.view(1, 40, 3, 1, 128).unbind(2)
    assert launched(lambda: Call([40], [40], 1, 1).check("cpu", BF16, (q, k, v))) == CK_TRAINING
    product = spread, random(2, 384, 8), torch.tensor([7, 39])
    assert launched(lambda: MM.check(*product)) == CK_GEMM


@pytest.mark.parametrize("queries", [1, 40])
def test_wild_indices_stay_inside_the_tensors(queries):
    # The emulator fails a launch that leaves them.
    cache, q = random(8, 16, 2, 128), random(4, queries, 2, 128)
    wild = torch.tensor([2**62, -(2**62), 2**31 - 1, -1, 3])
    for table in (None, wild.expand(4, -1)):
        for indices in ({}, {"cache_batch_idx": wild[1:], "cache_leftpad": wild[1:]}):
            indices |= {"cache_seqlens": wild[:4], "block_table": table}
            assert flash_attn_with_kvcache(q, cache, cache, **indices).isnan().all()
    flat = q.flatten(0, 1).requires_grad_()
    flash_attn_varlen_func(flat, flat, flat, wild, wild.flip(0), 1, 1).sum().backward()
    for form in FORMS:
        assert form(*operands(form)[:2], wild[:3]).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32, torch.float64], ids=str)
def test_the_portable_kernels_in_waves_of_64(dtype, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_ROCM", "portable")
    options = {"causal": True, "softcap": 5.0, "alibi_slopes": torch.rand(2)}
    Call([9, 30], [70, 3], 2, 1, 24, (1, 2), options).check("cpu", dtype)
    for form in FORMS:
        form.check(*operands(form, dtype, k=21, n=35))
    q, k, v = (random(1, n, 1, 24, dtype=dtype) for n in (1, 150, 150))
    expected = over_cache(q, k, v, [150])[:1]
    caches = [torch.cat([t[:, :-1], torch.zeros_like(q)], 1) for t in (k, v)]
    new = k[:, -1:], v[:, -1:]
    found = flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=149, num_splits=3)
    assert_matches([found], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("batch", "order"), [(90, 3), (5, 17), (1, 64), (1, 67)])
def test_linear_algebra_in_waves_of_64(dtype, batch, order):
    check_all(positive(batch, n=order, dtype=dtype))


@pytest.mark.parametrize("stored", [*BYTES, None], ids=str)
@pytest.mark.parametrize("queries", [[1, 0, 1], [1, 0, 60]], ids=str)
def test_a_mixed_step_and_caches_of_8_bits(queries, stored):
    Step(queries, [20, 3, 9], (2, 1), 40, stored, page_size=16, rotary=4).check("cpu", BF16)


@pytest.mark.parametrize("stored", BYTES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn], ids=str)
def test_weights_of_8_bits(dtype, stored):
    product = Product([5, 0, 9], k=130, n=20, stored=stored)
    product.check(product.arguments("cpu", dtype))
