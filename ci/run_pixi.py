"""The second half of ci/pixi: installs pixi, and runs it on the user's mirror of conda-forge."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path[:0] = [sys.argv[1], str(REPOSITORY / "src")]

import rattler  # noqa: E402

from torchkeel_kit import conda  # noqa: E402
from torchkeel_kit.conda import condarc  # noqa: E402
from torchkeel_kit.errors import KeelError  # noqa: E402

NOTICE = "# ci/pixi writes this file. Delete this line to keep it as your own.\n"


def install(home: Path, version: str) -> None:
    print(f"Installing pixi {version} into {home}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=home.parent) as work:
        conda.create(Path(work, "prefix"), [f"pixi=={version}"])
        # The rename publishes a whole install or none. Another run may have got there first.
        with contextlib.suppress(OSError):
            Path(work, "prefix").rename(home)


def write_private(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
        draft.write(text)
    Path(draft.name).replace(path)


def configure(folder: Path) -> None:
    """pixi takes a mirror only from a file of settings, and its login only from another."""
    path, logins = folder / "config.toml", folder / "logins.json"
    if path.exists() and not path.read_text().startswith(NOTICE):
        return
    lines = [] if condarc.verifies() else ["tls-no-verify = true"]
    mirror = urlsplit(rattler.Channel(conda.channel()).base_url)
    if mirror.username:
        login = {"username": unquote(mirror.username), "password": unquote(mirror.password or "")}
        write_private(logins, json.dumps({mirror.hostname: {"BasicHTTP": login}}))
        lines.append(f"authentication-override-file = {json.dumps(str(logins))}")
    else:
        logins.unlink(missing_ok=True)
    address = mirror._replace(netloc=mirror.netloc.rpartition("@")[2]).geturl()
    if address != (usual := rattler.Channel(condarc.NAME).base_url):
        lines.append(f"mirrors = {{ {json.dumps(usual)} = [{json.dumps(address)}] }}")
    if lines:
        write_private(path, NOTICE + "".join(f"{line}\n" for line in lines))
    else:
        path.unlink(missing_ok=True)


def main(home: str, version: str, *arguments: str) -> None:
    pixi = Path(home, "bin", "pixi")
    if not pixi.exists():
        install(Path(home), version)
    configure(REPOSITORY / ".pixi")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which pixi would inherit.
    os.execve(pixi, [pixi, *arguments], {**os.environ, **conda.network()})


if __name__ == "__main__":
    try:
        main(*sys.argv[2:])
    except KeelError as error:
        sys.exit(f"ci/pixi: {error}")
