"""The CPU's backward takes one pass with one thread, and two with many threads for each KV head."""

import pytest
import torch

import torchkeel
from attention_cases import Call, with_gradients
from bounds import assert_matches, expect
from masked_cases import Masked, dense_of, documents
from tensors import dtype_id

each_way = pytest.mark.parametrize("threads", [1, 9], ids=["one_pass", "two_passes"])
CALLS = {
    "full": Call([203], [610], size=72),
    "causal": Call([610], [610], 3, 1, 128, options={"causal": True}),
    "window": Call([350], [700], size=20, options={"window_size": (290, 30), "softcap": 3.0}),
    "wide": Call([100], [200], 2, 1, 570, value_size=40),
    "packed": Call([301, 0, 5, 9], [530, 77, 0, 300], 2, 1, spare=(3, 2), options={"causal": True}),
}


@each_way
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=dtype_id)
@pytest.mark.parametrize("case", CALLS)
def test_gradients_over_several_tiles(cpu, threads, dtype, case):
    torch.set_num_threads(threads)
    CALLS[case].check(cpu, dtype)


@each_way
@pytest.mark.parametrize(
    "rule",
    [documents([100, 333, 167]), lambda b, h, q, k: (q // 50 + k // 40 + h) % 3 == 0],
    ids=["documents", "scattered"],
)
def test_masks_that_leave_gaps_in_a_tile(cpu, threads, rule):
    torch.set_num_threads(threads)
    call = Masked([600], [600], used_q=[590], used_k=[555], sinks=torch.randn(4))
    call.mask, call.dense = (
        torchkeel.block_mask(rule, 1, 4, 600, 600),
        dense_of(rule, 1, 4, 600, 600),
    )
    call.bias = torch.randn(600, 600)
    call.check(cpu, torch.float32)


def test_both_ways_drop_the_same_weights(cpu):
    inputs = Call([200], [400]).inputs(cpu, torch.float64)

    def results(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(5)
        return with_gradients(
            lambda *t: torchkeel.attention(*t, dropout=0.3, return_lse=True), inputs
        )

    torch.testing.assert_close(results(1), results(9), rtol=0, atol=1e-13)


@each_way
def test_a_gradient_summed_over_many_keys(cpu, threads):
    torch.set_num_threads(threads)
    call = Call([2], [500_000], 1, 1, 8)
    q, k, _ = call.inputs(cpu, torch.float32)
    # With the keys for values, the terms mostly have one sign.
    found = with_gradients(call.ours, (q / 8, k, k))
    assert_matches(found[2:3], expect(lambda *t: with_gradients(call.exact, t)[2:3], q / 8, k, k))
