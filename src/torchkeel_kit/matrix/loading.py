"""Loads an installed artifact's libraries, and imports its packages."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..artifacts import layout, sonames
from ..artifacts.model import Artifact, Binary
from ..masking import mask
from . import isolation, process
from .results import Status, Step, step_of
from .setup import Environment

_PROBE = Path(__file__).with_name("probe.py")
_MODULE = re.compile(r"((?:\w+/)*\w+)/__init__\.py|(\w+)\.py")
_NOT_THE_PRODUCT = {"test", "tests", "docs", "examples", "benchmarks", "setup", "conftest"}
_MISSING = re.compile(r"([^\s:/]+): cannot open shared object file")
_NEVER_EXCUSED = (Status.CRASHED, Status.TIMEOUT)


def bare_extensions(artifact: Artifact) -> Iterator[str]:
    """Its compiled modules outside any package, which have no Python to import torch for them."""
    for library in artifact.libraries:
        path = layout.in_site_packages(artifact, library.path) or "/"
        name = path.partition(".")[0]
        if "/" not in path and f"PyInit_{name}" in library.elf.exports:
            yield name


def modules(artifact: Artifact) -> list[str]:
    """Its outermost packages and modules."""
    paths = [layout.in_site_packages(artifact, path) or "" for path in artifact.files]
    matches = filter(None, map(_MODULE.fullmatch, paths))
    found = {(match[1] or match[2]).replace("/", ".") for match in matches}
    found.update(bare_extensions(artifact))
    outermost = {
        name
        for name in found
        if not any(name[: dot.start()] in found for dot in re.finditer(r"\.", name))
    }
    product = {name for name in outermost if name.partition(".")[0] not in _NOT_THE_PRODUCT}
    return sorted(product or outermost)


def _installed(artifact: Artifact, library: Binary, environment: Environment) -> str:
    if inside := layout.in_site_packages(artifact, library.path):
        return str(environment.site_packages / inside)
    path = re.sub(r"^[^/]+\.data/scripts/", "bin/", library.path)
    return str(environment.prefix / re.sub(r"^[^/]+\.data/data/", "", path))


def load(
    artifact: Artifact,
    beside: Sequence[Artifact],
    environment: Environment,
    folder: Path,
    seconds: int,
) -> tuple[list[Step], list[str]]:
    """A step for each library that the package would load, and the GPUs that torch can use."""
    libraries = layout.Layout(artifact, beside)
    units = libraries.units()
    paths = {
        library: _installed(owner, library, environment)
        for owner in (artifact, *beside)
        for library in owner.libraries
    }

    def attempts(library: Binary) -> list[list[tuple[str, bool]]]:
        """By itself and, failing that, after the siblings that it may rely on."""
        ordered = [
            (paths[other], other is not library and other is top)
            for top in (*libraries.lenders(library), library)
            for other in libraries.closure(top)
        ]
        return [ordered[-1:], ordered] if len(ordered) > 1 else [ordered]

    exchange = folder / "probe.json"
    request = {
        "seconds": seconds,
        "import_first": [module for other in beside for module in modules(other)],
        "libraries": [attempts(library) for unit in units for library in unit],
    }
    exchange.write_text(json.dumps(request))
    finished = process.run(
        [environment.prefix / "bin" / "python", "-I", "-W", "ignore", _PROBE, exchange],
        seconds=seconds * (2 + sum(map(len, units))),
        variables=environment.variables,
        folder=folder,
    )
    answer = json.loads(exchange.read_text())
    if finished.status != 0 or "results" not in answer:
        stopped = dataclasses.replace(finished, status=1) if finished.status == 0 else finished
        return [step_of("import", "torch and the packages it depends on", stopped)], []
    results = iter(answer["results"])
    steps = [[_step(lib, next(results), environment.prefix) for lib in unit] for unit in units]
    return _weigh(steps), answer["gpus"]


def _step(library: Binary, result: dict[str, Any], prefix: Path) -> Step:
    output, status = mask(result["output"])[-8192:].replace(f"{prefix}/", ""), result["status"]
    if borrowed := isolation.from_host(result["answer"], prefix):
        output, status = f"it loads only by taking {borrowed[0]} from the host", 1
    return step_of("load", library.path, process.Finished(status, output, result["seconds"]))


def _weigh(units: list[list[Step]]) -> list[Step]:
    """Excuses what says nothing against the artifact.

    That is an alternative that fails while another loads, and a part that needs a library which is
    the host's to supply. If that part is all there is, only the GPU driver is excused.
    """
    anything_loads = any(step.status is Status.PASSED for unit in units for step in unit)
    weighed = []
    for unit in units:
        for index, step in enumerate(unit):
            missing = _MISSING.search(step.reason or "") if step.status is Status.FAILED else None
            if missing and not sonames.is_vendors(missing[1]):
                optional = anything_loads or len(unit) > 1 or sonames.DRIVER.match(missing[1])
                if optional:
                    reason = f"this host has no {missing[1]}"
                    unit[index] = dataclasses.replace(
                        step, status=Status.HOST_LIBRARY_ABSENT, reason=reason
                    )
        statuses = [step.status for step in unit]
        best = next((s for s in (Status.PASSED, Status.HOST_LIBRARY_ABSENT) if s in statuses), None)
        for step in unit:
            spare = best not in (None, step.status) and step.status not in _NEVER_EXCUSED
            weighed.append(dataclasses.replace(step, counts=not spare))
    return weighed
