"""Dense and variable-length attention and their gradients, against the definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attention_strategies as any_
from attention_cases import Call, define, starts, with_gradients
from bounds import assert_matches, expect
from tensors import LAYOUTS, dtype_id
from torchkeel import flash_attn
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func

two_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)


@pytest.mark.emulated
@given(st.data(), any_.dtypes, any_.head_counts, any_.head_sizes, any_.lengths, any_.lengths)
def test_dense(device, data, dtype, heads, size, queries, keys):
    batch = data.draw(st.integers(1, 2))
    options = data.draw(any_.options(batch, heads[0], device))
    Call([queries] * batch, [keys] * batch, *heads, size, options=options).check(device, dtype)


@pytest.mark.emulated
@given(st.data(), any_.dtypes, any_.head_counts, any_.head_sizes)
def test_variable_length(device, data, dtype, heads, size):
    pairs = data.draw(st.lists(st.tuples(any_.lengths, any_.lengths), min_size=1, max_size=3))
    spare = data.draw(st.tuples(st.sampled_from([0, 3]), st.sampled_from([0, 1, 140])))
    options = data.draw(any_.options(len(pairs), heads[0], device))
    Call(*map(list, zip(*pairs, strict=True)), *heads, size, spare, options).check(device, dtype)


@pytest.mark.large
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_id)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (300, 40), "softcap": 20.0}], ids=str
)
def test_more_tiles_than_a_gpu_has_multiprocessors(gpu, size, dtype, options):
    Call([1100] * 3, [1250] * 3, 12, 6, size, options=options).check(gpu, dtype)
    Call([900, 1, 2100, 0, 77], [900, 600, 2100, 5, 400], 12, 6, size, (0, 9), options).check(
        gpu, dtype
    )


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (70, 0)}], ids=str)
def test_long_sequences_with_few_kv_heads(real_gpu, size, options):
    Call([1030] * 2, [1400] * 2, 8, 1, size, options=options).check(real_gpu, torch.bfloat16)
    call = Call([2500, 0, 300], [2400, 4, 300], 8, 2, size, (2, 9), options)
    call.check(real_gpu, torch.float16)


@pytest.mark.parametrize("queries", [300, 641, 705, 768, 800, 833])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (0, 0), (64, 64), (200, 1)], ids=str)
def test_tiles_whose_rows_see_different_keys(real_gpu, queries, window):
    for keys in (queries, queries + 63, queries - 250):
        call = Call([queries] * 3, [keys] * 3, 18, 18, options={"window_size": window})
        call.check(real_gpu, torch.bfloat16)


@two_dtypes
@pytest.mark.parametrize("sizes", [(192, 128), (136, 72), (64, 128), (40, 7), (8, 300)], ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 4.0}], ids=str)
def test_values_with_a_head_size_of_their_own(device, dtype, sizes, options):
    Call([150, 3], [290, 70], 4, 2, sizes[0], (0, 2), options, sizes[1]).check(device, dtype)


def test_values_of_their_own_size_in_many_tiles(real_gpu):
    for batch, kv_heads in (3, 8), (1, 1):
        call = Call([1100] * batch, [1250] * batch, 8, kv_heads, 192, (), {"causal": True}, 128)
        call.check(real_gpu, torch.float16)


def test_more_rows_than_one_task_owns(device):
    Call([700], [650], 2, 1, 32, options={"causal": True}).check(device, torch.bfloat16)


@two_dtypes
@pytest.mark.parametrize("kv_heads", [8, 2, 1])
def test_grouped_heads(device, dtype, kv_heads):
    Call([70] * 2, [90] * 2, 8, kv_heads, options={"causal": True}).check(device, dtype)


@two_dtypes
def test_rows_of_no_sequence_are_zero(device, dtype):
    call = Call([20, 28], [20, 28], spare=(0, 16))
    inputs = call.inputs(device, dtype)
    for tensor in inputs:
        tensor[48:] = torch.nan
    out, lse, *grads = with_gradients(call.ours, inputs)
    for tensor in (out, *grads):
        assert tensor[:48].isfinite().all()
        assert (tensor[48:] == 0).all()
    assert (lse[:, 48:] == -torch.inf).all()


@two_dtypes
@pytest.mark.parametrize(
    "call",
    [
        Call([0, 5, 4, 0], [3, 5, 0, 4], spare=(0, 0)),
        Call([], [], spare=(0, 0)),
        Call([], [], spare=(0, 6)),
        Call([0], [9]),
        Call([40], [0]),
    ],
    ids=["some sequences", "no rows", "no sequences", "no queries", "no keys"],
)
def test_empty_work(device, dtype, call):
    call.check(device, dtype)


def test_an_empty_batch(device):
    q = torch.zeros(0, 5, 2, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    out = flash_attn_func(q, q, q)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape


@two_dtypes
def test_a_query_that_sees_no_key_gives_zeros(device, dtype):
    out, lse, grad_q, *_ = Call([150], [20], options={"causal": True}).check(device, dtype)
    assert (out[:, :130] == 0).all()
    assert (grad_q[:, :130] == 0).all()
    assert (lse[..., :130] == -torch.inf).all()


@two_dtypes
@pytest.mark.parametrize(("keys", "expected"), [(5, [2.5, 3]), (2, [0, 0, 0, 1, 1.5])])
def test_causal_masks_align_at_the_bottom_right(device, dtype, keys, expected):
    q, k = (torch.zeros(1, n, 1, 64, device=device, dtype=dtype) for n in (len(expected), keys))
    v = k + torch.arange(1, keys + 1, device=device)[:, None, None]
    assert flash_attn_func(q, k, v, causal=True)[0, :, 0, 0].tolist() == pytest.approx(
        expected, abs=1e-6
    )


@two_dtypes
def test_large_scores_do_not_overflow(device, dtype):
    q, k, v = Call([40], [200]).inputs(device, dtype)
    q, k = (q * 8).round(), (k * 8).round()  # whole numbers, so that products are exact
    found = flash_attn_func(q, k, v, softmax_scale=4.0)
    assert_matches(found, expect(lambda *t: define(*t, 4.0)[:1], q[0], k[0], v[0]))


@two_dtypes
def test_a_nan_shows_and_stays_in_its_sequence(device, dtype):
    call = Call([30, 30, 30], [50, 50, 50], spare=(0, 0))
    q, k, v = call.inputs(device, dtype)
    k[50:100, :, 0] = v[50:100] = torch.nan
    for tensor in with_gradients(call.ours, (q, k, v))[::2]:
        assert [bool(part.isnan().any()) for part in tensor.chunk(3)] == [False, True, False]


@two_dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_what_copies_do(device, dtype, layout):
    call = Call([37] * 2, [45] * 2, size=72, options={"causal": True})
    inputs = call.inputs(device, dtype)
    found = with_gradients(call.ours, [LAYOUTS[layout](tensor) for tensor in inputs])
    torch.testing.assert_close(found, with_gradients(call.ours, inputs), rtol=0, atol=0)


@two_dtypes
def test_broadcast_inputs_and_gradients(device, dtype):
    q, k, v = Call([40] * 3, [50]).inputs(device, dtype)
    Call([40] * 3, [50] * 3).check(
        device, dtype, (q, k.expand(3, -1, -1, -1), v[:, :, :1].expand(3, -1, 2, -1))
    )
    out = flash_attn_func(q[:1].requires_grad_(), k.requires_grad_(), v)
    expected = torch.autograd.grad(out, k, torch.ones_like(out), retain_graph=True)
    assert torch.equal(*expected, *torch.autograd.grad(out.sum(), k))


@pytest.mark.parametrize("varlen", [False, True])
def test_packed_forms(any_device, varlen):
    qkv = torch.randn(*([50] if varlen else [2, 25]), 3, 2, 64, device=any_device).half()
    ends, prefix = starts([20, 30], any_device), "flash_attn_varlen" if varlen else "flash_attn"
    one, both = ((ends, 30), (ends, ends, 30, 30)) if varlen else ((), ())
    options = 0.25, 0.2, False, (9, 3), 5.0, torch.rand(2, device=any_device), True, True

    def results(form, split, lengths):
        torch.manual_seed(1)
        function = getattr(flash_attn, f"{prefix}{form}_func")
        return with_gradients(
            lambda packed: function(*split(packed), *lengths, *options)[:2], [qkv]
        )

    expected = results("", lambda t: t.unbind(-3), both)
    for found in (
        results("_qkvpacked", lambda t: [t], one),
        results("_kvpacked", lambda t: (t.select(-3, 0), t.narrow(-3, 1, 2)), both),
    ):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_wrong_longest_lengths_and_wide_strided_offsets_do_no_harm(device):
    call = Call([150, 20], [150, 170], spare=(0, 0))
    q, k, v = call.inputs(device, torch.bfloat16)
    ends = (
        starts(n, device, dtype=torch.int64).repeat_interleave(2)[::2]
        for n in (call.queries, call.keys)
    )
    assert torch.equal(flash_attn_varlen_func(q, k, v, *ends, 1, 1), call.ours(q, k, v)[0])


def test_gradcheck(any_device):
    options = {"causal": True, "softcap": 2.0, "alibi_slopes": torch.rand(2, device=any_device)}
    call = Call([3], [4], 2, 1, 3, options=options)
    inputs = [tensor.requires_grad_() for tensor in call.inputs(any_device, torch.float64)]
    assert torch.autograd.gradcheck(call.ours, inputs)


def test_backward_gives_the_same_bits_each_time(device):
    length = 200 if device == "cpu" else 1500
    call = Call([length], [length], 8, 2, options={"causal": True, "deterministic": True})
    inputs = call.inputs(device, torch.bfloat16)
    first = with_gradients(call.ours, inputs)
    for _ in range(20):
        torch.testing.assert_close(with_gradients(call.ours, inputs), first, rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("varlen", [False, True])
def test_80000_short_sequences(device, varlen):
    q, k, v = (torch.randn(80_000, 2, 1, 8, device=device).bfloat16() for _ in "qkv")
    ends = torch.arange(0, 160_001, 2, device=device)

    def ours(*inputs):
        if not varlen:
            return (flash_attn_func(*inputs),)
        return (
            flash_attn_varlen_func(*(t.flatten(0, 1) for t in inputs), ends, ends, 2, 2).view_as(q),
        )

    def exact(q, k, v):
        as_heads = (t[:, :, 0].transpose(0, 1) for t in (q, k, v))
        return (define(*as_heads)[0].transpose(0, 1)[:, :, None],)

    expected = expect(lambda *t: with_gradients(exact, t), q, k, v)
    assert_matches(with_gradients(ours, (q, k, v)), expected)


def test_rows_past_2_to_the_31(device):
    # Only the rows in use are ever touched, so on the CPU the rest takes no memory.
    memory = torch.empty(2**31 + 2**27, dtype=torch.bfloat16, device=device)
    call = Call([35], [35], 1, 1, options={"causal": True})
    views = [
        memory[64 * i :].as_strided((1, 35, 1, 64), (0, 2**26 - 2**19, 64, 1)) for i in range(3)
    ]
    assert views[0].stride(1) * 34 > 2**31
    for view, values in zip(views, call.inputs(device, torch.bfloat16), strict=True):
        view.copy_(values)
    found = with_gradients(lambda q, k, v: (flash_attn_func(q, k, v, causal=True),), views)
    expected = expect(lambda *t: with_gradients(lambda *u: call.exact(*u)[:1], t), *views)
    assert_matches(found, expected)
