import pytest

from ..audit.builders import SHIM_2_9, SHIM_2_10, SHIM_2_13
from . import fake_torch


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """The folder of the stand-in index."""
    root = tmp_path_factory.mktemp("index")
    old = (SHIM_2_9, SHIM_2_10)
    fake_torch.index(root, {"2.10.0": old, "2.16.0": (*old, SHIM_2_13)})
    return root


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    # With a space, which every path that the matrix passes on must survive.
    return tmp_path_factory.mktemp("keel") / "the cache"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, shared_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEEL_CACHE", str(shared_cache))
