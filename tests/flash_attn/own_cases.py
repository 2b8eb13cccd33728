"""What the stand-in adds to torchkeel's functions. test_stand_in.py runs these."""

import flash_attn_interface as third
import pytest
import torch
from flash_attn import bert_padding, flash_attn_func, flash_attn_varlen_func
from flash_attn import flash_attn_interface as second
from flash_attn.layers import rotary
from torch.testing import assert_close

import torchkeel


def random(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_two_halves_give_what_autograd_does(dropout):
    q, k, v, of_out = random(
        (2, 9, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (2, 9, 4, 8), dtype=torch.half
    )
    scoring = dropout, 0.4, True, 3, -1, 2.0, torch.rand(4)
    torch.manual_seed(1)
    out, lse, _, state = second._flash_attn_forward(q, k, v, *scoring, False)
    found = [*map(torch.empty_like, (q, k, v))]
    second._flash_attn_backward(of_out, q, k, v, out, lse, *found, *scoring, False, state)
    torch.manual_seed(1)
    expected = flash_attn_func(q, k, v, dropout, 0.4, True, (3, -1), 2.0, scoring[-1])
    assert_close((out, found), (expected, torch.autograd.grad(expected, (q, k, v), of_out)))


def test_the_private_backward_refuses_float32_as_the_real_one_does():
    x = torch.ones(1, 2, 1, 8)
    scoring = 0.0, None, False, -1, -1, 0.0, None, False
    out, lse, *_ = second._flash_attn_forward(x, x, x, *scoring)
    with pytest.raises(torchkeel.UnsupportedError, match=r"no torch\.float32"):
        second._flash_attn_backward(x, x, x, x, out, lse, None, None, None, *scoring)


def test_backward_takes_a_softmax_over_more_keys():
    q, k, v, of_out = random((7, 2, 8), (12, 2, 8), (12, 2, 8), (7, 2, 8), dtype=torch.half)
    starts = [torch.tensor([0, n], dtype=torch.int32) for n in (7, 12, 5)]
    out, lse, _ = flash_attn_varlen_func(q, k, v, *starts[:2], 7, 12, return_attn_probs=True)
    _, of_k, of_v = map(torch.empty_like, part := (q, k[:5], v[:5]))
    layout = starts[0], starts[2], 7, 5, 0.0, None, False, -1, -1, 0.0, None, False
    second._flash_attn_varlen_backward(of_out, *part, out, lse, None, of_k, of_v, *layout)
    assert_close([of_k, of_v], [g[:5] for g in torch.autograd.grad(out, (k, v), of_out)])


def test_padding_goes_and_comes_back():
    (x,), mask = random((2, 4, 3)), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    rows, places, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert (places.tolist(), starts.tolist(), longest, used.tolist()) == (
        [0, 1, 5, 6, 7],
        [0, 2, 5],
        3,
        [2, 3],
    )
    assert starts.dtype == torch.int32
    back = bert_padding.pad_input(rows, places, 2, 4)
    assert_close(
        (back, *torch.autograd.grad(back.sum(), x)),
        (x * mask[..., None], mask[..., None].expand_as(x).double()),
    )
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, places, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (places.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(x, angles, interleaved):
    """As complex numbers. `angles` is `[..., length, pairs]`."""
    n = angles.shape[-1]
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    z, out = torch.complex(x[..., a], x[..., b]) * (1j * angles[..., None, :]).exp(), x.clone()
    out[..., a], out[..., b] = z.real, z.imag
    return out


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["copy", "in place", "leaf", "packed"])
def test_rotary_values_and_gradients(form, interleaved):
    x, angles, weights = random((2, 5, 3, 8), (9, 3), (2, 5, 3, 8))
    angles, offsets, given = angles.detach(), torch.tensor([0, 4]), x if form == "leaf" else x * 1
    expected = turned(x.clone(), torch.stack([angles[:5], angles[4:]]), interleaved)
    starts = torch.tensor([0, 5, 10]) if form == "packed" else None
    given = given.flatten(0, 1) if form == "packed" else given
    tables = angles.cos(), angles.sin()
    found = rotary.apply_rotary_emb(given, *tables, interleaved, form != "copy", offsets, starts, 5)
    assert torch.equal(given, found) == (form != "copy")
    assert_close(found.view_as(x), expected)
    assert_close(*(torch.autograd.grad(y.view_as(x), x, weights) for y in (found, expected)))


def test_the_rotary_module():
    (qkv,), module = random((2, 5, 3, 2, 8)), rotary.RotaryEmbedding(6, base=100)
    angles = torch.arange(2.0, 7)[:, None].double() * 100 ** -(torch.arange(3) / 3)
    q, k, v = qkv.unbind(2)
    expected = torch.stack([turned(q, angles, False), turned(k, angles, False), v], 2)
    close = {"rtol": 1e-5, "atol": 1e-5}
    assert_close(module(qkv, seqlen_offset=2), expected, **close)
    assert_close(module(q * 1, qkv[:, :, 1:], 2), (expected[:, :, 0], expected[:, :, 1:]), **close)
    assert_close(module(qkv.flatten(2, 3), None, 2, num_heads_q=2), expected.flatten(2, 3), **close)
    assert_close(rotary.apply_rotary_emb_torch(q, angles.cos(), angles.sin()), expected[:, :, 0])


def test_flash_attention_3():
    q, k, v = (t.detach() for t in random((2, 3, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)))
    expected = flash_attn_func(q, k, v, 0.0, 0.3, True, (2, -1))
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (2, -1), "pack_gqa": True}
    assert_close(third.flash_attn_func(q, k, v, **options), expected)
    assert_close(
        third.flash_attn_with_kvcache(q, k, v, page_table=torch.tensor([[0], [1]]), **options),
        expected,
    )
    assert_close(
        third.flash_attn_qkvpacked_func(torch.cat([k, v, k, v], 2), num_heads_q=4),
        flash_attn_func(torch.cat([k, v], 2), k, v),
    )
    with pytest.raises(torchkeel.UnsupportedError, match="has no attention_chunk"):
        third.flash_attn_func(q, k, v, attention_chunk=2)


def test_flash_attention_3_with_fp8_and_a_mixed_step():
    shapes = (2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)
    q, k, v = (t.detach().to(torch.float8_e4m3fn) for t in random(*shapes, dtype=torch.float32))
    two = torch.full((2, 2), 2.0)
    expected = flash_attn_func(q.bfloat16(), k.bfloat16() * 2, v.bfloat16())
    assert_close(third.flash_attn_func(q, k, v, k_descale=two), expected)
    wide = q.bfloat16(), k.bfloat16() * 2, v.bfloat16()
    assert torch.equal(third.flash_attn_func(*wide, k_descale=two), expected)

    rows = torch.tensor([0, 6, 12])
    step = torch.zeros_like(k), torch.zeros_like(v), k.flatten(0, 1), v.flatten(0, 1)
    options = {"cache_seqlens": 0, "cu_seqlens_q": rows, "k_descale": two}
    found = third.flash_attn_with_kvcache(q.flatten(0, 1), *step, cu_seqlens_k_new=rows, **options)
    assert_close(found, expected.flatten(0, 1))
    with pytest.raises(torchkeel.UnsupportedError, match="one key for each query"):
        third.flash_attn_with_kvcache(q.flatten(0, 1), *step, **options)


def test_what_it_lacks_is_named():
    with pytest.raises(ImportError, match=r"flash_attn\.modules"):
        import flash_attn.modules.mha  # noqa: F401
    with pytest.raises(ImportError, match=r"flash_attn_combine.*torchkeel_flash_attn"):
        from flash_attn_interface import flash_attn_combine  # noqa: F401
