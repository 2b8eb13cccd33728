"""A package mirror on loopback, with the quirks that real ones have."""

import base64
import contextlib
import functools
import hashlib
import http.server
import os
import re
import ssl
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

LOGIN = "me:s3cret-word"


class _Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        server, quirks = self.server, self.server.quirks
        if "://" in self.path:  # It is asked as a proxy.
            self.path = urlsplit(self.path).path
        elif "proxy" in quirks:
            return self.send_error(403)
        first = self.path not in server.requests
        server.requests.append(self.path)
        expected = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if "login" in quirks and self.headers["Authorization"] != expected:
            return self.send_error(401)
        if ("503" in quirks and first) or self.path.startswith("/down/"):
            return self.send_error(503)
        if "slow" in quirks and len(server.requests) == 1:
            time.sleep(12)
        if "redirect" in quirks and not self.path.startswith("/moved/"):
            return self.reply(302, Location=f"/moved{self.path}")
        self.path = self.path.removeprefix("/moved")
        file = Path(self.translate_path(self.path))
        if not self.headers["Range"] or "no ranges" in quirks or not file.is_file():
            return super().send_head()
        data = file.read_bytes()
        start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = data[start : end + 1]
        return self.reply(206, part, **{"Content-Range": f"bytes {start}-{end}/{len(data)}"})

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent += self.wfile.write(body)

    def copyfile(self, source, outputfile):
        while block := source.read(1 << 16):
            self.server.sent += outputfile.write(block)

    def list_directory(self, path):
        """An index's page for one project."""
        files = filter(Path.is_file, Path(path).iterdir())
        links = ((file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files)
        page = "".join(f'<a href="{name}#sha256={digest}">{name}</a>' for name, digest in links)
        self.reply(200, page.encode(), **{"Content-Type": "text/html"})

    def do_CONNECT(self):
        self.server.strayed.append(self.path)
        self.send_error(403)

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # The client may hang up.
            super().handle()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, *quirks, tls=None):
    """The server has a `url`, the `requests` that it got, and a count of the bytes `sent`."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        server.quirks, server.requests, server.strayed, server.sent = quirks, [], [], 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def new_user(folder, monkeypatch):
    """No settings, no caches, and no way out: asking any public host fails the test."""
    for name in [*os.environ]:
        if re.match("PIP_|UV_|CONDA|PIXI_|XDG_|SSL_|.*_CA_BUNDLE|.*_PROXY", name, re.I):
            monkeypatch.delenv(name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("KEEL_CACHE", str(folder / "cache"))
    monkeypatch.setenv("UV_NO_SYSTEM_CONFIG", "1")
    with serving(folder) as gate:
        monkeypatch.setenv("HTTPS_PROXY", gate.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield
    assert gate.strayed == []
