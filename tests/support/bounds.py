"""Bounds the error of attention by that of torch in the same type."""

from typing import NamedTuple

import torch

# How many times torch's largest and root-mean-square error ours may be. Both are a matter of luck
# in rounding, the first more so.
LARGEST, TYPICAL = 3, 2
# Kernels of 16-bit types approximate exp and tanh this closely, which shows in a float32 result.
QUICK_MATH = 2**-13


class Expected(NamedTuple):
    exact: torch.Tensor
    error: torch.Tensor  # torch's own
    dtype: torch.dtype  # of the inputs

    @classmethod
    def of(cls, exact, theirs, dtype):
        error = (theirs.double() - exact).where(exact.isfinite(), 0)
        # No type is wider than float64, so its errors are scaled from those of float32.
        return cls(exact, error * 2**-29 if dtype == torch.float64 else error, dtype)


def expect(function, *inputs):
    """What `function` gives in float64, and how far off it is in the inputs' own type."""
    dtype = inputs[0].dtype
    exact = function(*(tensor.double() for tensor in inputs))
    theirs = function(*(t.float() if dtype == torch.float64 else t for t in inputs))
    return [Expected.of(*pair, dtype) for pair in zip(exact, theirs, strict=True)]


def _rms(tensor):
    return tensor.square().mean().sqrt().item()


def _largest(tensor):
    return tensor.abs().max().item()


def assert_matches(found, expected):
    for index, (ours, (exact, theirs, dtype)) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        finite = exact.isfinite()
        assert torch.equal(ours[~finite].double(), exact[~finite]), f"result {index}: infinities"
        if not finite.any():
            continue
        error, exact, theirs = (ours.double() - exact)[finite], exact[finite], theirs[finite]
        # Among few values torch's error may be 0 by chance. So ours may also be one rounding of
        # the result, and a few of the sums over a head that it is made of, which may cancel.
        sums = torch.promote_types(dtype, torch.float32)
        slack = torch.finfo(sums).eps * (32 + 4 * _largest(exact))
        if ours.dtype != dtype:
            slack += QUICK_MATH
        for measure, times in (_largest, LARGEST), (_rms, TYPICAL):
            rounding = measure(exact) * torch.finfo(ours.dtype).eps / 2
            allowed = max(times * measure(theirs), rounding) + slack
            assert measure(error) <= allowed, (
                f"result {index}: {measure.__name__[1:]} error {measure(error):.2e}, "
                f"where torch's is {measure(theirs):.2e} and {allowed:.2e} is allowed"
            )
