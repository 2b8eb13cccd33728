import os
import subprocess
import sys

import pytest

from projects import REPOSITORY
from torchkeel_kit import index_config


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the stand-in's wheel is installed."""
    folder = tmp_path_factory.mktemp("flash_attn")
    build = [sys.executable, "-m", "torchkeel_kit", "build", REPOSITORY / "wheels/flash-attn"]
    wheel = subprocess.check_output([*build, "--out", folder / "dist"], text=True).strip()
    options = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder / "site"
    command = index_config.uv("pip", "install", *options, wheel)
    subprocess.run(command, env={**os.environ, **index_config.for_uv()}, check=True)
    return folder / "site"
