"""Compares SDPA with torch's on the samples of its operator database, and prints how many.

It is a program of its own, because importing that database changes torch's global settings.
"""

import itertools
import sys
import types
import unittest

import torch

import torchkeel
from attention_cases import with_gradients
from bounds import assert_matches, expect
from tensors import DTYPES

# The database takes only a base class from this package.
sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)


def compared(sample):
    """Our output and gradients, and what to expect of them."""
    # Each would draw a mask of its own for dropout.
    options, inputs = {**sample.kwargs, "dropout_p": 0.0}, [sample.input, *sample.args]
    if options.get("attn_mask") is not None and options["attn_mask"].is_floating_point():
        inputs.append(options.pop("attn_mask"))

    def results(function, tensors):
        return with_gradients(lambda *t: (function(*t, **options),), tensors)

    expected = expect(
        lambda *t: results(torch.nn.functional.scaled_dot_product_attention, t), *inputs
    )
    dropped = torchkeel.scaled_dot_product_attention(sample.input, *sample.args, **sample.kwargs)
    assert dropped.shape == expected[0].exact.shape
    return zip(results(torchkeel.scaled_dot_product_attention, inputs), expected, strict=True)


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    # Its math backend would otherwise compute in float32, unlike any fused kernel.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    devices = "cpu", *["cuda"] * torch.cuda.is_available()
    count = 0
    for device, dtype in itertools.product(devices, DTYPES):
        samples = [*info.sample_inputs(device, dtype)]
        count += len(samples)
        # A sample is so small that torch's error in it is a matter of chance, so they are pooled.
        for pairs in itertools.zip_longest(*map(compared, samples)):
            found, expected = zip(*filter(None, pairs), strict=True)
            assert [t.shape for t in found] == [e.exact.shape for e in expected]
            exact, errors, _ = zip(*expected, strict=True)
            assert_matches([joined(found)], [(joined(exact), joined(errors), dtype)])
    print(count)


if __name__ == "__main__":
    main()
