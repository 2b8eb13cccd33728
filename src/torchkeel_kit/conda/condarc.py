"""Where the user's conda or mamba gets conda-forge, and how it gets there."""

import os
from pathlib import Path
from typing import Any

from ..errors import InputError

NAME = "conda-forge"


def _files() -> list[Path]:
    """In conda's order: each overrides those before it."""
    program = os.environ.get("CONDA_EXE")
    folders: list[str | Path | None] = [
        "/etc/conda",
        "/var/lib/conda",
        os.environ.get("CONDA_ROOT") or (program and Path(program).parents[1]),
        os.environ.get("MAMBA_ROOT_PREFIX"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "conda"),
        Path.home() / ".conda",
        Path.home(),
        os.environ.get("CONDA_PREFIX"),
    ]
    found = []
    for folder in (Path(folder) for folder in folders if folder):
        found += [folder / ".condarc", folder / "condarc", *sorted(folder.glob("condarc.d/*.y*ml"))]
        found.append(folder / ".mambarc")
    found += map(Path, filter(None, map(os.environ.get, ("CONDARC", "MAMBARC"))))
    return [path for path in found if path.is_file()]


def _settings() -> dict[str, Any]:
    import yaml  # Only a build that fetches a conda package requires it.

    settings: dict[str, Any] = {}
    for path in _files():
        try:
            for key, value in dict(yaml.safe_load(path.read_bytes()) or {}).items():
                earlier = settings.get(key)
                if isinstance(earlier, dict) and isinstance(value, dict):
                    value = {**earlier, **value}
                elif isinstance(earlier, list) and isinstance(value, list):
                    value = [*value, *earlier]
                settings[key] = value
        except (yaml.YAMLError, TypeError, ValueError) as error:
            # PyYAML's own message quotes the line, which may hold a password.
            mark = getattr(error, "problem_mark", None)
            place = f"{path}:{mark.line + 1}" if mark else path
            raise InputError(f"{place}: not valid as conda's settings. Correct it.") from error
    for key in ("channel_alias", "channels", "ssl_verify"):
        if named := os.environ.get(f"CONDA_{key.upper()}"):
            settings[key] = named.split(",") if key == "channels" else named
    return {key: value for key, value in settings.items() if value is not None}


def channel() -> str:
    """conda-forge, or the mirror of it that the user names."""
    if named := os.environ.get("KEEL_CONDA_CHANNEL"):
        return named
    settings = _settings()
    parents = (settings.get("custom_channels", {}).get(NAME), settings.get("channel_alias"))
    listed = (str(entry).strip().rstrip("/") for entry in settings.get("channels", []))
    candidates = [
        *settings.get("mirrored_channels", {}).get(NAME, []),
        *settings.get("custom_multichannels", {}).get(NAME, []),
        *(entry for entry in listed if "://" in entry and NAME in entry.rpartition("/")[2]),
        *(f"{parent.rstrip('/')}/{NAME}" for parent in parents if parent),
    ]
    return os.path.expandvars(next(iter(candidates), NAME))


def verifies() -> bool:
    """Whether servers' certificates are checked."""
    return str(_settings().get("ssl_verify")).lower() not in ("false", "no", "off", "0")


def network() -> dict[str, str]:
    """The variables that give rattler, or pixi, conda's proxies and certificates."""
    settings = _settings()
    proxies = settings.get("proxy_servers", {})
    variables = {"HTTP_PROXY": proxies.get("http"), "HTTPS_PROXY": proxies.get("https")}
    authority = Path(os.path.expandvars(str(settings.get("ssl_verify")))).expanduser()
    if authority.is_absolute():
        variables["SSL_CERT_DIR" if authority.is_dir() else "SSL_CERT_FILE"] = str(authority)
    return {name: os.path.expandvars(value) for name, value in variables.items() if value}
