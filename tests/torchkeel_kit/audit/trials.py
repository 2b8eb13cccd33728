"""Really imports published wheels beside torch releases, without any of the audit's reasoning."""

import email
import json
import os
import subprocess
import sys
import zipfile

from packaging.requirements import Requirement

from torchkeel_kit import index_config
from torchkeel_kit.matrix import isolation

# Imports the module, then tries each library that the import left alone, in a process of its own.
_TRIAL = """
import ctypes, importlib, json, os, sys, sysconfig, torch
module, *paths = sys.argv[1:]
site = sysconfig.get_path("platlib")
error = ""
try:
    importlib.import_module(module)
except BaseException as raised:
    error = f"{type(raised).__name__}: {raised}"
mapped = open("/proc/self/maps").read()
def loads(path):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        ctypes.CDLL(f"{site}/{path}")
        os._exit(0)
    finally:
        os._exit(1)
loaded = [path for path in paths if f"{site}/{path}" in mapped]
loadable = [path for path in paths if not (error or loaded) and loads(path)]
print("\\n" + json.dumps({"error": error, "loaded": loaded, "loadable": loadable}), flush=True)
os._exit(0)
"""


def _uv(*words, given=""):
    variables = {**os.environ, **index_config.for_uv()}
    command = index_config.uv(*words, "--quiet")
    return subprocess.run(
        command, input=given, env=variables, capture_output=True, text=True, check=False
    )


def torch_libraries(wheel):
    """The members that name one of torch's libraries in DT_NEEDED, or a function of it."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".so" in name.rpartition("/")[2]]
        marks = (b"\0libtorch_cpu.so\0", b"\0libc10.so\0", b"\0libtorch.so\0", b"\0aoti_torch_")
        return [name for name in names if any(map(archive.read(name).__contains__, marks))]


def _requirements(wheel):
    """All but the one on torch, whose range is what is being tested."""
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if n.split("/")[1:] == ["METADATA"])
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    wanted = [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate()]
    return [str(r) for r in wanted if r.name.lower() != "torch"]


class Bench:
    """An environment with one torch, into which one wheel at a time is installed."""

    def __init__(self, folder, version):
        folder.mkdir(exist_ok=True)
        self.prefix, self.version = folder / "env", version
        done = _uv("venv", "--allow-existing", "--python", sys.executable, self.prefix)
        assert done.returncode == 0, done.stderr
        self.python = self.prefix / "bin" / "python"

    def install(self, wheel, also=()):
        """Leaves the wheel, torch and what they need. Returns uv's complaint, if it has one."""
        wanted = "\n".join(
            [f"torch=={self.version}", "numpy", "packaging", *also, *_requirements(wheel)]
        )
        options = ("--python", self.python, "--only-binary=:all:")
        resolve = ("pip", "compile", "-", "--no-annotate", *options, "-o", self._pins)
        done = _uv(*resolve, given=wanted)
        if done.returncode != 0:  # A dependency doesn't declare this torch either.
            overrides = self.prefix.with_name("overrides.txt")
            overrides.write_text(f"torch=={self.version}")
            done = _uv(*resolve, "--overrides", overrides, given=wanted)
        if done.returncode == 0:
            pins = f"{self._pins.read_text()}\n{wheel.as_uri()}"
            self._pins.unlink()
            done = _uv("pip", "sync", "-", *options, given=pins)
        return done.stderr if done.returncode else ""

    @property
    def _pins(self):
        return self.prefix.with_name("pins.txt")

    def run(self, module, libraries):
        """What happened: the import's `error`, and the libraries `loaded` and `loadable`."""
        variables = isolation.variables(self.prefix)
        # Bytecode outlasts each package's removal, and what packages write stays in the folder.
        variables["PYTHONPYCACHEPREFIX"] = str(self.prefix.with_name("bytecode"))
        variables["HOME"] = variables["XDG_CACHE_HOME"] = str(self.prefix.parent)
        done = subprocess.run(
            [self.python, "-W", "ignore", "-c", _TRIAL, module, *libraries],
            cwd=self.prefix.parent,
            env=variables,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        if done.returncode != 0:
            error = f"status {done.returncode}: {done.stderr[-300:]}"
            return {"error": error, "loaded": [], "loadable": []}
        return json.loads(done.stdout.splitlines()[-1])
