"""Finds the imports that would break when a package is loaded under another name."""

import ast
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path


def absolute(package: Path, names: Collection[str]) -> Iterator[str]:
    """`FILE:LINE` of each statement in `package` that imports one of these top-level names."""
    for path in sorted(package.rglob("*.py")):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError, RecursionError):  # It may be for a later Python.
            continue
        lines = {line for line, name in _imported(tree) if name.partition(".")[0] in names}
        yield from (f"{path.relative_to(package.parent)}:{line}" for line in sorted(lines))


def _imported(tree: ast.AST) -> Iterator[tuple[int, str]]:
    nodes = [tree]
    for node in nodes:  # It grows as we go.
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.lineno, node.module
        elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            nodes += node.orelse
        else:
            nodes += ast.iter_child_nodes(node)
