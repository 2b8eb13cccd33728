"""A folder of built files, and the site that `keel index` makes of it."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

from uv import find_uv_bin

import pages

from ..audit import builders as make
from ..audit.running import keel

DIST, SITE = Path("my dïst"), Path("the sïte")


def wheel(version="1.0", requires=("torch>=2.11",), **options):
    files = {"ext/libk.so": make.stable(make.SHIM_2_10), **options.pop("files", {})}
    return make.wheel(DIST, files, requires, version=version, **options)


def index(*options):
    return keel("index", DIST, "--out", SITE, *options)


def contents():
    files = (path for path in SITE.rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in files if ".keel-staging" not in path.parts}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def listed(project="ext"):
    """The files that the index lists, each checked against its hash."""
    page = SITE / "simple" / project / "index.html"
    links = pages.elements(page, "a")
    for link in links:
        address, _, digest = link.attributes["href"].partition("#sha256=")
        assert sha256((page.parent / unquote(address)).read_bytes()) == digest
    return [link.text for link in links]


def report(path, *cells, name="matrix.json"):
    """Each cell is a release, a status and the devices that were tested."""
    written = [
        {
            "source": "pypi",
            "release": release,
            "torch": f"{release}.0",
            "python": "3.12.1",
            "status": status,
            "absent_devices": [],
            "steps": [{"kind": "test", "subject": device} for device in devices],
        }
        for release, status, *devices in cells
    ]
    artifact = {"sha256": sha256(path.read_bytes()), "cells": written}
    (DIST / name).write_text(json.dumps({"schema": 1, "artifacts": [artifact]}))


def package(**options):
    return make.conda(DIST, {"site-packages/ext.py": options.pop("text", "")}, **options)


def sdist(version="1.0", name="ext", text=""):
    fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{text}"
    path = DIST / f"{name}-{version}.tar.gz"
    path.write_bytes(gzip.compress(make.tar_of({f"{name}-{version}/PKG-INFO": fields}), mtime=0))
    return path


def remove(*words):
    return change(*(f"--remove={word}" for word in words))


def change(*options):
    """`keel index` with no folder to add."""
    return keel("index", "--out", SITE, *options)


def channel(subdir="linux-64"):
    """The files that the channel lists, each checked against its hash."""
    repodata = json.loads((SITE / "conda" / subdir / "repodata.json").read_text())
    records = {**repodata["packages"], **repodata["packages.conda"]}
    for name, record in records.items():
        assert sha256((SITE / "conda" / subdir / name).read_bytes()) == record["sha256"]
    return sorted(records)


def refused(cause, *options, status=2):
    before = contents()
    result = index(*options)
    assert (result.status, cause in result.err, contents()) == (status, True, before), result.err
    return result.err


def flip(path):
    """The size and the time of the last change stay."""
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def resolved(requirement, *options):
    """What uv takes from the site."""
    command = [find_uv_bin(), "pip", "compile", "-", "--no-deps", "--no-config", "--no-cache"]
    command += ["--no-header", "--no-annotate", "--only-binary=:all:", "--python", sys.executable]
    command += ["--default-index", (SITE / "simple").absolute().as_uri(), *options]
    done = subprocess.run(command, input=requirement, capture_output=True, text=True, check=False)
    return done.stdout.strip()
