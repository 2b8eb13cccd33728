"""Captures a step in a CUDA graph, which a host sync would make fail."""

import torch


def capture(step):
    """The graph, and the step's results, which each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()
