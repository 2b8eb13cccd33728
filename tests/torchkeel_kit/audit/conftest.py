import socket

import pytest

from . import builders, serving


@pytest.fixture(autouse=True)
def _outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes an empty index the user's, and returns what puts a wheel on it."""
    with serving.serve(tmp_path / "index") as address:
        monkeypatch.setenv("UV_DEFAULT_INDEX", address)
        monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))

        def put(files, *requires, name="ext", **options):
            wheel = builders.wheel(tmp_path / "made", files, requires, name=name, **options)
            return serving.publish(tmp_path / "index", name, wheel)

        yield put


@pytest.fixture
def no_network(monkeypatch):
    """The user's index is a port of this machine that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{held.getsockname()[1]}")
        yield
