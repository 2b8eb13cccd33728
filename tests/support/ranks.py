"""Runs a test's function in the two processes of a torch.distributed group: each runs this file."""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from inspect import getfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed

from processes import run_python

RANKS = range(2)


def on_each_rank(function):
    """What `function(rank)` returns on each rank."""
    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(RANKS)) as pool:
        script = __file__, getfile(function), function.__name__, folder
        ends = [*pool.map(partial(run_python, *script, GLOO_SOCKET_IFNAME="lo"), map(str, RANKS))]
        assert not any(end.returncode for end in ends), "\n".join(end.stderr for end in ends)
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in RANKS]


if __name__ == "__main__":
    file, name, folder, rank = sys.argv[1:]
    store = Path(folder, "store").as_uri()
    torch.distributed.init_process_group("gloo", store, timedelta(minutes=2), len(RANKS), int(rank))
    torch.save(runpy.run_path(file)[name](int(rank)), Path(folder, f"{rank}.pt"))
    torch.distributed.barrier()
    # torch's caches keep gloo's threads alive past destroy_process_group(). One that frees a tensor
    # while Python shuts down aborts the process, with or without torchkeel.
    os._exit(0)
