"""Tests of the installed package.

KEEL_DEVICE limits them to one device: cpu, cuda (also under a ROCm torch) or xpu, and
KEEL_BEST_PATH to each device's best path. KEEL_STAND_IN runs a GPU's backend on CPU tensors
instead, and leaves out the tests marked `large` unless KEEL_EVERY_CASE is set.
"""

import os
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchkeel
from backends import PATHS, STAND_IN, backend_of, is_gpu, path_variable

ROOT = Path(__file__).parent

if STAND_IN:
    import stand_in

    stand_in.attach(STAND_IN)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _devices():
    if STAND_IN:
        return ["cpu"]
    present = [d for d in ("cpu", "cuda", "xpu") if torch.get_device_module(d).is_available()]
    return [os.environ["KEEL_DEVICE"]] if os.environ.get("KEEL_DEVICE") else present


def _paths(device):
    """The paths that this machine has: those up to the one it takes when nothing caps it."""
    with mock.patch.dict(os.environ, {path_variable(device): ""}):
        best = torch.ops.torchkeel._path(torch.empty(0, device=device))
    paths = PATHS[backend_of(device)]
    return [best] if os.environ.get("KEEL_BEST_PATH") else paths[: paths.index(best) + 1]


ROUTES = [(device, path) for device in _devices() for path in _paths(device)]


def _route_id(route):
    return f"{backend_of(route[0])}-{route[1]}"


def _suits_a_stand_in(item):
    # A test that takes no device is about the CPU's backend, which a stand-in has replaced.
    if not {"device", "gpu", "any_device"} & {*item.fixturenames}:
        return False
    given = item.callspec.params
    # The path `agnostic` runs the portable kernels for all but grouped products of 16 bits.
    is_tuned = item.path.parent.name == "grouped" and given.get("dtype", torch.half).itemsize == 2
    if (given.get("device") or given.get("gpu")) == ("cpu", "agnostic") and not is_tuned:
        return False
    large = item.get_closest_marker("large")
    if large is None or os.environ.get("KEEL_EVERY_CASE"):
        return True
    return "unless" in large.kwargs and large.kwargs["unless"](**given)


def pytest_collection_modifyitems(config, items):
    if STAND_IN:
        kept = [item for item in items if ROOT not in item.path.parents or _suits_a_stand_in(item)]
        config.hook.pytest_deselected(items=list({*items} - {*kept}))
        items[:] = kept


def _take(route, monkeypatch):
    device, path = route
    monkeypatch.setenv(path_variable(device), path)
    assert torch.ops.torchkeel._path(torch.empty(0, device=device)) == path
    return device


@pytest.fixture(params=ROUTES, ids=_route_id)
def device(request, monkeypatch):
    """Each device, once for each of its paths."""
    return _take(request.param, monkeypatch)


@pytest.fixture(params=[route for route in ROUTES if is_gpu(route[0])], ids=_route_id)
def gpu(request, monkeypatch):
    """Each path of the GPU or its stand-in, if there is one."""
    return _take(request.param, monkeypatch)


@pytest.fixture(params=[route for route in ROUTES if route[0] != "cpu"], ids=_route_id)
def real_gpu(request, monkeypatch):
    """Each path of a GPU that torch knows, with memory, streams and graphs of its own."""
    return _take(request.param, monkeypatch)


@pytest.fixture(params=[r for r in ROUTES if r[0] == "cpu" and not STAND_IN], ids=_route_id)
def cpu(request, monkeypatch):
    """Each path of the CPU's own backend. A test may set the number of threads."""
    before = torch.get_num_threads()
    yield _take(request.param, monkeypatch)
    torch.set_num_threads(before)


@pytest.fixture(params=_devices(), ids=backend_of)
def any_device(request):
    """Each device on its best path, for what no kernel has a part in."""
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _first_use():
    """A backend that never ran on its hardware says so once, which must not fail a test."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* never ran on their hardware")
        for device in _devices():
            x, offs = torch.ones(1, 1, device=device), torch.ones(1, device=device).int()
            torchkeel.grouped_mm(x, x[None], offs=offs)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Several workers would otherwise each keep the most memory that any of their tests took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
