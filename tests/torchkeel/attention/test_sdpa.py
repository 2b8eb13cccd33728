"""`scaled_dot_product_attention` beside torch's."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

from attention_cases import with_gradients
from bounds import assert_matches, expect
from masked_cases import Masked
from tensors import dtype_id
from torchkeel import scaled_dot_product_attention as sdpa


def theirs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        out = functional.scaled_dot_product_attention(*arguments, **options)
    # With an empty input, torch leaves the mask out of its graph.
    return out + 0 * sum(t.sum() for t in arguments[3:4] if t is not None)


def compare(inputs, *rest, **options):
    """The output and the gradients of `inputs`, and then the output of a call with none."""

    def results(function, tensors):
        return with_gradients(lambda *t: (function(*t, *rest, **options),), tensors)

    expected = expect(lambda *t: results(theirs, t), *inputs)
    assert_matches(results(sdpa, inputs), expected)
    assert_matches([sdpa(*inputs, *rest, **options)], expected[:1])


def test_the_signature_is_torchs():
    ours = inspect.signature(sdpa).parameters.values()
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in ours] == [
        (a.name, a.kwarg_only) for a in schema
    ]
    assert [p.default for p in ours][3:] == [a.default_value for a in schema[3:]]


@st.composite
def shapes(draw):
    """Of query, key, value and a mask, which broadcast in every way."""
    leading = draw(st.lists(st.integers(1, 3), max_size=4))
    queries, keys = (draw(st.sampled_from([1, 5, 33, 100])) for _ in range(2))

    def some_of(sizes):
        kept = [size if draw(st.integers(0, 3)) else 1 for size in sizes]
        return kept[draw(st.sampled_from([0, 0, 0, 1, 2])) :]

    q, k, v = (some_of(leading) for _ in range(3))
    mask = some_of([*torch.broadcast_shapes(q, k), queries, keys])
    return (*q, queries, 8), (*k, keys, 8), (*v, keys, draw(st.sampled_from([8, 3]))), mask


@given(
    shapes(),
    st.sampled_from(["none", "causal", "bool", "float"]),
    st.sampled_from([None, 0.0, -0.3]),
)
def test_any_dimensions_and_broadcasting(device, shapes, kind, scale):
    *inputs, mask = (torch.randn(shape, device=device) for shape in shapes)
    if kind == "float":
        compare([*inputs, mask], scale=scale)
    else:
        compare(inputs, mask > -0.5 if kind == "bool" else None, 0.0, kind == "causal", scale=scale)


@pytest.mark.emulated
@pytest.mark.parametrize(("queries", "keys"), [(1, 150), (70, 150), (150, 70), (150, 150)])
@pytest.mark.parametrize("kind", ["is_causal", "upper left", "lower right"])
@pytest.mark.filterwarnings("ignore:Lower right causal")
def test_causal_masks(device, queries, keys, kind):
    inputs = [torch.randn(1, 2, n, 128, device=device).bfloat16() for n in (queries, keys, keys)]
    options = {"is_causal": True}
    if kind != "is_causal":
        options = {
            "attn_mask": (causal_upper_left if kind == "upper left" else causal_lower_right)(
                queries, keys
            )
        }
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    seen = seen.tril(keys - queries if kind == "lower right" else 0)
    call = Masked([queries], [keys], 2, 2, dense=seen)
    expected = expect(
        lambda *t: with_gradients(lambda *u: call.exact(*u)[:1], t),
        *(t.transpose(1, 2) for t in inputs),
    )
    found = with_gradients(
        lambda *t: (sdpa(*(u.transpose(1, 2) for u in t), **options).transpose(1, 2),),
        [t.transpose(1, 2) for t in inputs],
    )
    assert_matches(found, expected)
    assert_matches([sdpa(*inputs, **options).transpose(1, 2)], expected[:1])


@pytest.mark.parametrize("heads", [(2, 2), (1, 1), (3, 1), (2, 3), (12, 12)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
def test_grouped_heads(device, batch, heads):
    inputs = [torch.randn(*batch, n, 9, 8, device=device) for n in (12, *heads)]
    compare(inputs, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "size", "value size"])
def test_a_dimension_of_0(device, empty):
    names = "batch", "heads", "queries", "keys", "size", "value size"
    b, h, n, m, d, e = (0 if name == empty else 3 for name in names)
    shapes = (b, h, n, d), (b, h, m, d), (b, h, m, e), (n, m)
    compare([torch.randn(shape, device=device) for shape in shapes], scale=0.5)


def test_dropout(any_device):
    q, v = torch.zeros(1, 4, 100, 8, device=any_device), torch.eye(100, device=any_device)
    weights = sdpa(q, q, v, dropout_p=0.2)
    torch.testing.assert_close(weights[weights > 0].unique(), q.new_tensor([0.01 / 0.8]))
    assert 0.79 < (weights > 0).float().mean() < 0.81
    assert not sdpa(q, q, v, dropout_p=1.0).any()


@pytest.mark.parametrize("length", [1, 9])
def test_the_output_lies_as_the_query_does(device, length):
    q = torch.randn(2, length, 3, 12, device=device).bfloat16().transpose(1, 2)
    assert sdpa(q, q, q).transpose(1, 2).is_contiguous()
    assert sdpa(q.contiguous(), q, q).is_contiguous()
    assert torch.equal(sdpa(q.contiguous(), q, q), sdpa(q, q, q))


@pytest.mark.parametrize("mask_batch", [(4, 3), (1, 1), (4, 1), (1, 3)], ids=str)
def test_the_kernels_get_the_inputs_themselves(any_device, mask_batch):
    q = torch.randn(4, 3, 2, 9, 8, device=any_device)
    k, mask = q[:, :, :1] + 1, torch.randn(*mask_batch, 1, 9, 9, device=any_device)
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, options=None):
            if op.namespace == "torchkeel":
                seen.update(t.untyped_storage().data_ptr() for t in arguments if torch.is_tensor(t))
            return op(*arguments, **options or {})

    with Watch():
        sdpa(q, k, k, mask)
    assert seen == {t.untyped_storage().data_ptr() for t in (q, k, mask)}


@pytest.mark.parametrize("needing", ["query", "key", "value", "attn_mask"])
def test_any_one_input_may_need_a_gradient(needing):
    names = "query", "key", "value", "attn_mask"
    given = {name: torch.randn(1, 2, 8, 8).requires_grad_(name == needing) for name in names}
    found, expected = (
        torch.autograd.grad(function(**given).square().sum(), given[needing])
        for function in (sdpa, theirs)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32], ids=str)
def test_a_plain_call_takes_the_short_way(any_device, monkeypatch, mask):
    """It rests on private functions of torch, without which it is silently left out."""
    monkeypatch.setattr("torchkeel._ops.attention.calls.attend", None)
    q = torch.randn(2, 3, 5, 8, device=any_device)
    mask = mask and torch.ones(5, 5, dtype=mask, device=any_device)
    torch.testing.assert_close(sdpa(q, q, q, mask), theirs(q, q, q, mask))


def test_inputs_that_start_inside_their_memory(device):
    q, k, v = torch.randn(2, 11, 3, 4, 16, device=device)[1:, 2:].permute(2, 0, 3, 1, 4)
    compare([q, k, v], is_causal=True)


@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32, torch.float16], ids=dtype_id)
def test_autocast(any_device, mask_type):
    q = torch.randn(2, 9, 8, device=any_device)
    mask = torch.randint(2, (9, 9), device=any_device).to(mask_type)
    with torch.autocast(any_device, torch.bfloat16):
        found = sdpa(q, q.bfloat16(), q, mask)
    assert torch.equal(
        found, sdpa(*[q.bfloat16()] * 3, mask if mask_type == torch.bool else mask.float())
    )


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"query": torch.ones(8)}, r"query must be \[..., length, head size\]"),
        ({"key": torch.ones(2, 4, 7, 8).half()}, "key is torch.float16 on cpu, but query"),
        ({"value": torch.ones(2, 4, 7, 8, device="meta")}, "value is torch.float32 on meta"),
        ({"key": torch.ones(2, 4, 7, 9)}, "key .* must have the head size of query"),
        ({"value": torch.ones(2, 4, 6, 8)}, "the length of value"),
        ({"key": torch.ones(3, 4, 7, 8)}, "must broadcast in all but"),
        ({"key": torch.ones(2, 2, 7, 8)}, "pass enable_gqa=True"),
        ({"key": torch.ones(2, 3, 7, 8), "enable_gqa": True}, "must broadcast"),
        ({"attn_mask": torch.ones(5, 6)}, r"attn_mask has shape \[5, 6\].*\[2, 4, 5, 7\]"),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 7)}, "attn_mask has shape"),
        ({"attn_mask": torch.ones(5, 7).long()}, "attn_mask is torch.int64"),
        ({"attn_mask": [[True]]}, "attn_mask must be a tensor"),
        ({"attn_mask": causal_lower_right(5, 8)}, "attn_mask is for 5 queries and 8 keys"),
        ({"attn_mask": causal_lower_right(5, 7), "is_causal": True}, "Leave is_causal out"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
    ],
)
def test_errors_name_the_argument(changed, message):
    k = torch.ones(2, 4, 7, 8)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        sdpa(**{"query": torch.ones(2, 4, 5, 8), "key": k, "value": k, **changed})
