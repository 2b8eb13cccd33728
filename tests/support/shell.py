"""Runs commands as a user would type them, with none of the test environment's tools at hand."""

import contextlib
import functools
import http.server
import os
import subprocess
import threading

_OURS = ("PYTHON", "CONDA_", "PIXI_", "VIRTUAL_ENV", "KEEL_DEVICE", "PYTEST_")


def sh(command, folder, *paths, status=0, **variables):
    """`paths` are the folders on PATH before the system's. Returns stdout and stderr together."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    environment["PATH"] = os.pathsep.join([*map(str, paths), os.defpath])
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=folder,
        env={**environment, **{name: str(value) for name, value in variables.items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == status, f"$ {command}\n{done.stdout}"
    return done.stdout


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.requests.append(self.path)


@contextlib.contextmanager
def served(folder):
    """Serves `folder` on loopback. The server has a `url` and a list of `requests`."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
