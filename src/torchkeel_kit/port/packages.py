"""Makes a port's wheel from the package's own, and its conda package from that."""

import email
import email.policy
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from email.message import Message
from pathlib import Path

from auditwheel.tools import zip2dir
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from .. import toolchains
from ..artifacts import declared
from ..build import conda_package, finish, process, repair, symbols
from ..build.job import Job
from .toolchain import OLDEST_PYTHON, OLDEST_TORCH, Toolchain

_POLICY = email.policy.EmailPolicy(utf8=True, max_line_length=0, refold_source="none")
_PYTHON = ".".join(map(str, OLDEST_PYTHON))


def metadata(wheel: Path) -> Message:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        return email.message_from_string(archive.read(name).decode(), policy=_POLICY)


def _as_port(fields: Message, backend: str) -> None:
    fields.replace_header("Version", f"{Version(fields['Version']).public}+keel.{backend}")
    needs = [str(line) for line in fields.get_all("Requires-Dist", [])]
    pythons = SpecifierSet(fields.get("Requires-Python", "")) & f">={_PYTHON}"
    del fields["Requires-Dist"], fields["Requires-Python"]
    fields["Requires-Python"] = str(pythons)
    fields["Requires-Dist"] = f"torch>={OLDEST_TORCH}"
    for line in needs:
        if canonicalize_name(Requirement(line).name) != "torch":
            fields["Requires-Dist"] = line


def wheel(own: Path, libraries: Mapping[str, Path], tools: Toolchain, scratch: Path) -> Path:
    """It is yet to be finished."""
    tree, fields = scratch / "tree", metadata(own)
    with zipfile.ZipFile(own) as archive:
        for member in archive.infolist():
            executable = member.external_attr >> 16 & 0o100
            Path(archive.extract(member, tree)).chmod(0o755 if executable else 0o644)
    for place, library in libraries.items():
        (tree / place).unlink(missing_ok=True)
        target = tree / re.sub(r"\.cpython-[\w-]+\.so$", ".abi3.so", place)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, target)
        target.chmod(0o755)
    _as_port(fields, tools.backend.name)
    stem = f"{canonicalize_name(fields['Name']).replace('-', '_')}-{fields['Version']}"
    info = next(tree.glob("*.dist-info")).rename(tree / f"{stem}.dist-info")
    for data in tree.glob("*.data"):
        data.rename(tree / f"{stem}.data")
    (info / "METADATA").write_text(fields.as_string(), "utf-8")
    tag = f"cp{_PYTHON.replace('.', '')}-abi3-linux_{tools.architecture}"
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: keel port\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    return finish.pack(tree, scratch / "raw" / f"{stem}-{tag}.whl", zlib.Z_NO_COMPRESSION)


def _finding_the_host(raw: Path, tools: Toolchain, scratch: Path) -> Path:
    """With an RPATH from each library to the `lib` of the conda environment that it goes into."""
    zip2dir(raw, tree := scratch / "for-conda")
    for library in symbols.libraries(tree):
        up = "/.." * (len(library.relative_to(tree).parts) + 1)
        command = ["patchelf", "--add-rpath", f"$ORIGIN{up}", library]
        process.run(command, f"setting the RPATH of {library.name}", tools.variables())
    patched = finish.pack(tree, scratch / "patched" / raw.name, zlib.Z_NO_COMPRESSION)
    repair.check_device_code(raw, patched)
    return patched


def for_conda(lines: Iterable[str], names: Mapping[str, str]) -> Iterator[str]:
    """Requirements under their conda names, which are their own unless `names` says."""
    renamed = {"torch": "pytorch"} | {canonicalize_name(old): new for old, new in names.items()}
    for needed in filter(declared.applies, map(Requirement, lines)):
        own = canonicalize_name(needed.name)
        if name := renamed.get(own, own):
            yield f"{name} {needed.specifier}".replace("===", "==").strip()


def conda(ported: Path, tools: Toolchain, names: Mapping[str, str], scratch: Path) -> list[Path]:
    """From the unfinished wheel. They too are yet to be finished."""
    if tools.host:
        ported = _finding_the_host(ported, tools, scratch)
    fields = metadata(ported)
    (recipe := scratch / "project" / "recipe").mkdir(parents=True)
    shutil.copyfile(ported, recipe / ported.name)
    with zipfile.ZipFile(ported) as archive:
        entry_points = [n for n in archive.namelist() if n.endswith(".dist-info/entry_points.txt")]
        listed = "".join(archive.read(name).decode() for name in entry_points)
    scripts = re.search(r"\[console_scripts\]([^[]*)", listed)
    needs = for_conda(fields.get_all("Requires-Dist", []), names)
    settings = {
        "package": {"name": canonicalize_name(fields["Name"]), "version": str(fields["Version"])},
        "build": {
            "string": "abi3_0",
            "script": '"$PYTHON" -m pip install --no-deps --no-compile "$RECIPE_DIR"/*.whl',
            "entry_points": [*filter(None, map(str.strip, scripts[1].splitlines()))]
            if scripts
            else [],
            "python_version_independent": True,
            "ignore_run_exports": ["python", "python_abi"],
            "binary_relocation": False,
            "include_recipe": False,
            "missing_dso_whitelist": ["*"],
        },
        "requirements": {
            "host": ["python", "pip"],
            "run": [
                f"python {fields['Requires-Python']}",
                f"__glibc >={toolchains.glibc()}",
                *needs,
            ],
        },
        "about": {
            "summary": str(fields.get("Summary", "")),
            "license": str(fields.get("License-Expression") or fields.get("License", ""))[:100],
        },
    }
    # conda-build reads the file as a template, with selectors in comments. The package's words
    # stay text.
    text = re.sub(r'"(?:[^"\\]|\\.)*"', _escaped, json.dumps(settings, indent=1))
    (recipe / "meta.yaml").write_text(text)
    job = Job(recipe.parent, recipe.parent, tools.backend, tools.architecture, recipe=recipe)
    return conda_package.run_recipe(
        replace(job, host_requires=tools.host_requires or None), scratch
    )


def _escaped(string: re.Match[str]) -> str:
    return re.sub(r"[{}#\[\]]", lambda sign: f"\\u{ord(sign[0]):04x}", string[0])
