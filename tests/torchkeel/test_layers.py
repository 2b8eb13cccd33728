"""Imports go one way: public modules, then `_ops`, then `_core`."""

import ast
import graphlib
from pathlib import Path

import torchkeel

ROOT = Path(torchkeel.__file__).parent
MODULES = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = *module[: -node.level], *filter(None, (node.module or "").split("."))
            for alias in node.names:
                candidates = (*base, alias.name), (*base, alias.name, "__init__"), base
                yield next(m for m in (*candidates, (*base, "__init__")) if m in MODULES)


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


def test_there_is_no_circle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(MODULES) > 20


def test_no_layer_imports_one_above_it():
    def layer(module):
        if module[0] == "_ops" and module[-1] != "cases":  # selftest's cases call what users do
            return 1
        return 0 if module[0] in ("_core", "_loader", "_version") else 2

    assert not [(a, b) for a in IMPORTS for b in IMPORTS[a] if layer(b) > layer(a)]


def test_no_family_imports_another():
    inside = [module for module in MODULES if module[0] == "_ops" and len(module) > 2]
    assert not [(a, b) for a in inside for b in IMPORTS[a] if b in inside and b[1] != a[1]]
