"""Imports go one way: from the commands to what they share."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections import defaultdict

import pytest
from packaging.requirements import Requirement

from projects import REPOSITORY
from torchkeel_kit import resources, toml_file
from torchkeel_kit.cli import COMMANDS

# Receipts and the cache are shared, and have a command besides. CMake calls `configure` as keel
# calls a command.
ON_TOP = {*COMMANDS, "cli", "configure", "learning", "__main__"} - {"cache", "receipt"}
# Programs that have the place of a command, in another's folder.
PROGRAMS = {
    "build/hooks.py": "hooks",
    "releases/__main__.py": "record",
    "releases/learning.py": "learning",
}
# The only uses of one command by another.
USES = {
    "__main__": {"cli"},
    "audit": {"learning"},
    "build": {"audit"},
    "develop": {"audit", "build"},
    "index": {"audit", "matrix"},
    "port": {"audit", "build"},
    "hooks": {"audit", "build", "cli"},
    "learning": {"matrix"},
    "record": {"cli", "learning", "matrix"},
}


def imported(path):
    """The top names of the kit that a file imports, anywhere in it."""
    package = ".".join(path.relative_to(resources.PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = ""
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}".lstrip(".").split(".") for alias in node.names)
            for name in names:
                if name[0] == "torchkeel_kit" and name[1:]:
                    yield PROGRAMS.get(f"{'/'.join(name[1:3])}.py", name[1])


@pytest.fixture(scope="module")
def graph():
    found = defaultdict(set)
    for path in resources.PACKAGE.rglob("*.py"):
        place = path.relative_to(resources.PACKAGE)
        own = PROGRAMS.get(place.as_posix(), place.parts[0].removesuffix(".py"))
        found[own] |= {*imported(path)} - {own}
    assert {"backends", "audit"} <= found["build"]
    return found


def test_what_is_shared_imports_no_command(graph):
    upwards = {name: (uses & ON_TOP) - USES.get(name, set()) for name, uses in graph.items()}
    assert {name: uses for name, uses in upwards.items() if uses} == {}


def test_there_is_no_circle(graph):
    order = [*graphlib.TopologicalSorter(graph).static_order()]
    assert order.index("toolchains") < order.index("backends") < order.index("receipt")


def test_what_goes_into_packages_imports_nothing_of_the_kit(graph):
    assert graph["runtime"] == set()


def test_the_configure_step_imports_only_what_each_build_requires():
    code = """if True:
        import importlib.metadata, sys
        before = {*sys.modules}
        import torchkeel_kit.configure.plan
        owners = importlib.metadata.packages_distributions()
        print(*(d for name in {*sys.modules} - before for d in owners.get(name, ())))
    """
    used = {*subprocess.check_output([sys.executable, "-c", code], text=True).split()}
    # msgspec and filelock take typing_extensions only if it happens to be there.
    used -= {"torchkeel-kit", "typing_extensions"}
    assert "msgspec" in used
    for project in (".", "wheels/cuda", "wheels/rocm", "wheels/xpu"):
        build = toml_file.read(REPOSITORY / project / "pyproject.toml").table("build-system")
        assert used <= {Requirement(line).name for line in build.words("requires")}, project
