"""The other forms of `grouped_mm`, `group_by` and `experts`, beside loops over the groups."""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import torchkeel

ENDS = [3, 3, 8, 9]
CUTS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
# For each form: the shapes of x, w and the bias, and the product. 11 lies past the last offset.
FORMS = {
    "rows": (
        [(11, 5), (4, 5, 6), (4, 6)],
        lambda x, w, b: functional.pad(
            torch.cat([x[c] @ w[g] + b[g] for g, c in enumerate(CUTS)]), (0, 0, 0, 2)
        ),
    ),
    "sums": (
        [(5, 11), (11, 6), (4, 6)],
        lambda x, w, b: torch.stack([x[:, c] @ w[c] + b[g] for g, c in enumerate(CUTS)]),
    ),
    "columns": (
        [(4, 6, 5), (5, 11), (11,)],
        lambda x, w, b: functional.pad(
            torch.cat([x[g] @ w[:, c] + b[c] for g, c in enumerate(CUTS)], 1), (0, 2)
        ),
    ),
    "stacks": ([(4, 3, 5), (4, 5, 6), (4, 6)], lambda x, w, b: x @ w + b[:, None]),
}


def random(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def assert_same_function(found, expected, inputs):
    assert_close(found, expected)
    weights = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (found, expected)))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_a_bias(any_device, form):
    shapes, product = FORMS[form]
    x, w, bias = inputs = random(any_device, *shapes)
    offs = None if form == "stacks" else torch.tensor(ENDS, device=any_device)
    assert_same_function(torchkeel.grouped_mm(x, w, offs=offs, bias=bias), product(*inputs), inputs)
    assert_close(torchkeel.grouped_mm(x, w, offs=offs), product(x, w, bias * 0))


def test_a_wider_result_is_not_rounded_on_the_way(any_device):
    x, w = (t.detach().bfloat16() for t in random(any_device, (2, 3, 64), (2, 64, 5)))
    assert_close(torchkeel.grouped_mm(x, w, out_dtype=torch.float32), x.float() @ w.float())
    assert torchkeel.grouped_mm(x.float(), w.float(), out_dtype=torch.half).dtype == torch.half


def test_arguments_that_do_not_fit():
    x, w, offs = torch.ones(9, 5), torch.ones(4, 5, 6), torch.tensor(ENDS)
    for call, words in [
        (lambda: torchkeel.grouped_mm(x, w), "offs cuts an operand"),
        (lambda: torchkeel.grouped_mm(w.mT, w, offs=offs), "only then leave it out"),
        (lambda: torchkeel.grouped_mm(x, w, offs=offs, bias=x), r"bias must be \[4, 6\]"),
        (lambda: torchkeel.grouped_mm(x, w, offs=offs, out_dtype=torch.int32), "out_dtype"),
        (lambda: torchkeel.group_by(x, 3), "must hold integers"),
        (lambda: torchkeel.experts(x, x.long(), x[:, :1], w, w.mT, activation=abs), "weights"),
        (lambda: torchkeel.experts(x, x.long(), x, w, w.mT[:2], activation=abs), "every expert"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


def test_group_by(any_device):
    order, offs = torchkeel.group_by(torch.tensor([[2, 0], [-1, 2], [0, 7]], device=any_device), 4)
    assert (order.tolist(), offs.tolist()) == ([1, 4, 0, 3, 2, 5], [2, 2, 4, 4])
    assert offs.dtype == torch.int32


def gated(rows):
    gate, value = rows.chunk(2, -1)
    return functional.silu(gate) * value


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.lengthy)])
def test_experts(any_device, compiles):
    inputs = random(any_device, (7, 4), (7, 2), (3, 4, 10), (3, 5, 4), (3, 10), (3, 4))
    x, weights, up, down, up_bias, down_bias = inputs
    index = torch.tensor(
        [[0, 2], [2, 2], [3, 0], [-1, 2], [0, 0], [2, 0], [3, -1]], device=any_device
    )
    function = torch.compile(
        torchkeel.experts, backend="aot_eager", fullgraph=True, disable=not compiles
    )
    found = function(
        x, index, weights, up, down, activation=gated, up_bias=up_bias, down_bias=down_bias
    )
    shares = [(weights * (index == e)).sum(1, keepdim=True) for e in range(3)]
    expected = sum(
        s * (gated(x @ up[e] + up_bias[e]) @ down[e] + down_bias[e]) for e, s in enumerate(shares)
    )
    assert_same_function(found, expected, inputs)


def test_experts_of_no_tokens(any_device):
    x, weights, up = random(any_device, (0, 4), (0, 2), (3, 4, 4))
    assert torchkeel.experts(x, weights.long(), weights, up, up, activation=abs).shape == (0, 4)
