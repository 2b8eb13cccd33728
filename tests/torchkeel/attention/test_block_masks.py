"""Block masks from rules and from FlexAttention: what they hide, and what they cost."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as flex

import torchkeel
from masked_cases import dense_of, documents
from processes import run_python
from torchkeel import BlockMask, block_mask

lengths = st.sampled_from([1, 31, 128, 129, 300, 520])


def visible(mask, batch, heads, queries, keys, device):
    """With equal scores and an identity for its values, attention shows which keys it sees."""
    q, k = (torch.zeros(batch, length, heads, 1, device=device) for length in (queries, keys))
    v = torch.eye(keys, device=device)[:, None].expand(batch, keys, heads, keys)
    return torchkeel.attention(q, k, v, mask=mask).transpose(1, 2) > 0


def patchy(batch, heads, queries, keys, device):
    """A dense mask whose squares of 64 are empty, full or random."""
    share = torch.randint(3, (batch, heads, 9, 9)).repeat_interleave(64, 2).repeat_interleave(64, 3)
    share[..., :256, :128], share[..., :128, 256:] = 2, 0
    return (torch.rand(share.shape) < share / 2)[..., :queries, :keys].to(device)


@given(st.integers(1, 2), st.integers(1, 2), lengths, lengths, st.sampled_from([1, 3, 256]))
def test_a_rule_is_kept_pair_by_pair(any_device, batch, heads, queries, keys, at_once):
    dense = patchy(batch, heads, queries, keys, any_device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchkeel._ops.attention.patterns, "_blocks_at_once", lambda _: at_once)
        mask = block_mask(lambda b, h, q, k: dense[b, h, q, k], *dense.shape, device=any_device)
    assert mask.shape == dense.shape
    assert torch.equal(visible(mask, *dense.shape, any_device), dense)


@given(lengths, lengths, st.sampled_from([128, 64, 256, 48, (128, 32), (200, 128)]))
def test_flex_attentions_own(any_device, queries, keys, size):
    dense = patchy(2, 2, queries, keys, any_device)

    def rule(b, h, q, k):
        return dense[b, h, q, k]

    theirs = flex.create_block_mask(rule, *dense.shape, device=any_device, BLOCK_SIZE=size)
    for mask in theirs, BlockMask.from_flex(theirs):
        assert torch.equal(visible(mask, *dense.shape, any_device), dense)


@pytest.mark.parametrize("size", [128, 64])
def test_flex_attentions_lists_rule_where_they_differ_from_its_rule(any_device, size):
    """An unlisted block is hidden and a full one visible. A mixed one has each head's own."""

    def listed(*columns):
        counts = torch.ones(1, 1, 3, dtype=torch.int32, device=any_device)
        return counts, torch.tensor([[[[c, 2, 2] for c in columns]]], device=any_device).int()

    def rule(b, h, q, k):
        return k % 2 == h

    mask = flex.BlockMask.from_kv_blocks(*listed(0, 1, 2), *listed(1, 0, 0), size, rule)
    kinds = torch.tensor([[1, 2, 0], [2, 1, 0], [2, 0, 1]], device=any_device)
    kinds, shape = (
        kinds.repeat_interleave(size, 0).repeat_interleave(size, 1),
        (2, 2, 3 * size, 3 * size),
    )
    expected = (kinds == 2) | ((kinds == 1) & dense_of(rule, *shape, any_device))
    assert torch.equal(visible(mask, *shape, any_device), expected)


def test_flex_attentions_rule_is_asked_at_each_call(any_device):
    limit = torch.tensor(10, device=any_device)
    mask = flex.create_block_mask(lambda b, h, q, k: k < limit, None, None, 5, 40, any_device)
    for count in 10, 25:
        limit.fill_(count)
        assert visible(mask, 1, 1, 5, 40, any_device).sum() == 5 * count


def test_a_rule_is_asked_about_one_pair_at_a_time(any_device):
    ends = torch.tensor([3, 140, 150], device=any_device)
    mask = block_mask(
        lambda b, h, q, k: (q >= ends).sum() == (k >= ends).sum(),
        None,
        None,
        150,
        150,
        device=any_device,
    )
    expected = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in (3, 137, 10)))
    assert torch.equal(visible(mask, 1, 1, 150, 150, any_device)[0, 0].cpu(), expected)


@pytest.mark.parametrize(
    "rule", [lambda b, h, q, k: b.new_ones((), dtype=torch.bool), lambda b, h, q, k: k > 6]
)
@pytest.mark.parametrize("shape", [(2, 3, 130, 20), (1, 1, 0, 20), (0, 1, 5, 20)], ids=str)
def test_rules_that_ignore_an_index_and_masks_with_nothing(any_device, rule, shape):
    mask = block_mask(rule, *shape, device=any_device)
    assert torch.equal(
        visible(mask, *shape, any_device), dense_of(rule, *shape, any_device)[: shape[0]]
    )


def test_a_pattern_that_repeats_is_stored_once():
    mask = block_mask(lambda b, h, q, k: (q >= k) & ((q - k) % 2 == 0), None, None, 4096, 4096)
    assert len(mask.patterns) == 4


def test_it_is_saved_and_moved():
    mask, file = block_mask(documents([100, 200]), None, None, 300, 300), io.BytesIO()
    torch.save(mask, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(*(visible(m, 1, 1, 300, 300, "cpu") for m in (mask, loaded)))
    assert repr(mask.to("meta")) == "BlockMask(shape=[1, 1, 300, 300], device=meta)"


LONG = """
import resource, torch, torchkeel
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
def run(length):
    number = (torch.arange(length) // 1000).int()
    def rule(b, h, q, k): return number[q] == number[k]
    mask = torchkeel.block_mask(rule, None, None, length, length)
    q, bias = torch.randn(1, length, 2, 8).requires_grad_(), torch.randn(length).requires_grad_()
    torchkeel.attention(q, q, q, mask=mask, bias=bias).sum().backward()
run(2048)
before = peak()
run({length})
print(peak() - before)
"""


@pytest.mark.parametrize(
    "length",
    [
        pytest.param(32_000, marks=pytest.mark.lengthy),
        pytest.param(128_000, marks=pytest.mark.slow),
    ],
)
def test_long_sequences_hold_nothing_dense(length):
    result = run_python("-c", LONG.format(length=length))
    assert result.returncode == 0, result.stderr
    # One bit for each pair would be 122 MB, or 1,950.
    assert float(result.stdout) < length / 500
