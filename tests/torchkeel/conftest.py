"""Tests of the installed package. KEEL_DEVICE limits them to one device."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchkeel  # noqa: F401 (defines the operators)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

PATHS = {"cpu": ["portable", "avx2", "avx512", "amx"], "cuda": ["portable", "sm80", "sm90"]}


def _devices():
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return [os.environ["KEEL_DEVICE"]] if os.environ.get("KEEL_DEVICE") else present


def _paths(device):
    """The paths that this machine has: those up to the one it takes when nothing caps it."""
    with mock.patch.dict(os.environ, {f"TORCHKEEL_{device.upper()}": ""}):
        best = torch.ops.torchkeel._path(torch.empty(0, device=device))
    return PATHS[device][: PATHS[device].index(best) + 1]


ROUTES = [(device, path) for device in _devices() for path in _paths(device)]


def _take(route, monkeypatch):
    device, path = route
    monkeypatch.setenv(f"TORCHKEEL_{device.upper()}", path)
    assert torch.ops.torchkeel._path(torch.empty(0, device=device)) == path
    return device


@pytest.fixture(params=ROUTES, ids="-".join)
def device(request, monkeypatch):
    """Each device, once for each of its paths."""
    return _take(request.param, monkeypatch)


@pytest.fixture(params=[route for route in ROUTES if route[0] != "cpu"], ids="-".join)
def gpu(request, monkeypatch):
    """Each path of the GPU, if there is one."""
    return _take(request.param, monkeypatch)


@pytest.fixture(params=_devices())
def any_device(request):
    """Each device on its best path, for what no kernel has a part in."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
