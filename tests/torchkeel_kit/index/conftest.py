import pytest

from .sites import DIST


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    DIST.mkdir()
