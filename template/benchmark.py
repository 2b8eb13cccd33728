"""Times swiglu beside torch's two operators, in turns, and prints each one's best."""

import sys
import timeit

import torch
from keel_template import swiglu

device = sys.argv[1] if sys.argv[1:] else "cpu"


def seconds(function, gate, up):
    return timeit.timeit(lambda: function(gate, up)[0, 0].item(), number=1)


def unfused(gate, up):
    return torch.nn.functional.silu(gate) * up


for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
    inputs = torch.randn(2, 1024, 4096, device=device).to(dtype)
    rounds = [(seconds(unfused, *inputs), seconds(swiglu, *inputs)) for _ in range(30)]
    theirs, ours = (1000 * min(times) for times in zip(*rounds, strict=True))
    print(f"{dtype!s:15} torch {theirs:6.2f} ms, ours {ours:6.2f} ms: {theirs / ours:.2f} times")
