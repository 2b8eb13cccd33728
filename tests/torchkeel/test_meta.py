"""A tensor that was never materialised, such as a weight left on the meta device."""

import pytest
import torch

import torchkeel
from torchkeel.flash_attn import flash_attn_func

CALLS = {
    "grouped_mm": lambda a, b: torchkeel.grouped_mm(a[0], b, offs=torch.tensor([4])),
    "attention": lambda a, b: flash_attn_func(a[None], b[None], a[None]),
    "solve": lambda a, b: torchkeel.linalg.solve(a, b),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_meta_tensor_among_real_ones_is_refused(name):
    real = torch.eye(4)[None]
    with pytest.raises(RuntimeError, match="on cpu and meta"):
        CALLS[name](real, real.to("meta"))
