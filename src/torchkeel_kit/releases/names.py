"""Internal: the modules of torch's Python package, and the names that each defines.

They are read from its source, so a name that C++ or a loop adds is unknown, and never absent.
The table holds `MODULE`, `MODULE:NAME`, and `MODULE:*` for a module that makes names as it runs.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from . import exports

TABLE = "torch-python"
_MAKES_NAMES = re.compile(
    rb"import \*|^def __getattr__|globals\(\)|locals\(\)|sys\.modules|^\s+global ", re.MULTILINE
)
_TENSOR = "torch.Tensor"


def has(minor: str, module: str, name: str | None = None) -> bool | None:
    """Whether the release has the module, or the name in it. None if its source doesn't tell."""
    minors_with = exports.table(TABLE).minors_with
    entries = [module] if name is None else [f"{module}:{name}", f"{module}.{name}"]
    found = frozenset().union(*map(minors_with, entries))
    if minor in found:
        return True
    if not found or minor not in minors_with("torch") or module == _TENSOR:
        return None
    if name is not None and minor in minors_with(module):
        return None if minor in minors_with(f"{module}:*") else False
    # The nearest package that is there may put modules in sys.modules.
    while (module := module.rpartition(".")[0]) and minor not in minors_with(module):
        pass
    return None if module != "torch" and minor in minors_with(f"{module}:*modules") else False


def of_package(site: Path) -> set[str]:
    """The table's entries for the torch in this site-packages."""
    found: set[str] = set()
    for path in (site / "torch").rglob("*.py"):
        parts = path.relative_to(site).with_suffix("").parts
        module, source = ".".join(parts).removesuffix(".__init__"), path.read_bytes()
        if module.startswith("torch.testing._internal.") or not module.isascii() or " " in module:
            continue
        found.update(".".join(parts[:end]) for end in range(1, len(parts)))
        found.add(module)
        try:
            body = ast.parse(source).body
        except SyntaxError:  # It is for a later Python than this one.
            found.add(f"{module}:*")
            continue
        found.update(f"{module}:{name}" for name in defined(body))
        if _MAKES_NAMES.search(source):
            found.add(f"{module}:*")
        if b"sys.modules[" in source:
            found.add(f"{module}:*modules")
        for node in body if module == "torch._tensor" else ():
            if isinstance(node, ast.ClassDef) and node.name == "Tensor":
                found.update(f"{_TENSOR}:{name}" for name in defined(node.body))
    return found


def defined(body: list[ast.stmt], *, standard: bool = False) -> Iterator[str]:
    """With `standard`, also what it imports from the standard library, which doubles the table."""
    pending: list[ast.AST] = [*body]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
                is_relative = isinstance(node, ast.ImportFrom) and node.level
                is_standard = source.partition(".")[0] in sys.stdlib_module_names
                if standard or is_relative or not is_standard:
                    yield (alias.asname or alias.name).partition(".")[0]
        elif not isinstance(node, ast.Call | ast.Dict):
            pending += ast.iter_child_nodes(node)
