"""Other people's packages from the user's index, without their dependencies."""

import os
import subprocess
import sys

from projects import REPOSITORY
from torchkeel_kit import cache, index_config


def installed(*requirements):
    """A folder for PYTHONPATH."""

    def fill(folder):
        options = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder
        command = index_config.uv("pip", "install", *options, *requirements)
        subprocess.run(command, env={**os.environ, **index_config.for_uv()}, check=True)

    return cache.ensure(
        REPOSITORY / "build" / "others" / cache.key(sys.version, *requirements), fill
    )
