"""`keel audit`: says on which torch releases an artifact loads, without running it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import reports, settings
from ..artifacts import reader
from ..errors import InputError, KeelError
from ..finding_codes import CODES
from ..progress import say
from ..terminal import plain
from ..toml_file import suggest
from . import report, rules
from .subject import Setting, Subject


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="+",
        type=Path,
        metavar="ARTIFACT",
        help="a wheel, a conda package, a folder or a shared library",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the grid")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the JSON")
    parser.add_argument(
        "--waive",
        action="append",
        default=[],
        metavar="CODE",
        help="don't fail on findings with this code (adds to [tool.keel] waive)",
    )


def run(arguments: argparse.Namespace) -> int:
    for code in arguments.waive:
        if code not in CODES:
            raise InputError(f"--waive: no finding has the code {code!r}. {suggest(code, CODES)}")
    reports.check({"--report": arguments.report}, arguments.artifacts)
    project = settings.here()
    artifacts, unreadable = [], {}
    for path in arguments.artifacts:
        try:
            artifacts.append(reader.read(path))
        except InputError as error:
            print(f"keel: error: {error}", file=sys.stderr)
            unreadable[str(path)] = str(error)
    results = {}
    for artifact in artifacts:
        subject = Subject(artifact, artifacts)
        waived = project.waive if project and project.owns(artifact.name) else ()
        results[subject] = rules.apply(subject, [*waived, *arguments.waive])
    as_json = reports.as_json(report.as_json(results, unreadable))
    try:
        if arguments.report:
            reports.write(arguments.report, as_json)
    finally:
        if arguments.json:
            print(as_json, end="", flush=True)
        else:
            report.show(results)
    if unreadable:
        return InputError.exit_status
    return int(any(finding.fails for findings in results.values() for finding in findings))


def check_built(files: Sequence[Path], waived: Sequence[str], where: str = "[tool.keel]") -> None:
    """For `keel build`: reports findings as progress, and raises KeelError on an unwaived error.

    Name a build's files together, so that a backend inherits the torch range of its base package.
    """
    try:
        artifacts = [reader.read(file) for file in files]
    except InputError as error:
        raise KeelError(str(error)) from error
    failed = []
    for artifact in artifacts:
        findings = rules.apply(Subject(artifact, artifacts, Setting(every_library=True)), waived)
        for finding in findings:
            say(plain(f"{artifact.path.name}: {report.label(finding)}: {finding.message}"))
        failed += [finding.code for finding in findings if finding.fails]
    if failed:
        raise KeelError(
            f"the audit found {', '.join(dict.fromkeys(failed))}. Fix what it says above, or list "
            f"the code in `waive` under {where}."
        )
