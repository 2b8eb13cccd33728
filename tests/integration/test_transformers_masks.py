"""Rules of any making, and the calls that are planned for them, beside the rule's own flags."""

import itertools

import pytest
import torch
import transformers
from transformers import masking_utils as masks

import torchkeel
from small_models import DEVICE, close, plans  # noqa: F401

IDS = torch.tensor([[0] * 4 + [1] * 7 + [2], [0] * 9 + [1] * 3], device=DEVICE)
SHIFTS, STRIPES = torch.tensor([0, 3], device=DEVICE), torch.arange(12, device=DEVICE) % 3
POSITIONS = torch.arange(12, device=DEVICE) - torch.searchsorted(IDS, IDS)
UNDERSTOOD = {
    "causal": lambda b, h, q, k: q >= k,
    "all": masks.bidirectional_mask_function,
    "window": lambda b, h, q, k: (q - k < 4) & (k < q + 1),
    "ahead": lambda b, h, q, k: (k - q <= 2) & (k + 3 > q),
    "around": lambda b, h, q, k: (q - k).abs() < 3,
    "theirs": masks.sliding_window_causal_mask_function(3),
    "documents": lambda b, h, q, k: IDS[b, k] == IDS[b, q],
    "chunks": masks.chunked_causal_mask_function(4, SHIFTS),
    "stripes": lambda b, h, q, k: (STRIPES[q] == STRIPES[k]) & (k <= q),
    "positions": lambda b, h, q, k: POSITIONS[b, k] <= POSITIONS[b, q],
    "packed": lambda b, h, q, k: (POSITIONS[b, k] <= POSITIONS[b, q]) & (IDS[b, k] == IDS[b, q]),
}
OTHERS = {
    "prefix": lambda b, h, q, k: (k <= q) | (k < 3),
    "no images": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(IDS - 9)),
    "images": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(IDS - 1)),
    "earlier": lambda b, h, q, k: k < q,
    "far": lambda b, h, q, k: abs(q - k) > 2,
    "dilated": lambda b, h, q, k: ((q - k) % 2 == 0) & (k <= q),
    "late": lambda b, h, q, k: (q >= 5) & (k <= q),
    "two tables": lambda b, h, q, k: IDS[b, q] == POSITIONS[b, k],
    "where": lambda b, h, q, k: torch.where(q > 5, k <= q, k >= q),
    "negated": lambda b, h, q, k: ~(k > q),
    "sized": lambda b, h, q, k: torch.ones(q.shape, dtype=torch.bool, device=q.device) & (k <= q),
}
PADDING = {
    "none": None,
    "left": ["111111111111", "000001111111"],
    "right": ["111111111110", "111100000000"],
    "both": ["001111111100", "000000000000"],
    "holes": ["111111111111", "110011101111"],
}
# The first query's place, and how many there are. A tensor counts the tokens in a static cache.
QUERIES = [(0, 12), (8, 4), (11, 1), (3, 4), (torch.tensor(0), 7), (torch.tensor(6), 1)]


def arguments(rule, padding="none", first=0, queries=12):
    rows = PADDING[padding]
    return {
        "batch_size": 2,
        "q_length": queries,
        "kv_length": 12,
        "q_offset": first.to(DEVICE) if torch.is_tensor(first) else first,
        "mask_function": rule,
        "attention_mask": rows and torch.tensor([[c == "1" for c in r] for r in rows]).to(DEVICE),
        "device": DEVICE,
        "allow_is_causal_skip": False,
    }


def make(**given):
    return transformers.AttentionMaskInterface()["torchkeel"](**given)


def attend(*inputs, **options):
    return transformers.AttentionInterface()["torchkeel"](torch.nn.Module(), *inputs, **options)[0]


@pytest.mark.usefixtures("plans")
@pytest.mark.parametrize("name", [*UNDERSTOOD, *OTHERS])
def test_a_rule_under_any_padding_and_cache(name):
    torch.manual_seed(0)
    sinks = torch.randn(4, device=DEVICE)
    for padding in PADDING:
        for first, queries in QUERIES:
            given = arguments((UNDERSTOOD | OTHERS)[name], padding, first, queries)
            q = torch.randn(2, 4, queries, 8, device=DEVICE)
            k, v = torch.randn(2, 2, 2, 12, 8, device=DEVICE)
            flags = masks.sdpa_mask(**given)
            scores = (q @ k.repeat_interleave(2, 1).mT / 8**0.5).masked_fill(~flags, -torch.inf)
            scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, queries, 1)], -1)
            expected = (scores.softmax(-1)[..., :-1] @ v.repeat_interleave(2, 1)).transpose(1, 2)
            real = given["attention_mask"]
            real = ... if real is None else real[:, int(first) : int(first) + queries]
            close(attend(q, k, v, make(**given), s_aux=sinks)[real], expected[real])


@pytest.mark.parametrize("name", ["causal", "all", "window", "ahead", "around", "theirs"])
def test_one_querys_band_needs_no_help_from_the_rule(name):
    places = [0, 4, 6, 11, 14, torch.tensor(6), torch.tensor([9])]
    for padding, first, skipped, keys in itertools.product(PADDING, places, (0, 3), (5, 12, 15)):
        given = arguments(UNDERSTOOD[name], padding, first, 1)
        given.update(kv_offset=skipped, kv_length=keys)
        mask = torchkeel.transformers._mask.make_mask(pytest.fail, pytest.fail, **given)
        assert torch.equal(mask.flags(), masks.sdpa_mask(**given))


@pytest.mark.parametrize("name", [*UNDERSTOOD, *OTHERS])
def test_a_rule_is_known_by_what_it_computes(name):
    assert make(**arguments((UNDERSTOOD | OTHERS)[name])).pattern.is_guess == (name in OTHERS)


def test_a_namesake_of_a_known_rule_is_not_taken_for_it():
    def causal_mask_function(b, h, q, k):
        return k <= q + 2

    causal_mask_function.__module__ = masks.__name__
    causal_mask_function.__qualname__ = "causal_mask_function"
    assert make(**arguments(causal_mask_function)).pattern.window == (None, 2)


@pytest.mark.parametrize("padding", ["left", "right", "both"])
@pytest.mark.parametrize("name", ["causal", "all", "window", "chunks", "packed", "no images"])
def test_usual_masks_leave_a_gpus_masked_kernels_no_work(name, padding, monkeypatch):
    monkeypatch.setattr(torchkeel.transformers._plan, "is_fast_with_masks", lambda device: False)
    mask = make(**arguments((UNDERSTOOD | OTHERS)[name], padding))
    attend(*torch.randn(3, 2, 2, 12, 8, device=DEVICE), mask)
    assert mask.calls
    assert all("cu_seqlens_q" in call or not call["seqused_q"].any() for call in mask.calls)


@pytest.mark.parametrize("name", ["causal", "window", "all"])
def test_a_long_padded_batch_needs_no_square(name):
    length = 1 << 20
    given = {**arguments(UNDERSTOOD[name]), "q_length": length, "kv_length": length}
    given.update(attention_mask=torch.ones(2, length, dtype=torch.bool, device="meta"))
    mask = make(**{**given, "device": "meta"})
    attend(*torch.empty(3, 2, 1, length, 8, device="meta"), mask)
    tensors = [value for call in mask.calls for value in call.values() if torch.is_tensor(value)]
    assert max(tensor.numel() for tensor in tensors) == 2 * length


LATER_LAYERS = {
    "the same": {},
    "scale": {"scaling": 3.0},
    "softcap": {"softcap": 0.5},
    "sinks": {"s_aux": torch.ones(4, device=DEVICE)},
    "bias": {"position_bias": torch.arange(12.0, device=DEVICE).view(1, 1, 1, 12)},
    "indices": {"indices": torch.full((2, 1, 1), 11, device=DEVICE)},
}


@pytest.mark.parametrize("name", LATER_LAYERS)
@pytest.mark.parametrize("keys", [12, 9])
@pytest.mark.parametrize("changes_mask", [False, True])
def test_a_later_layer_gets_what_it_would_as_the_first(name, keys, changes_mask):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, 1, 8, device=DEVICE), torch.randn(2, 2, 2, 12, 8, device=DEVICE)
    used, fresh = (make(**arguments(UNDERSTOOD["causal"], "holes", 11, 1)) for _ in range(2))
    attend(q, k, v, used, indices=None)
    for mask in (used, fresh) if changes_mask else ():
        mask[..., :2] = -torch.inf
    inputs, options = (q, k[:, :, :keys], v[:, :, :keys]), {"indices": None} | LATER_LAYERS[name]
    if name == "bias":
        options["position_bias"] = options["position_bias"][..., :keys]
    assert torch.equal(attend(*inputs, used, **options), attend(*inputs, fresh, **options))
    with pytest.raises(torchkeel.UnsupportedError, match="the argument novel"):
        attend(*inputs, used, novel=1)
