"""Inputs and a float64 reference for each form of the grouped ops."""

import itertools
from dataclasses import dataclass

import torch

import torchkeel
from tensors import poison


@dataclass(frozen=True)
class Form:
    """One way to call a grouped op. In `equation`, r is the rows and g the groups."""

    name: str
    op: object
    equation: str

    def __str__(self):
        return self.name

    @property
    def letters(self):
        return self.equation.replace("->", ",").split(",")

    def inputs(self, sizes, device, dtype=torch.float32, *, spare=0, b=3, k=7, n=13):
        """Random operands for groups of `sizes` rows and `spare` rows after them, and offsets."""
        extent = {"r": sum(sizes) + spare, "g": len(sizes), "b": b, "k": k, "n": n}
        left, right = (
            torch.randn([extent[letter] for letter in word], device=device).to(dtype)
            for word in self.letters[:2]
        )
        offs = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
        return left, right, offs

    def long_sum(self, terms, device, dtype, width=32):
        """Inputs whose last group has sums of `terms`, after a group that is short or empty."""
        if self.letters[2][0] == "g":
            return self.inputs([8, terms], device, dtype, b=1, k=width, n=width)
        return self.inputs([0, width], device, dtype, b=1, k=terms, n=width)

    def reference(self, left, right, offs, dtype=torch.float64):
        """The definition, as torch's own product for each group. It can be differentiated."""
        words = self.letters
        extent = dict(zip(words[0] + words[1], left.shape + right.shape, strict=True))
        extent["g"] = len(offs)
        out = left.new_zeros([extent[letter] for letter in words[2]], dtype=dtype)
        left, right = left.to(dtype), right.to(dtype)
        for g, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
            part = {"r": slice(start, end), "g": g}
            at = [tuple(part.get(letter, slice(None)) for letter in word) for word in words]
            out[at[2]] = torch.einsum(self.equation.replace("g", ""), left[at[0]], right[at[1]])
        return out

    def __call__(self, left, right, offs):
        return self.op(left, right, offs=offs)

    def check(self, left, right, offs):
        """Runs the op, and compares every element with the reference."""
        expected = self.reference(left, right, offs)
        scale = self.reference(left.abs(), right.abs(), offs)
        poison(expected.to(left.dtype))
        found = self(left, right, offs)
        assert (found.dtype, found.device) == (left.dtype, left.device)
        assert_rounded(found, expected, scale)
        return found

    def check_exactly(self, left, right, offs):
        """Makes each entry 1 or -1. Every sum is then exact, and one term lost changes it."""
        for tensor in (left, right):
            tensor.copy_(torch.where(tensor < 0, -1, 1))
        expected = self.reference(left, right, offs, torch.float32).to(left.dtype)
        poison(expected)
        assert torch.equal(self(left, right, offs), expected)

    def errors(self, left, right, offs):
        """The norms of our error and of torch's in the same type, each over that of the result."""
        # Products of these coarse parts sum exactly, so the reference is finer than float64.
        coarse = [(tensor.double() * 1024).round() / 1024 for tensor in (left, right)]
        exact = self.reference(*coarse, offs)
        rest = self.reference(left - coarse[0], right, offs)
        rest += self.reference(coarse[0], right - coarse[1], offs)
        results = self(left, right, offs), self.reference(left, right, offs, left.dtype)
        return [float((result - exact - rest).norm() / exact.norm()) for result in results]


def assert_rounded(found, expected, scale):
    """`found` may be off by one rounding to its type, and by the error of summing in float32.

    `scale` is the sum of the magnitudes of each element's terms. With no terms, it must be exact.
    """
    assert found.shape == expected.shape
    kind = torch.finfo(found.dtype)
    summing = torch.finfo(torch.promote_types(found.dtype, torch.float32)).eps
    rounding = kind.eps / 2 * (expected.abs() + kind.tiny * (scale > 0))
    excess = (found.double() - expected).abs() - rounding - 8 * summing * scale
    wrong = ~(excess <= 0)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, the first at {wrong.nonzero()[0].tolist()}"


MM = Form("mm", torchkeel.grouped_mm, "rk,gkn->rn")
MM_WEIGHT_GRAD = Form("mm-weight-grad", torchkeel.grouped_mm, "kr,rn->gkn")
BMM = Form("bmm", torchkeel.grouped_bmm, "rbk,gbnk->rbn")
OUTER = Form("outer", torchkeel.grouped_outer, "rbn,rbk->gbnk")
FORMS = [MM, MM_WEIGHT_GRAD, BMM, OUTER]

# Offsets into 300 rows, and the numbers of rows and of groups before the first that is in doubt.
DOUBTFUL = {
    "past-the-end": ([50, 200, 301], 200, 2),
    "far-past-the-end": ([50, 2**32 + 60, 2**40], 50, 1),
    "no-row-is-left": ([50, 300, 400], 299, 1),
    "negative": ([-(2**40), 50, 300], 0, 0),
    "decreasing": ([140, 290, 150, 280], 150, 1),
    "sizes-for-offsets": ([150, 100, 50], 50, 0),
    "late-among-many": ([*range(290), 5, 300], 5, 6),
}
