"""A GPU's graphs and streams, which show a host sync, and work queued in the wrong place."""

import contextlib

import pytest
import torch


def capture(device, step, check=lambda: None):
    """The graph, and the step's results, which each replay overwrites.

    A host sync would fail the capture. `check` is also called while it lasts.
    """
    gpu = torch.get_device_module(device)
    if not hasattr(gpu, "graph"):
        pytest.skip(f"this torch has no graphs on {device}")
    graph, stream = getattr(gpu, f"{device.upper()}Graph")(), gpu.Stream()
    stream.wait_stream(gpu.current_stream())
    with gpu.stream(stream):
        step()
    with gpu.graph(graph, stream=stream):
        results = step()
        check()
    return graph, results


@contextlib.contextmanager
def delayed_side_stream(device):
    gpu = torch.get_device_module(device)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        if device == "cuda":
            gpu._sleep(50_000_000)
        else:
            torch.ones(4096, 4096, device=device).matrix_power(32)
        yield
    gpu.synchronize()


def replays(device, step, change):
    graph, captured = capture(device, step)
    for _ in range(2):
        change()
        torch.manual_seed(1)
        graph.replay()
        torch.manual_seed(1)
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)
