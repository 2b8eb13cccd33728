"""A model that calls attention goes into ONNX's own operators, and gives the same there."""

import pytest
import torch

import torchkeel
from torchkeel.flash_attn import flash_attn_func

pytestmark = pytest.mark.network


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks, self.slopes = torch.nn.Parameter(torch.randn(4)), torch.nn.Buffer(torch.rand(4))

    def forward(self, q, k, used):
        mask, heads_first = k[:, None, None, :, 0, 0] > 0, (t.transpose(1, 2) for t in (q, k, k))
        return (
            flash_attn_func(q, k, k, window_size=(2, 1), softcap=3.0, alibi_slopes=self.slopes),
            torchkeel.attention(q, k, k, causal=True, seqused_k=used, sinks=self.sinks),
            torchkeel.attention(
                q, k, k, mask=mask, bias=q[..., :1].transpose(1, 2), seqused_q=used
            ),
            torchkeel.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
        )


def inputs(queries, keys):
    return {
        "q": torch.randn(2, queries, 4, 8),
        "k": torch.randn(2, keys, 2, 8),
        "used": torch.tensor([0, 3]),
    }


def test_at_other_lengths_too():
    from others import installed  # These are on pytest's path, not on the script's.
    from processes import run_python

    done = run_python(
        __file__, path=[installed("onnx", "onnx-ir", "onnxscript", "protobuf", "ml-dtypes")]
    )
    assert done.returncode == 0, done.stderr[-5000:]


if __name__ == "__main__":
    from onnx.reference import ReferenceEvaluator

    torch.manual_seed(0)
    model, length = Model().eval(), {1: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        model, (*inputs(5, 6).values(),), dynamic_shapes=(length, length, None), verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    for given in inputs(5, 6), inputs(9, 4):
        found = ReferenceEvaluator(program.model_proto).run(
            None, {n: t.numpy() for n, t in given.items()}
        )
        torch.testing.assert_close([*map(torch.tensor, found)], model(**given))
