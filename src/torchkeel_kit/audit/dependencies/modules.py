"""Which package holds a module, and whether the module has a name."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from ...releases import names
from ..importing.package import Package

_T = TypeVar("_T")
_MODULE = re.compile(
    r"(?:[^/]+\.data/(?:pure|plat)lib/|(?:lib/python[\d.]+t?/)?site-packages/)?"
    r"([\w/]+?)(?:/__init__)?(?:\.pyc?|(?:\.[\w-]+)?\.so)"
)
_MAKES_MODULES = re.compile(rb"sys\.modules|meta_path|__path__|declare_namespace")
# A module that hands its own name to a function may have that function fill it.
_MAKES_NAMES = re.compile(
    rb"import \*|__getattr__|__dict__|sys\.modules|\b(globals|locals|vars|exec|setattr)\("
    rb"|\bglobal(_enum| )|(?<!getLogger\()(?<![.\w])__name__\s*[,)]"
)


def among(paths: Iterable[str]) -> Iterator[str]:
    """The dotted names of the modules among a package's files."""
    return (found[1].replace("/", ".") for found in map(_MODULE.fullmatch, paths) if found)


def lineage(module: str) -> list[str]:
    """The module, and then each package around it."""
    return [module.rsplit(".", cut)[0] for cut in range(min(module.count("."), 32) + 1)]


def holder(holders: Mapping[str, _T], module: str) -> _T | None:
    """That of the module or, failing that, of the nearest package around it."""
    return next((holders[name] for name in lineage(module) if name in holders), None)


def lacks_module(package: Package, module: str) -> bool:
    """Whether it surely does. An extension or some code around the module could make it."""
    around = [name for name in lineage(module) if package.has(name)]
    folder = f"{module.replace('.', '/')}/"
    if module in around or not around or any(name in package.extensions for name in around):
        return False
    sources = [package.read(name) for name in around]
    # An empty package is often shared with others, which bring their own modules.
    if not sources[0] or any(text is None or _MAKES_MODULES.search(text) for text in sources):
        return False
    return not any(folder in path for path in package.artifact.files)


def names_in(package: Package, module: str) -> frozenset[str] | None:
    """None unless its source shows them all."""
    is_source = module in package.modules and module not in package.extensions
    source = package.read(module) if is_source else None
    if not source or _MAKES_NAMES.search(source):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(names.defined(ast.parse(source).body, standard=True))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
