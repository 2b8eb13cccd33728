"""Compares torch-spline-conv with linear interpolation."""

import torch
import torch_spline_conv


def test_linear_splines(device):
    options = {"dtype": torch.double, "device": device, "requires_grad": True}
    x, pseudo, weight = (torch.rand(*shape, **options) for shape in [(4, 2), (6, 1), (3, 2, 5)])
    edges = torch.randint(4, (2, 6), device=device)
    size, is_open = edges.new_tensor([3]), edges.new_ones(1, dtype=torch.uint8)
    found = torch_spline_conv.spline_conv(x, edges, pseudo, weight, size, is_open, norm=False)
    shares = (1 - (2 * pseudo - torch.arange(3, device=device)).abs()).clamp(min=0)
    messages = torch.einsum("ek,ei,kio->eo", shares, x[edges[1]], weight)
    expected = x.new_zeros(4, 5).index_add(0, edges[0], messages)
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(y.square().sum(), (x, pseudo, weight)) for y in (found, expected)
    )
    torch.testing.assert_close(*gradients)
