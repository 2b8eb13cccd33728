"""`keel new`. The template is a working project called keel-template, and is only renamed."""

import argparse
import keyword
import re
import shlex
import sys
import tempfile
from pathlib import Path

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from .. import resources
from ..errors import InputError
from ..progress import say

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
# The template's, which grants nothing.
_NO_LICENCE = "LicenseRef-Proprietary"
# Python packages that the project imports, or may be installed beside.
_TAKEN = {"torch", "torchgen", "functorch", "torchkeel", "torchkeel_kit", "numpy", "pytest"}
# Those that torch registers operators in, at import or later. A test holds it to torch's own list.
_NAMESPACES = Path(__file__).with_name("torch_namespaces.txt")
# Files of the template that have their one source elsewhere in the kit.
_BORROWED = {
    ".github/workflows/keel.yml": resources.WORKFLOW,
    "recipe/conda_build_config.yaml": resources.CONDA_CONFIG,
    "cuda/recipe/conda_build_config.yaml": resources.CONDA_CONFIG,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="NAME", help="the project's name, or a path that ends in it"
    )
    parser.add_argument(
        "--license",
        default=_NO_LICENCE,
        metavar="SPDX",
        help=f"such as MIT; default: {_NO_LICENCE}",
    )


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.resolve()
    package = _package(folder.name)
    try:
        licence = canonicalize_license_expression(arguments.license)
    except InvalidLicenseExpression as error:
        raise InputError(f"--license: {error}. Give an SPDX name, such as Apache-2.0.") from error
    if folder.exists() and not (folder.is_dir() and {p.name for p in folder.iterdir()} <= {".git"}):
        raise InputError(f"{arguments.folder} exists and is not empty. Choose another name.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".keel-", dir=folder.parent) as draft:
        _write(Path(draft), package, licence)
        folder.mkdir(exist_ok=True)
        for path in Path(draft).iterdir():
            path.rename(folder / path.name)
    say(f"next: cd {shlex.quote(str(arguments.folder))} && keel build && keel matrix dist/*.whl")
    print(arguments.folder)
    return 0


def _package(name: str) -> str:
    """The name to import, and of the operators' namespace."""
    if not _NAME.fullmatch(name.lower()):
        raise InputError(
            f"{name!r} can't name a package. Use letters a to z and digits, with single - or _ "
            "between them, and start with a letter, as in my-kernels."
        )
    package = name.lower().replace("-", "_")
    taken = {*sys.stdlib_module_names, *_TAKEN, *_NAMESPACES.read_text("utf-8").split()}
    if keyword.iskeyword(package) or package in taken:
        raise InputError(f"Python or torch uses the name {package!r}. Try {name}-kernels.")
    return package


def _write(folder: Path, package: str, licence: str) -> None:
    names = {
        _NO_LICENCE: licence,
        "keel_template": package,
        "keel-template": package.replace("_", "-"),
    }

    def renamed(text: str) -> str:
        return re.sub("|".join(names), lambda match: names[match[0]], text)

    own = {
        path.relative_to(resources.TEMPLATE).as_posix(): path
        for path in resources.TEMPLATE.rglob("*")
        # An installer may have compiled the template's Python.
        if path.is_file() and path.suffix != ".pyc"
    }
    for name, source in {**own, **_BORROWED}.items():
        target = folder / renamed(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(renamed(source.read_text("utf-8")), "utf-8")
    # A wheel can't hold a link, so the template doesn't.
    (folder / "cuda" / "version.py").symlink_to(f"../src/{package}/_version.py")
