"""The audit's results for the terminal, and as JSON."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from .. import releases, terminal
from ..artifacts.model import Binary
from ..finding_codes import ERROR
from . import spans
from .findings import Finding
from .loader import Verdict
from .rules.platform import newest_versions
from .subject import Subject

SCHEMA = 1

_MARKS = {True: ("yes", "green"), False: ("NO", "bold red"), None: ("?", "yellow")}
_ABI = {True: "stable ABI", False: "unstable ABI", None: "links no torch"}


def as_json(
    results: Mapping[Subject, Sequence[Finding]], unreadable: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "artifacts": [_artifact(subject, findings) for subject, findings in results.items()],
        "unreadable": [{"file": file, "error": error} for file, error in unreadable.items()],
    }


def _artifact(subject: Subject, findings: Sequence[Finding]) -> dict[str, Any]:
    artifact = subject.artifact
    return {
        "file": str(artifact.path),
        "sha256": artifact.sha256,
        "stable_abi": subject.stable,
        "min_torch": subject.min_torch,
        "symbols_resolve_on": subject.resolves_on,
        "declared": [dependency.text for dependency in subject.declared],
        "range_to_declare": subject.range_to_declare,
        "torch": _verdicts(subject.verdicts),
        "libraries": [_library(subject, library) for library in artifact.libraries],
        "findings": [asdict(finding) for finding in findings],
    }


def _verdicts(verdicts: Mapping[str, Verdict]) -> dict[str, Any]:
    return {
        releases.release(minor).version: {"loads": verdict.loads, "reason": verdict.reason}
        for minor, verdict in verdicts.items()
    }


def _library(subject: Subject, library: Binary) -> dict[str, Any]:
    use, verdicts = subject.uses[library], subject.library_verdicts.get(library)
    return {
        "path": library.path,
        "stable_abi": use.stable,
        "min_torch": use.min_torch,
        "gpu_targets": list(library.gpu_targets),
        "architecture": library.elf.architecture,
        "needs": newest_versions(library),
        "alternative": subject.is_alternative(library),
        "torch": verdicts and _verdicts(verdicts),
    }


def show(results: Mapping[Subject, Sequence[Finding]]) -> None:
    for subject, findings in results.items():
        _show_one(subject, findings)
        terminal.line()
    if len(results) > 1:
        rows = [
            [(_name(subject), ""), *_marks(subject.verdicts), _tally(findings)]
            for subject, findings in results.items()
        ]
        terminal.grid(["loads on torch", *releases.minors(), ""], rows)


def _name(subject: Subject) -> str:
    artifact = subject.artifact
    if not artifact.name:
        return str(artifact.path)
    return f"{artifact.name} {artifact.version} ({artifact.format})"


def _marks(verdicts: Mapping[str, Verdict]) -> list[terminal.Styled]:
    return [_MARKS[verdict.loads] for verdict in verdicts.values()]


def _tally(findings: Sequence[Finding]) -> terminal.Styled:
    errors = sum(finding.fails for finding in findings)
    return (f"{errors} error{'s' * (errors > 1)}", "bold red") if errors else ("", "")


def _show_one(subject: Subject, findings: Sequence[Finding]) -> None:
    facts = [_ABI[subject.stable] if subject.units else "no native library"]
    if subject.min_torch:
        facts.append(f"minimum torch {subject.min_torch}")
    if subject.declared:
        facts.append(f"declares {', '.join(dict.fromkeys(d.text for d in subject.declared))}")
    terminal.line((str(subject.artifact.path), "bold"), f": {'; '.join(facts)}")
    rows = [[("loads", "bold"), *_marks(subject.verdicts), ("", "")]]
    if subject.declared:
        declared = subject.declared_minors
        marks = [("yes" if minor in declared else "-", "dim") for minor in releases.minors()]
        rows.append([("declared", "dim"), *marks, ("", "")])
    for library in subject.artifact.libraries:
        verdicts = subject.library_verdicts.get(library)
        if verdicts or library.gpu_targets:
            name = library.name + " (alternative)" * subject.is_alternative(library)
            marks = _marks(verdicts) if verdicts else [("", "")] * len(subject.verdicts)
            rows.append([(f"  {name}", ""), *marks, (" ".join(library.gpu_targets), "")])
    targets = "GPU targets" if any(row[-1][0] for row in rows) else ""
    if subject.units:
        terminal.grid(["torch", *releases.minors(), targets], rows, indent=2)
    for reason, run in itertools.groupby(subject.verdicts, lambda m: subject.verdicts[m].reason):
        if reason:
            terminal.line(f"  {spans.describe(list(run))}: {reason}")
    for finding in findings:
        style = "dim" if finding.waived else "bold red" if finding.severity == ERROR else "yellow"
        terminal.line("  ", (label(finding), style), f": {finding.message}")


def label(finding: Finding) -> str:
    return f"{'waived' if finding.waived else finding.severity} {finding.code}"
