"""The files of a small release, and the kit as its users have it: installed from its wheel."""

import shlex
import sys

import pytest
from uv import find_uv_bin

from projects import LEAST_RECEIPT, REPOSITORY
from shell import sh


@pytest.fixture(scope="session")
def receipt(tmp_path_factory):
    path = tmp_path_factory.mktemp("receipt") / "least.toml"
    path.write_text(LEAST_RECEIPT)
    return path


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    keel = shlex.join([sys.executable, "-m", "torchkeel_kit"])
    sh(f"{keel} build wheels/kit --format wheel --format sdist --out {folder}", REPOSITORY)
    return folder


@pytest.fixture(scope="session")
def kit(tmp_path_factory, dist):
    """The folder with `keel` and `uv`, in an environment that has the kit and no torch."""
    folder = tmp_path_factory.mktemp("kit")
    uv, python = shlex.quote(find_uv_bin()), shlex.quote(sys.executable)
    sh(f"{uv} venv -p {python} . && {uv} pip install -p . {dist}/torchkeel_kit-*.whl", folder)
    return folder / "bin"


@pytest.fixture(scope="session")
def wheels(dist, kit, receipt):
    """`dist`, with the wheels and sdists of both backends as well."""
    options = f"--backend cpu --backend cuda --format wheel --format sdist --receipt {receipt}"
    sh(f"ci/build . {options}", REPOSITORY, kit, KEEL_DIST=dist)
    return dist
