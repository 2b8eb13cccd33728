"""A plugin of pytest that narrows the shared tests to the calls that the
installed build's CK instances take. Few of their own draws would be such calls."""

import json
from pathlib import Path

import pytest
import torch
import torchkeel_rocm
from emulated_gpu import GPU
from hypothesis import strategies as st

import attention_strategies

(_MANIFEST,) = Path(torchkeel_rocm.__file__).parent.glob("lib/rocm/*.json")
_UNITS = [unit.split(".") for unit in json.loads(_MANIFEST.read_text())["receipt"]["units"]]

INSTANCES = [
    ({"fp16": torch.float16, "bf16": torch.bfloat16}[axes[0]], int(axes[1]))
    for kernel, *axes in _UNITS
    if kernel == "attention_forward_ck"
]
_SERVED = {64: [64, 8, 40], 128: [128, 72, 120], 256: [256, 136, 200]}
_any_options = attention_strategies.options


def _plain(options):
    kept = {name: options[name] for name in ("causal", "window_size") if name in options}
    return kept | {"softmax_scale": abs(options.get("softmax_scale", 0)) or None}


attention_strategies.dtypes = st.sampled_from([dtype for dtype, _ in INSTANCES])
attention_strategies.head_sizes = st.sampled_from([n for _, top in INSTANCES for n in _SERVED[top]])
attention_strategies.options = lambda *arguments: _any_options(*arguments).map(_plain)


def _is_for_ck(item):
    given = item.callspec.params
    sizes = [size for _, size in INSTANCES]
    return (
        (given.get("device") or given["gpu"]) == ("cpu", "ck")
        and given.get("dtype", INSTANCES[0][0]) in dict(INSTANCES)
        and given.get("size", sizes[0]) in sizes
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    others = [i for i in items if i.get_closest_marker("emulated") and not _is_for_ck(i)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def _reaches_ck(request):
    GPU.launches.clear()
    yield
    if "attention" in request.node.path.name and hasattr(request.function, "hypothesis"):
        # A portable kernel may follow CK's, to look for large peaks.
        portable = sum("portable::forward_kernel" in launch.kernel for launch in GPU.launches)
        on_ck = sum("forward::ck_kernel" in launch.kernel for launch in GPU.launches)
        # CK's instances take no mask, bias or sink.
        assert portable > 0 if "masks" in request.node.path.name else 2 * on_ck > portable
