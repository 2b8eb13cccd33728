"""`keel matrix`: installs artifacts beside each torch release, and runs them there."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from .. import releases, reports, settings
from ..artifacts import reader
from ..artifacts.model import Artifact
from ..errors import InputError
from ..progress import say
from ..settings import Settings
from ..terminal import plain
from . import plan, report, runner
from .plan import Job, Skip
from .process import SetupError
from .results import Cell, Status
from .runner import Test
from .setup import Sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifacts", nargs="+", type=Path, metavar="ARTIFACT", help="a wheel or conda package")
    add(
        "--torch",
        default="oldest,newest",
        metavar="RELEASES",
        help="all, oldest, newest, latest or releases such as 2.10 (default: %(default)s)",
    )
    add(
        "--source",
        choices=(plan.PYPI, plan.CONDA_FORGE),
        help="where torch comes from (default: pypi for wheels, conda-forge for conda packages)",
    )
    add("--index", metavar="URL", help="an index to search before PyPI, such as one of CPU builds")
    add(
        "--torch-build",
        default="cpu*",
        metavar="PATTERN",
        help="which of conda-forge's builds of torch to use (default: %(default)s)",
    )
    add("--test", metavar="COMMAND", help="a shell command (default: [tool.keel] test-command)")
    add(
        "--test-requires",
        action="append",
        metavar="REQUIREMENT",
        help="a package that the command needs (default: [tool.keel] test-requires)",
    )
    add(
        "--timeout",
        type=int,
        default=1800,
        metavar="SECONDS",
        help="the limit for each step (default: %(default)s)",
    )
    add(
        "--disk-budget",
        type=float,
        default=40,
        metavar="GB",
        help="how much of torch environments to keep (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON instead of the grid")
    add("--report", type=Path, metavar="FILE", help="also write the JSON, as `keel index` reads it")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")


def run(arguments: argparse.Namespace) -> int:
    words = plan.parse_releases(arguments.torch)
    if not 0 < arguments.timeout < 10**7 or not arguments.disk_budget >= 0:
        raise InputError("--timeout must be from 1 to 9999999, and --disk-budget at least 0.")
    reports.check({"--report": arguments.report, "--junit": arguments.junit}, arguments.artifacts)
    paths = {path.resolve(): path for path in arguments.artifacts}.values()
    artifacts = [reader.read(path) for path in paths]
    project = settings.here()
    if arguments.index and Path(arguments.index).is_dir():
        arguments.index = Path(arguments.index).absolute().as_uri()
    work = [item for group in plan.groups(artifacts) for item in _plan(group, words, arguments)]
    jobs = [item for item in work if isinstance(item, Job)]
    cells = [item for item in work if isinstance(item, Cell)]
    sources = Sources(arguments.index, arguments.torch_build, arguments.disk_budget * 1e9)
    for number, job in enumerate(jobs, 1):
        names = " + ".join(artifact.name for artifact in job.artifacts)
        torch = f"torch {job.torch.version}" if job.torch else "no torch"
        say(plain(f"[{number}/{len(jobs)}] {names} on {job.source}, {torch}, Python {job.python}"))
        test = _test(job, jobs, arguments, project)
        done = runner.run(job, test, sources, arguments.timeout)
        say(f"[{number}/{len(jobs)}] {', '.join(cell.status.value for cell in done)}")
        cells += done
    as_json = reports.as_json(report.as_json(artifacts, cells))
    try:
        if arguments.report:
            reports.write(arguments.report, as_json)
        if arguments.junit:
            reports.write(arguments.junit, report.as_junit(artifacts, cells))
    finally:  # A full disk must not cost the results of a long run.
        if arguments.json:
            print(as_json, end="", flush=True)
        else:
            report.show(artifacts, cells)
    return _exit_status(cells, words)


def _plan(
    group: list[Artifact], words: Sequence[str], arguments: argparse.Namespace
) -> list[Job | Cell]:
    is_conda = group[0].format == "conda"
    if is_conda and arguments.source == plan.PYPI:
        raise InputError(f"{group[0].path} can't go beside PyPI's torch. Leave out --source.")
    source = plan.CONDA_FORGE if is_conda else arguments.source or plan.PYPI
    try:
        planned = plan.for_group(group, words, source, arguments.torch_build, arguments.index)
    except SetupError as error:
        return [Cell(artifact, source, None, Status.SETUP_ERROR, str(error)) for artifact in group]
    return [
        Cell(item.artifact, source, item.minor, Status.SKIPPED, item.reason)
        if isinstance(item, Skip)
        else item
        for item in planned
    ]


def _test(
    job: Job, jobs: Sequence[Job], arguments: argparse.Namespace, project: Settings | None
) -> Test:
    """The caller's command, or else the project's for its own artifacts."""
    command = arguments.test
    if job.torch is None and (command is None or any(other.torch for other in jobs)):
        return Test()
    if command is None and project and project.test_command:
        if any(project.owns(artifact.name) for artifact in job.artifacts):
            command = project.test_command
        else:
            say(f"not running the tests of {project.name} on another project's artifact")
    if not command:
        return Test()
    command = command.replace("{project}", shlex.quote(str(Path.cwd())))
    return Test(
        command, tuple(arguments.test_requires or (project.test_requires if project else ()))
    )


def _exit_status(cells: Sequence[Cell], words: Sequence[str]) -> int:
    if any(cell.status.is_fault for cell in cells):
        return 1
    if any(cell.status is Status.SETUP_ERROR for cell in cells):
        return 2
    wanted = {releases.minor_of(word) for word in words if word[0].isdigit()}
    ran = [cell for cell in cells if cell.status is not Status.SKIPPED]
    untried = wanted & {cell.minor for cell in cells} - {cell.minor for cell in ran}
    if untried or not ran:
        beside = (
            f" beside torch {', '.join(sorted(untried, key=releases.order))}" if untried else ""
        )
        raise InputError(f"nothing could be run{beside}. The skipped cells say why.")
    return 0
