"""What the property tests of attention draw from."""

import torch
from hypothesis import strategies as st

from tensors import DTYPES

dtypes = st.sampled_from([*DTYPES, torch.bfloat16, torch.float16])
head_sizes = st.sampled_from([64, 128, 256, 1, 7, 8, 24, 40, 72, 100, 160, 200, 264, 512])
head_counts = st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1), (8, 1), (10, 2)])
# On both sides of every tile size.
lengths = st.sampled_from([1, 2, 5, 16, 17, 33, 64, 65, 97, 128, 130, 200, 257, 300, 0])
page_sizes = st.sampled_from([16, 1, 4, 7, 8, 24, 64, 256])


@st.composite
def options(draw, batch, heads, device):
    """The optional arguments, each of which is left out more often than not."""
    reach = st.sampled_from([-1, 0, 1, 20, 70, 150, 2**40])
    shapes = st.sampled_from([(heads,), (batch, heads)])
    choices = {
        "causal": st.just(True),
        "window_size": st.tuples(reach, reach),
        "softmax_scale": st.sampled_from([0.1, 0.02, -0.05, 0.0]),
        "softcap": st.sampled_from([1.5, 30.0]),
        "alibi_slopes": shapes.map(lambda shape: torch.rand(shape, device=device) / 8),
    }
    return {name: draw(values) for name, values in choices.items() if draw(st.integers(0, 2)) == 1}
