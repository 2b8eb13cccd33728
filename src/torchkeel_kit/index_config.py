"""Runs uv against the package indexes that the user has configured, for uv or for pip.

uv reads its own settings, and is given pip's as variables. Variables, and not options, because an
address may hold a password. Where uv fails with pip's settings, callers turn to pip itself.
"""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from . import cache, toml_file

_TRUE = ("1", "y", "yes", "t", "true", "on")
# uv has no variable for --no-index, so it gets an index with nothing in it.
_NO_INDEX = "file:///nonexistent"


def uv(*words: str | Path) -> list[str | Path]:
    """The command. The settings of the project in this folder apply only if they name an index."""
    folder = next((path.parent for path, _ in _uv_indexes(_project_files())), cache.root())
    folder.mkdir(parents=True, exist_ok=True)
    return [find_uv_bin(), "--directory", folder, "--color", "never", *words]


def pip() -> list[str] | None:
    """The user's own pip, unless they have none, or their index is the one set for uv."""
    return None if _uv_default() else _pip(_environment())[0]


def index_url() -> str | None:
    """The default index's address, or None where the client's own default applies."""
    return _uv_default() or _pip(_environment())[1].get("index-url")


def for_uv(*, own_index: bool = False) -> dict[str, str]:
    """The variables that give uv pip's settings. With `own_index`, the caller adds `--index`."""
    settings = _pip(_environment())[1]
    if _uv_default():
        return {name: value for name, value in _network(settings).items() if name not in os.environ}
    alone = not (own_index or _uv_has_indexes())
    return {**_network(settings), **_sources(settings, alone)}


def _sources(settings: dict[str, str], alone: bool) -> dict[str, str]:
    """uv takes a name from the first index that has it, and pip from any. So pip's further indexes
    are left out unless they are `alone`: beside one that is named for uv, they would outrank it."""
    links = [
        link if "://" in link else str(Path(link).expanduser().absolute())
        for link in settings.get("find-links", "").split()
        if "://" in link or Path(link).expanduser().exists()
    ]
    offline = settings.get("no-index", "").lower() in _TRUE
    extras = settings.get("extra-index-url", "").split() if alone and not offline else []
    variables = {
        "UV_DEFAULT_INDEX": _NO_INDEX if offline else settings.get("index-url"),
        "UV_EXTRA_INDEX_URL": " ".join(extras),
        "UV_INDEX_STRATEGY": extras and "unsafe-best-match",
        "UV_FIND_LINKS": (alone or offline) and ",".join(links),
    }
    return {name: str(v) for name, v in variables.items() if v and not os.environ.get(name)}


def _network(settings: dict[str, str]) -> dict[str, str]:
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    authority = os.path.expanduser(settings.get("cert") or bundle or "")  # noqa: PTH111
    seconds = float(settings.get("timeout") or settings.get("default-timeout") or 0)
    hosts = f"{os.environ.get('UV_INSECURE_HOST', '')} {settings.get('trusted-host', '')}"
    variables = {
        "SSL_CERT_DIR" if Path(authority).is_dir() else "SSL_CERT_FILE": authority,
        # pip trusts the system's authorities, where uv would take only its own list.
        "UV_SYSTEM_CERTS": any(Path("/etc/ssl/certs").glob("*.crt")) and not authority and "1",
        "SSL_CLIENT_CERT": settings.get("client-cert"),
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), settings.get("proxy")),
        "UV_INSECURE_HOST": " ".join(hosts.split()),
        "UV_HTTP_RETRIES": settings.get("retries"),
        # uv's own default is 30.
        "UV_HTTP_TIMEOUT": seconds > 30 and int(seconds),
    }
    return {name: str(value) for name, value in variables.items() if value}


def _environment() -> tuple[tuple[str, str], ...]:
    """What pip's answer depends on."""
    return tuple(pair for pair in os.environ.items() if re.match("PIP_|XDG_|HOME|CONDA_B", pair[0]))


@functools.lru_cache(maxsize=1)
def _pip(environment: tuple[tuple[str, str], ...]) -> tuple[list[str] | None, dict[str, str]]:
    """pip's command, and the settings that it says `pip install` would take."""
    on_path = shutil.which("pip") or shutil.which("pip3")
    # In a build that pip isolates, PYTHONPATH hides pip. `-I` and `for_pip` undo that.
    for command in ([sys.executable, "-I", "-m", "pip"], *([[on_path]] if on_path else [])):
        listing = [*command, "config", "list"]
        done = subprocess.run(listing, env=for_pip(), capture_output=True, text=True, check=False)
        if done.returncode == 0:
            found = re.findall(r"^(global|install|:env:)\.([\w-]+)=(.+)$", done.stdout, re.M)
            found.sort(key=lambda row: ("global", "install", ":env:").index(row[0]))
            values = ((key, ast.literal_eval(value)) for _, key, value in found)
            return command, {key: value for key, value in values if value}
    return None, {}


def for_pip() -> dict[str, str]:
    """The whole environment to run `pip()` in."""
    # conda-build forbids the index to pip, for the sake of dependencies and not of headers.
    left_out = {"PYTHONPATH", "PIP_NO_INDEX" if "CONDA_BUILD" in os.environ else ""}
    kept = {name: value for name, value in os.environ.items() if name not in left_out}
    # Constraints are on what the user installs, and the kit's environments are none of that.
    return {**kept, "PIP_QUIET": "0", "PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0"}


def _uv_default() -> str | None:
    """As in both clients, a variable outranks a file."""
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        if url := os.environ.get(variable):
            return re.sub(r"^[\w.-]+=", "", url)  # It may have a name in front.
    if os.environ.get("PIP_INDEX_URL"):
        return None
    return next((url for _, url in _uv_indexes(_uv_files()) if url), None)


def _uv_has_indexes() -> bool:
    named = os.environ.get("UV_INDEX") or os.environ.get("UV_EXTRA_INDEX_URL")
    return bool(named or [*_uv_indexes(_uv_files())])


def _uv_indexes(files: list[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each of uv's files that names a source of packages, and its default index if it has one."""
    for path in filter(Path.is_file, files):
        top: dict[str, Any] = toml_file.read(path).values
        table = top.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else top
        table = {**table, **table.get("pip", {})}
        indexes = [index for index in table.get("index", []) if not index.get("explicit")]
        default = next((index.get("url") for index in indexes if index.get("default")), None)
        default = _NO_INDEX if table.get("no-index") else default or table.get("index-url")
        if default or indexes or table.get("extra-index-url") or table.get("find-links"):
            yield path, default


def _project_files() -> list[Path]:
    folders = (Path.cwd(), *Path.cwd().parents)
    return [folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")]


def _uv_files() -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    if os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        return []
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*_project_files(), *(Path(folder, "uv/uv.toml") for folder in (user, *system, "/etc"))]
