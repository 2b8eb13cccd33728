"""Arguments that share memory with the cache that a call writes to."""

import itertools

import pytest
import torch

from torchkeel.flash_attn import flash_attn_with_kvcache


@pytest.mark.parametrize("name", ["q", "k", "v", "rotary_cos", "alibi_slopes"])
@pytest.mark.parametrize("cache", [0, 1])
def test_a_view_of_the_cache_acts_as_its_copy(device, name, cache):
    def run(share):
        torch.manual_seed(0)
        caches = torch.randn(2, 2, 90, 2, 16, device=device)
        arguments = {name: torch.randn(2, 40, 2, 16, device=device) for name in "qkv"}
        arguments |= {f"rotary_{f}": torch.rand(60, 8, device=device) for f in ("cos", "sin")}
        arguments["alibi_slopes"] = torch.rand(2, device=device)
        written = caches[cache]
        views = {"rotary_cos": written[0, :15].view(60, 8), "alibi_slopes": written[0, 9, 0, :2]}
        view = views.get(name, written[:, :40])
        arguments[name] = view if share else view.clone()
        q = arguments.pop("q")
        if name == "q":  # a rotated query is a copy anyway
            arguments |= {"rotary_cos": None, "rotary_sin": None}
        return flash_attn_with_kvcache(q, *caches, cache_seqlens=5, **arguments), caches

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def append(k_cache, v_cache):
    q, k, v = torch.randn(3, len(k_cache), 1, *k_cache.shape[2:], device=k_cache.device)
    flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=1)
    assert torch.equal(k_cache[:, 1:2], k)
    assert torch.equal(v_cache[:, 1:2], v)


def test_caches_are_refused_just_where_they_share_an_element(any_device):
    places = torch.arange(4 * 6 * 4 * 4).view(4, 6, 4, 4)
    memory = torch.zeros(places.shape, device=any_device)
    first = slice(1, 3), slice(1, 6, 2), slice(1, 3), slice(1, 3)
    for a, b, c, d in itertools.product([0, 1, 2], [0, 1], [0, 2], [0, 1]):
        second = slice(a, a + 2), slice(b, 6, 2), slice(c, c + 2), slice(d, d + 2)
        if torch.isin(places[first], places[second]).any():
            with pytest.raises(RuntimeError, match="k_cache and v_cache share memory"):
                append(memory[first], memory[second])
        else:
            append(memory[first], memory[second])


@pytest.mark.parametrize("dim", range(5))
def test_caches_may_be_interleaved(any_device, dim):
    shape = [3, 4, 4, 4]
    k_cache, v_cache = torch.zeros(*shape[:dim], 2, *shape[dim:], device=any_device).unbind(dim)
    append(k_cache, v_cache.transpose(1, 3) if dim < 2 else v_cache)


def test_a_cache_that_overlaps_itself_is_refused(any_device):
    cache = torch.zeros(64, device=any_device).as_strided((2, 4, 1, 8), (8, 8, 8, 1))
    with pytest.raises(RuntimeError, match="k_cache is an expanded view"):
        append(cache, cache.clone())
