"""torch's transforms, alone and around a traced function.

Each mode takes our function of one tensor, the same function in torch's own ops, and an input.
"""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from torchkeel import UnsupportedError


def _grad(function):
    return func.grad(lambda a: function(a).sin().sum())


def _jvp(function):
    return lambda a: func.jvp(function, (a,), (a * a,))


def _dual(function):
    def tangent(a):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(a, a * a))).tangent

    return tangent


def _backward(function):
    def gradient(a):
        a = a.detach().requires_grad_()
        return torch.autograd.grad(function(a).sin().sum(), a)

    return gradient


def _vmap(function):
    return lambda a: func.vmap(function)(torch.stack([a, 2 * a]))


def _eager(transform):
    def mode(ours, torchs, a):
        torch.testing.assert_close(transform(ours)(a), transform(torchs)(a))

    return mode


def _compiled(transform):
    def mode(ours, torchs, a):
        torch.compiler.reset()
        found = torch.compile(transform(ours), fullgraph=True, backend="aot_eager")(a)
        torch.testing.assert_close(found, transform(torchs)(a))

    return mode


def _exported(transform):
    def mode(ours, torchs, a):
        class Program(torch.nn.Module):
            def forward(self, a):
                return ours(a)

        program = torch.export.export(Program(), (a,)).module()
        torch.testing.assert_close(transform(program)(a), transform(torchs)(a))

    return mode


def _functionalize_grad(ours, torchs, a):
    with pytest.raises(UnsupportedError, match=r"grad\(functionalize\(f\)\)"):
        func.functionalize(_grad(ours))(a)


MODES = {
    "jvp": _eager(_jvp),
    "functionalize": _eager(func.functionalize),
    "functionalize-vmap": _eager(lambda function: func.functionalize(_vmap(function))),
    "functionalize-grad": _functionalize_grad,
    "grad-functionalize": _eager(lambda function: _grad(func.functionalize(function))),
    "compiled-grad": _compiled(_grad),
    "compiled-jvp": _compiled(_jvp),
    "compiled-dual": _compiled(_dual),
    "compiled-vmap-grad": _compiled(lambda function: _vmap(_grad(function))),
    "exported-backward": _exported(_backward),
    "exported-grad": _exported(_grad),
    "exported-jvp": _exported(_jvp),
    "exported-dual": _exported(_dual),
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
