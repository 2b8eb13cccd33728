"""Tensors that make faults show."""

import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def dtype_id(dtype):
    return str(dtype).removeprefix("torch.")


def poison(like, copies=3):
    """Frees blocks of NaN the size of `like`, so that an output which reuses one starts as NaN."""
    blocks = [torch.full_like(like, torch.nan) for _ in range(copies)]
    del blocks


def _amid_nan(tensor, shape, index):
    view = tensor.new_full(shape, torch.nan)[index]
    return view.copy_(tensor)


def _swapped(tensor, a, b):
    return tensor.transpose(a, b).contiguous().transpose(a, b)


# Each gives a view that equals its argument, laid out in another way and surrounded by NaN.
LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "transposed": lambda t: _swapped(t, -1, -2),
    "first-two-swapped": lambda t: _swapped(t, 0, 1),
    "padded": lambda t: _amid_nan(t, [n + 16 for n in t.shape], (slice(8, -8),) * t.dim()),
    "off-alignment": lambda t: _amid_nan(t.flatten(), [t.numel() + 1], slice(1, None)).view(
        t.shape
    ),
    "every-other": lambda t: _amid_nan(t, [*t.shape, 2], (..., 0)),
}
