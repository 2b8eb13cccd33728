"""What `attention` and `block_mask` say of bad arguments, and what a bad length gives on a GPU."""

import pytest
import torch

import torchkeel
from attention_cases import starts, with_gradients
from masked_cases import Masked
from torchkeel import BlockMask, attention, block_mask


def causal(b, h, q, k):
    return q >= k


def bools(*shape, **options):
    return torch.ones(shape, dtype=torch.bool, **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mask": torch.ones(5, 7)}, "mask must be bool, found float32.*as bias"),
        ({"mask": bools(2, 7)}, r"mask has shape \[2, 7\].*which are \[2, 4, 5, 7\]"),
        ({"mask": bools(2, 5, 7)}, "mask has shape"),
        ({"mask": bools(1, 2, 4, 5, 7)}, "mask has shape"),
        ({"mask": bools(5, 7, device="meta")}, "meta"),
        ({"mask": causal}, "mask must be a bool tensor or a BlockMask.*torchkeel.block_mask"),
        ({"mask": block_mask(causal, None, None, 5, 8)}, r"mask was made for \[1, 1, 5, 8\]"),
        ({"mask": block_mask(causal, None, None, 1, 7)}, "mask was made for"),
        ({"mask": block_mask(causal, None, 2, 5, 7)}, "mask was made for"),
        ({"mask": BlockMask(*[torch.ones(1)] * 3)}, "mask is a BlockMask whose tensors disagree"),
        ({"bias": bools(5, 7)}, "bias must be float32 or.*Pass it as mask"),
        ({"bias": torch.ones(5, 7).half()}, "bias must be float32 or of the dtype of q"),
        ({"bias": torch.ones(5, 8)}, "bias has shape"),
        ({"bias": 1.0}, "bias must be a tensor, found float"),
        ({"sinks": torch.ones(2)}, r"sinks must .* shape \[4\]"),
        ({"sinks": torch.ones(4).int()}, "sinks must have floating-point values"),
        ({"seqused_q": torch.tensor([5, 6])}, r"seqused_q\[1\] is 6, but must lie from 0 to 5"),
        ({"seqused_k": torch.tensor([-1, 6])}, r"seqused_k\[0\] is -1"),
        ({"seqused_k": torch.tensor([1])}, "seqused_k has 1 elements"),
        ({"seqused_k": torch.ones(2)}, "seqused_k must be int32 or int64"),
        ({"seqused_k": [1, 2]}, "seqused_k must be a tensor, found list"),
        ({"window": 3}, r"window must be \(left, right\)"),
        ({"window": (-1, 0)}, "None for no limit"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"dropout": 1.0}, "dropout"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale gets no gradient"),
    ],
)
def test_errors_name_the_argument(given, message):
    k = torch.ones(2, 7, 2, 8)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        attention(torch.ones(2, 5, 4, 8), k, k, **given)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((bools(5, 5), 1, 1, 5, 5), "rule must be a function"),
        ((causal, 1, 1, -5, 5), "queries must be a whole number"),
        ((causal, 1.5, 1, 5, 5), "batch must be a whole number"),
        ((causal, 1, 1, 5, None), "keys must be a whole number"),
        ((lambda b, h, q, k: q - k, 1, 1, 5, 5), "must give one bool, found torch.int64"),
    ],
)
def test_errors_of_block_mask(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        block_mask(*arguments)


def spoiled(fault, device):
    """Good arguments for three sequences, and the same with a fault in the second."""
    used = torch.tensor([20, 30, 10], device=device)
    if fault in ("mask", "bias"):
        whole, ends = bools(40, 40, device=device), starts([30, 40, 20], device)
        whole, packing = (
            whole if fault == "mask" else whole.float(),
            {"cu_seqlens_q": ends, "cu_seqlens_k": ends},
        )
        return {fault: whole, **packing}, {fault: whole[:, :35], **packing}
    name, value = fault
    return {name: used}, {name: used.where(used != 30, value)}


FAULTS = ["mask", "bias", ("seqused_q", 31), ("seqused_k", 31), ("seqused_k", -1)]


@pytest.mark.emulated
@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_bad_length_gives_its_sequence_nan(gpu, fault):
    good, bad = spoiled(fault, gpu)
    inputs = Masked([30] * 3, [30] * 3, 2, 1, 128, packed="cu_seqlens_q" in good).inputs(
        gpu, torch.bfloat16
    )
    second = (torch.arange(90, device=gpu) - 30).div(
        40 if "cu_seqlens_q" in good else 30
    ).floor() == 0
    found, expected = (attention(*inputs, **given).view(90, -1) for given in (bad, good))
    assert found[second].isnan().all()
    assert torch.equal(found[~second], expected[~second])
    out, *grads = with_gradients(lambda *t: (attention(*t, **bad),), inputs)
    assert torch.equal(out.isnan().view(90, -1), found.isnan())
    assert all(grad.isnan().all() for grad in grads)


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_bad_length_raises_where_it_is_checked(any_device, fault, monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CHECK", "1")
    _, bad = spoiled(fault, any_device)
    inputs = Masked([30] * 3, [30] * 3, packed="cu_seqlens_q" in bad).inputs(
        any_device, torch.float32
    )
    with pytest.raises(
        RuntimeError, match=r"sequence 1 has 40 keys, but .* only 35|seqused_.\[1\]"
    ):
        torchkeel.attention(*inputs, **bad)
