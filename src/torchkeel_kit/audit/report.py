"""The audit's results for the terminal, and as JSON."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from .. import releases, terminal
from ..artifacts.model import Binary
from ..finding_codes import ERROR
from . import spans
from .findings import Finding
from .rules.platform import newest_versions
from .subject import Subject
from .targets import Target
from .verdicts import Verdict

SCHEMA = 1

_MARKS = {True: ("yes", "green"), False: ("NO", "bold red"), None: ("?", "yellow")}
_ABI = {True: "stable ABI", False: "unstable ABI", None: "links no torch"}


# For each subject, its findings.
Results = Mapping[Subject, Sequence[Finding]]


def as_json(
    results: Results, unreadable: Mapping[str, str], minors: Sequence[str] = ()
) -> dict[str, Any]:
    """With `minors`, the verdicts are on those releases alone."""
    return {
        "schema": SCHEMA,
        "artifacts": [
            _artifact(s, findings, _targets(s, minors)) for s, findings in results.items()
        ],
        "unreadable": [{"file": file, "error": error} for file, error in unreadable.items()],
    }


def _targets(subject: Subject, minors: Sequence[str]) -> list[Target]:
    """The installed torch comes last, since it outranks the facts on the same version."""
    installed = subject.setting.installed
    return [*(subject.targets[m] for m in minors or subject.targets), *filter(None, [installed])]


def _artifact(
    subject: Subject, findings: Sequence[Finding], targets: list[Target]
) -> dict[str, Any]:
    artifact = subject.artifact
    return {
        "file": artifact.label,
        "sha256": artifact.sha256,
        "stable_abi": subject.stable,
        "min_torch": subject.min_torch,
        "symbols_resolve_on": subject.resolves_on,
        "declared": [dependency.text for dependency in subject.declared],
        "range_to_declare": subject.range_to_declare,
        "torch": {target.version: _verdict(subject.verdict(target)) for target in targets},
        "libraries": [_library(subject, library, targets) for library in artifact.libraries],
        "findings": [asdict(finding) for finding in findings],
    }


def _verdict(verdict: Verdict) -> dict[str, Any]:
    return {"loads": verdict.loads, "reason": verdict.reason}


def _library(subject: Subject, library: Binary, targets: list[Target]) -> dict[str, Any]:
    use, verdicts = subject.uses[library], None
    if subject.is_top(library):
        verdicts = {t.version: _verdict(subject.of_library(library, t)) for t in targets}
    return {
        "path": library.path,
        "stable_abi": use.stable,
        "min_torch": use.min_torch,
        "gpu_targets": list(library.gpu_targets),
        "architecture": library.elf.architecture,
        "needs": newest_versions(library),
        "alternative": subject.is_alternative(library),
        "optional": library not in subject.needed,
        "torch": verdicts,
    }


def show(results: Results, minors: Sequence[str] = ()) -> None:
    minors = minors or releases.minors()
    for subject, findings in results.items():
        _show_one(subject, findings, minors)
        terminal.line()
    if len(results) > 1:
        rows = [
            [(_name(s), ""), *marks(s.verdicts[minor] for minor in minors), _tally(findings)]
            for s, findings in results.items()
        ]
        terminal.grid(["loads on torch", *minors, ""], rows)


def _name(subject: Subject) -> str:
    artifact = subject.artifact
    if not artifact.name:
        return str(artifact.path)
    return f"{artifact.name} {artifact.version} ({artifact.format})"


def marks(verdicts: Iterable[Verdict]) -> list[terminal.Styled]:
    return [_MARKS[verdict.loads] for verdict in verdicts]


def _tally(findings: Sequence[Finding]) -> terminal.Styled:
    errors = sum(finding.fails for finding in findings)
    return (f"{errors} error{'s' * (errors > 1)}", "bold red") if errors else ("", "")


def _show_one(subject: Subject, findings: Sequence[Finding], minors: Sequence[str]) -> None:
    facts = [_ABI[subject.stable] if subject.units else "no native library"]
    if subject.min_torch:
        facts.append(f"minimum torch {subject.min_torch}")
    if subject.declared:
        facts.append(f"declares {', '.join(dict.fromkeys(d.text for d in subject.declared))}")
    terminal.line((subject.artifact.label, "bold"), f": {'; '.join(facts)}")
    rows = [[("loads", "bold"), *marks(subject.verdicts[minor] for minor in minors), ("", "")]]
    if subject.declared:
        declared = subject.declared_minors
        cells = [("yes" if minor in declared else "-", "dim") for minor in minors]
        rows.append([("declared", "dim"), *cells, ("", "")])
    names = collections.Counter(library.name for library in subject.artifact.libraries)
    for library in subject.artifact.libraries:
        if subject.is_top(library) or library.gpu_targets:
            name = library.path.partition("/")[2] if names[library.name] > 1 else library.name
            cells = [("", "")] * len(minors)
            if subject.is_top(library):
                name += _role(subject, library)
                cells = marks(subject.of_library(library, subject.targets[m]) for m in minors)
            rows.append([(f"  {name}", ""), *cells, (" ".join(library.gpu_targets), "")])
    targets = "GPU targets" if any(row[-1][0] for row in rows) else ""
    if subject.units:
        terminal.grid(["torch", *minors, targets], rows, indent=2)
    for reason, run in itertools.groupby(minors, lambda minor: subject.verdicts[minor].reason):
        if reason:
            terminal.line(f"  {spans.describe(list(run))}: {reason}")
    show_findings(findings)


def _role(subject: Subject, library: Binary) -> str:
    if subject.is_alternative(library):
        return " (alternative)"
    return "" if library in subject.needed else " (optional)"


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        style = "dim" if finding.waived else "bold red" if finding.severity == ERROR else "yellow"
        terminal.line("  ", (label(finding), style), f": {finding.message}")


def label(finding: Finding) -> str:
    return f"{'waived' if finding.waived else finding.severity} {finding.code}"
