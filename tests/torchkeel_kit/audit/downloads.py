"""Other people's packages, downloaded into keel's cache."""

import subprocess
import sys
from pathlib import Path

import unearth

from torchkeel_kit import cache, conda, index_config

_CONDA_URL = """
import asyncio, os, sys, rattler
async def main():
    found = await rattler.Gateway().query([sys.argv[1]], ["linux-64"], [sys.argv[2]], False)
    print(found[0][0].url, flush=True)
asyncio.run(main())
os._exit(0)
"""


def _fetch(name, find_url):
    def fill(folder):
        finder = unearth.PackageFinder(index_urls=filter(None, [index_config.index_url()]))
        with finder.session as session:
            link = unearth.Link(find_url(finder))
            target = folder / link.filename
            with session.get_stream(link.normalized) as response, target.open("wb") as file:
                file.writelines(response.iter_bytes(1 << 20))

    folder = cache.ensure(cache.root() / "test-downloads" / cache.key(name), fill)
    return next(path for path in folder.iterdir() if not path.name.startswith("."))


def wheel(requirement: str, python: str = "3.12", platform: str = "manylinux_2_28_x86_64") -> Path:
    def find_url(finder):
        version = tuple(map(int, python.split(".")))
        platforms = [platform, *(platform.replace("_28", f"_{n}") for n in range(27, 16, -1))]
        platforms += [platform.replace("_2_28", legacy) for legacy in ("2014", "1")]
        platforms += [platform.replace("_28", f"_{n}") for n in range(29, 36)]
        abis = [f"cp{python.replace('.', '')}"]
        finder.target_python = unearth.TargetPython(version, abis, "cp", platforms)
        finder.only_binary = {":all:"}
        best = finder.find_best_match(requirement).best
        assert best, f"the index has no wheel of {requirement} for Python {python} on {platform}"
        return best.link.url

    return _fetch((requirement, python, platform), find_url)


def conda_package(spec: str) -> Path:
    command = [sys.executable, "-c", _CONDA_URL, conda.channel(), spec]
    return _fetch(spec, lambda _: subprocess.check_output(command, text=True).strip())
