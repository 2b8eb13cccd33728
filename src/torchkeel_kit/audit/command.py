"""`keel audit`: says on which torch releases an artifact loads, without running it."""

import argparse
import functools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from .. import releases, reports, settings, terminal
from ..artifacts import reader
from ..artifacts.model import Artifact
from ..errors import InputError, KeelError
from ..finding_codes import CODES
from ..progress import say
from ..terminal import plain
from ..toml_file import suggest
from . import report, rules, targets
from .dependencies.following import Reading
from .subject import Setting, Subject

_FILE = re.compile(r"/|\.(whl|conda|bz2|gz|zip|so(\.\d+)*)$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "artifacts",
        nargs="*",
        metavar="ARTIFACT",
        help="a wheel, a conda package, a folder, a shared library, or NAME==VERSION on your index",
    )
    add(
        "--env",
        nargs="?",
        const="",
        metavar="PYTHON|PREFIX",
        help="audit all that a venv or conda environment has (default: the active one)",
    )
    add(
        "--torch",
        metavar="RELEASES",
        help="only these releases, such as 2.12,2.16; with --env, the one to upgrade to",
    )
    add("--python", metavar="3.X", help="the Python to fetch wheels for (default: keel's own)")
    add("--deps", action="store_true", help="also fetch the dependencies of files, as for names")
    add("--learn", metavar="RELEASE", help="measure a torch release that is newer than keel")
    add("--json", action="store_true", help="print JSON instead of the grid")
    add("--report", type=Path, metavar="FILE", help="also write the JSON")
    add(
        "--waive",
        action="append",
        default=[],
        metavar="CODE",
        help="don't fail on findings with this code (adds to [tool.keel] waive)",
    )


def run(arguments: argparse.Namespace) -> int:
    asked = [bool(arguments.artifacts), arguments.env is not None, arguments.learn is not None]
    if sum(asked) != 1:
        raise InputError("name artifacts to audit, or give --env, or give --learn: one of these.")
    if arguments.learn is not None:
        from ..releases import learning  # This and the next two import much that files don't need.

        terminal.line(f"keel now knows torch {learning.learn(arguments.learn)}.")
        return 0
    for code in arguments.waive:
        if code not in CODES:
            raise InputError(f"--waive: no finding has the code {code!r}. {suggest(code, CODES)}")
    if arguments.python and not re.fullmatch(r"3\.\d\d?", arguments.python):
        raise InputError(f"--python: {arguments.python!r} is no Python release. Write it as 3.12.")
    minors = _minors(arguments.torch)
    reports.check({"--report": arguments.report}, map(Path, arguments.artifacts))
    offline = None
    if arguments.env is not None:
        from .environment import survey

        found = survey.of(arguments.env, minors, arguments.waive)
        results, unreadable, show = found.results, found.unreadable, found.show
        offline = found.offline
    else:
        results, unreadable = _of_artifacts(arguments, minors)
        show = functools.partial(report.show, results, minors)
    as_json = reports.as_json(report.as_json(results, unreadable, minors))
    try:
        if arguments.report:
            reports.write(arguments.report, as_json)
    finally:
        if arguments.json:
            print(as_json, end="", flush=True)
        else:
            show()
    if offline:
        raise InputError(f"the verdicts stand, but no later release was looked for: {offline}")
    if unreadable:
        return InputError.exit_status if arguments.artifacts else KeelError.exit_status
    return int(any(finding.fails for findings in results.values() for finding in findings))


def _minors(words: str | None) -> list[str]:
    known, found = releases.minors(), set()
    named = {"all": known, "oldest": known[:1], "newest": known[-1:]}
    for word in map(str.strip, words.split(",")) if words is not None else ():
        if word not in named and not re.fullmatch(r"\d+\.\d+(\.\d+)?", word):
            raise InputError(f"--torch: {word!r} is not a release. Write it as in 2.12,2.16.")
        found.update(named.get(word) or [releases.release(releases.minor_of(word)).minor])
    return sorted(found, key=releases.order)


def _requirement(word: str) -> Requirement | None:
    """None for a file, or for what is meant as one."""
    if os.path.lexists(word) or _FILE.search(word):
        return None
    try:
        wanted = Requirement(word)
    except InvalidRequirement:
        return None
    return None if wanted.url else wanted


def _of_artifacts(
    arguments: argparse.Namespace, minors: list[str]
) -> tuple[report.Results, dict[str, str]]:
    project = settings.here()
    wanted = {word: _requirement(word) for word in arguments.artifacts}
    index = None
    if arguments.deps or any(wanted.values()):
        from .fetching import Index

        index = Index(arguments.python)
    artifacts: list[Artifact] = []
    unreadable = {}
    for word in arguments.artifacts:
        try:
            name = wanted[word]
            artifacts.append(index.wheel(name) if index and name else reader.read(Path(word)))
        except InputError as error:
            print(f"keel: error: {error}", file=sys.stderr)
            unreadable[word if wanted[word] else str(Path(word))] = str(error)
    results, reading = {}, Reading()
    for artifact in artifacts:
        known = targets.known_for(artifact)
        if arguments.python:
            known = [replace(target, pythons=(arguments.python,)) for target in known]
        setting = Setting(known, asked=minors)
        if index and (artifact.by_name or arguments.deps) and artifact.format != "conda":
            from .dependencies.on_index import OnIndex

            imports = functools.partial(
                reading.verdict, OnIndex(index, artifact, artifacts, setting)
            )
            setting = replace(
                setting, suppliers=index.suppliers(artifact, artifacts), imports=imports
            )
        subject = Subject(artifact, artifacts, setting)
        waived = project.waive if project and project.owns(artifact.name) else ()
        results[subject] = rules.apply(subject, [*waived, *arguments.waive])
    return results, unreadable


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
