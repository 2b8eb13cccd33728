"""The package index that the user has configured for uv or pip."""

import configparser
import os
import sys
from pathlib import Path


def index_url() -> str | None:
    """The index's address, or None where the client library's default applies."""
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        if url := os.environ.get(variable):
            return url
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(_pip_files(), encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError):
        return None  # pip reports its own broken file
    keys = [
        (section, key) for section in ("install", "global") for key in ("index-url", "index_url")
    ]
    return next((config.get(*key) for key in keys if config.has_option(*key)), None)


def for_uv() -> dict[str, str]:
    """The variables that give uv that index. Not an option, as the address may hold a password."""
    return {"UV_DEFAULT_INDEX": url} if (url := index_url()) else {}


def _pip_files() -> list[Path]:
    """pip's configuration files, each overriding those before it."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folders = [*(Path(d, "pip") for d in system), Path("/etc"), Path.home() / ".pip", user / "pip"]
    return [*(folder / "pip.conf" for folder in (*folders, Path(sys.prefix))), Path(named)]
