"""The one definition of a secret. All text that the kit prints or writes passes here.

CMake's configure step imports this module, so it uses the standard library alone.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

MASK = "****"

# An address from the end of its scheme, up to a space or the next address.
_ADDRESS = re.compile(r"(?<=://)(?:(?!://)\S)+")
# People leave an @ or a / in a password unescaped, so it runs to the first @ that a host's name
# follows, or else to the last. What follows `host:8080/` is a path, though.
_PASSWORD = r":(?!\d+/)(?:.*?(?=@[\w-]+[.:][^@/]*(?:/|$))|.*(?=@))"
_LOGIN = re.compile(rf"[^/:\[]*{_PASSWORD}|[^/?#]*(?=@)")
_QUERY = re.compile(r"(?<=\?)[^#'\"<>()\\,]+")
_SEGMENT = re.compile(r"(?<=/)[\w=+~%-]{16,}(?![\w=+~%.-])", re.ASCII)
# Conda channels take their token so.
_PATH_TOKEN = re.compile(r"(?:(?<=/t/)|(?<=/token/))[\w=+~%.-]+", re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_HEADER = re.compile(r"(authorization['\"]?: ['\"]?(?:basic|bearer|token) )[\w=+/.~-]+", re.I)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:PASSWORD|TOKEN|SECRET|(?:API|ACCESS|SECRET)_KEY)$", re.I)

_known: list[str] = []


def mask(text: str) -> str:
    """`text` without its secrets. JSON stays valid, and a second pass changes nothing."""
    for secret in _known:
        text = text.replace(secret, MASK + "@" * secret.endswith("@"))
    text = _ADDRESS.sub(lambda found: _mask_address(found[0]), text)
    return _HEADER.sub(rf"\1{MASK}", text)


def mask_values(data: Any) -> Any:
    """Masks each string of what is to become JSON, before escapes can disguise a secret."""
    if isinstance(data, dict):
        return {key: mask_values(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [*map(mask_values, data)]
    return mask(data) if isinstance(data, str) else data


def without_login(address: str) -> str:
    scheme, separator, rest = address.partition("://")
    return scheme + separator + _split(rest)[1]


def _split(address: str) -> tuple[str, str]:
    """The user and password of an address that has no scheme, and the rest of it."""
    login = None if address.startswith("/") else _LOGIN.match(address)
    return (login[0], address[login.end() + 1 :]) if login else ("", address)


def _mask_address(address: str) -> str:
    if address.startswith("/"):  # a file's
        return address
    login, rest = _split(address)
    rest = _PATH_TOKEN.sub(MASK, _QUERY.sub(_mask_query, rest))
    rest = _SEGMENT.sub(lambda found: MASK if _is_random(found[0]) else found[0], rest)
    # A user's name may be a token too. Every ssh address of a git host has the user `git`.
    return f"{login if login == 'git' else MASK}@{rest}" if login else rest


def _mask_query(query: re.Match[str]) -> str:
    pairs = (field.partition("=") for field in query[0].split("&"))
    return "&".join(f"{key}={MASK}" if value.strip("=") else MASK for key, _, value in pairs)


def _is_random(segment: str) -> bool:
    """Whether it looks drawn by a machine, unlike `manylinux_2_28_x86_64` or `nightly-cu128`."""
    runs = re.findall(r"[^\W_]{12,}", segment)
    many_capitals = len(re.findall(r"[a-z\d][A-Z]", segment)) > 3
    return many_capitals or bool(_UUID.search(segment)) or any(not run.isalpha() for run in runs)


def learn(words: Iterable[str]) -> None:
    """Notes the secrets of a command line and the environment, to mask them anywhere."""
    logins, alone = set(), {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for value in (*words, *os.environ.values()):
        for address in _ADDRESS.findall(value):
            alone.update(() if address.startswith("/") else _PATH_TOKEN.findall(address))
        # A proxy is often written without a scheme.
        for address in value.split("://")[1:] or [value]:
            login = _split(address)[0]
            user, colon, password = login.partition(":")
            if colon and not re.search(r"\s", user):
                logins |= {f"{login}@", f"{unquote(login)}@"}
                alone |= {password, unquote(password)}
    _known[:] = sorted(logins.union(filter(_is_distinct, alone)), key=len, reverse=True)


def _is_distinct(secret: str) -> bool:
    """A short password that is a plain word or a number may also be a file's name or version."""
    plain = re.fullmatch(r"[a-z_-]{,15}|[\d.]{,15}", secret)
    return len(secret) >= 8 and not plain


learn(sys.argv)
