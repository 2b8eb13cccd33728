import pytest

from torchkeel_kit.matrix import environments


@pytest.fixture
def built(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path))
    return []


def borrow(name, built, budget=2500):
    def build(prefix):
        built.append(name)
        prefix.mkdir()
        (prefix / "torch").write_bytes(bytes(1000))

    return environments.borrowed(name, build, budget)


def test_the_least_recently_used_goes_when_the_budget_is_spent(built):
    for name in "abacab":
        with borrow(name, built) as prefix:
            assert (prefix / "torch").stat().st_size == 1000
    assert built == ["a", "b", "c", "b"]


def test_one_in_use_is_kept_until_it_is_returned(built, tmp_path):
    with borrow("a", built, 0) as prefix:
        with borrow("b", built, 0):
            pass
        assert (prefix / "torch").exists()
    assert not list(tmp_path.glob("environments/*/"))


def test_an_interrupted_build_is_not_reused(built):
    def interrupted(prefix):
        prefix.mkdir()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), environments.borrowed("a", interrupted, 2500):
        pass
    with borrow("a", built):
        assert built == ["a"]
