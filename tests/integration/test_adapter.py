"""The adapter on an operator of its own, which has what no released one has yet."""

import torch

from torchkeel._core.operator import Operator


class Scaled(Operator):
    def kernel_elsewhere(self):
        return lambda x, by=2.0: x * by

    def fake(self, call):
        assert call.by in (2.0, 3.0)
        return torch.empty_like(call.x)

    def keep(self, call, results):
        return (call.by,)

    def backward(self, kept, grads, needed):
        return {"x": grads[0] * kept[0]}


LIBRARY = torch.library.Library("torchkeel", "FRAGMENT")
LIBRARY.define("scaled_for_a_test(Tensor x, float by=2.0) -> Tensor")
SCALED = Scaled("scaled_for_a_test")


def test_a_saved_program_may_lack_an_argument_that_has_a_default():
    x = torch.ones(3, requires_grad=True)
    for more, factor in ((), 2), ((3.0,), 3):
        assert torch.autograd.grad(SCALED.op(x, *more).sum(), x)[0].tolist() == [factor] * 3
        assert torch.func.vmap(lambda t, more=more: SCALED.op(t, *more))(x).tolist() == [factor] * 3
        assert SCALED.op(x.to("meta"), *more).shape == x.shape
