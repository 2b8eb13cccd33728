"""Judges each installed package that links torch, beside the installed torch and after upgrades."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ... import releases, terminal
from ...errors import InputError
from .. import report, spans
from ..findings import Finding, finding
from ..subject import Subject
from ..targets import Target
from ..verdicts import Outcome, Verdict
from . import installed, prefix
from .neighbours import TORCH, Neighbours
from .remedies import Remedies


@dataclass(frozen=True)
class Survey:
    environment: prefix.Prefix
    packages: int
    torch: Target | None
    upgrades: Sequence[str]
    results: report.Results
    unreadable: dict[str, str]
    # Why later releases could not be looked for.
    offline: InputError | None

    def show(self) -> None:
        torch = f"torch {self.torch.version}" if self.torch else "no torch"
        facts = f"Python {self.environment.python}; {torch}; {self.packages} packages"
        terminal.line(
            (str(self.environment.root), "bold"),
            f": {facts}, {len(self.results)} of which link torch",
        )
        if self.torch and self.torch.minor not in releases.minors():
            terminal.line(
                f"  keel doesn't know torch {self.torch.minor}, and went by the installed files."
            )
        rows = [
            [(s.artifact.label, ""), *report.marks(map(s.verdict, _columns(s, self.upgrades)))]
            for s in self.results
        ]
        if rows and (self.torch or self.upgrades):
            terminal.grid(["loads on torch", *["now"] * bool(self.torch), *self.upgrades], rows, 2)
        for subject, findings in self.results.items():
            if findings:
                terminal.line((subject.artifact.label, "bold"))
                report.show_findings(findings)
        for error in self.unreadable.values():
            terminal.line(("error", "bold red"), f": {error}")


def of(word: str, upgrades: Sequence[str], waived: Collection[str]) -> Survey:
    environment = prefix.find(word)
    packages = installed.of(environment)
    neighbours = Neighbours(environment, packages)
    subjects, unreadable = [], {}
    for package in packages.values():
        try:
            if package.name not in TORCH and package.may_link_torch():
                subject = neighbours.judged(package.artifact)
                subjects += [subject] if subject.stable is not None else []
        except InputError as error:
            unreadable[f"{package.name}=={package.version}"] = str(error)
    advice = Remedies(environment.python, neighbours.reading)

    def findings(subject: Subject) -> list[Finding]:
        found = _findings(subject, upgrades, advice, environment)
        return [replace(one, waived=one.code in waived) for one in found]

    with ThreadPoolExecutor(4) as pool:
        results = dict(zip(subjects, pool.map(findings, subjects), strict=True))
    torch, offline = neighbours.torch, advice.offline
    return Survey(environment, len(packages), torch, upgrades, results, unreadable, offline)


def _columns(subject: Subject, upgrades: Sequence[str]) -> list[Target]:
    now = subject.setting.installed
    return [*([now] if now else []), *(subject.targets[minor] for minor in upgrades)]


def _findings(
    subject: Subject, upgrades: Sequence[str], remedies: Remedies, where: prefix.Prefix
) -> Iterator[Finding]:
    artifact = subject.artifact

    def remedy(target: Target) -> str:
        found = remedies.find(artifact, target)
        works = spans.describe(subject.minors(Outcome.LOADS)) if target.is_installed else ""
        return found + f" As it is, it loads on PyPI's torch {works}." * bool(works)

    if not (subject.setting.installed or upgrades):
        wanted = subject.range_to_declare or "torch"
        yield finding("broken-now", f"It links torch, which is not installed. Install {wanted}.")
    for target in _columns(subject, upgrades):
        verdict, is_now = subject.verdict(target), target.is_installed
        beside = (
            f"Beside the installed torch {target.version}" if is_now else f"On torch {target.minor}"
        )
        if verdict.loads is False:
            code = "broken-now" if is_now else "broken-by-upgrade"
            # What counts is the state after the upgrade, which may mend it.
            is_past = is_now and bool(upgrades)
            advice = "" if is_past else f" {_of_dependency(verdict) or remedy(target)}"
            yield finding(code, f"{beside} it {verdict.reason}.{advice}", lenient=is_past)
        elif verdict.loads is None:
            yield finding(
                "undecided", f"{beside} it {verdict.reason}. {_trial(subject, target, where)}"
            )
        if verdict.loads is not False and not is_now and not subject.admits(target.version):
            lines = ", ".join(dict.fromkeys(line.text for line in subject.declared))
            yield finding(
                "holds-torch-back",
                f"It declares {lines}, so installers will object to {target.minor}. "
                + remedy(target),
            )


def _of_dependency(verdict: Verdict) -> str | None:
    """The remedy, if another package is the cause."""
    if not verdict.dependency:
        return None
    return verdict.remedy or f"Its own libraries load: replace {verdict.dependency}."


def _trial(subject: Subject, target: Target, where: prefix.Prefix) -> str:
    """The command that decides."""
    entries = subject.code.entries()
    if target.is_installed and entries:
        words = [str(where.root / "bin" / "python"), "-c", f"import torch, {', '.join(entries)}"]
        return f"Run `{shlex.join(words)}` to find out."
    release = shlex.quote(subject.artifact.label)
    if subject.artifact.format == "conda":
        return f"Run `keel matrix PACKAGE --torch {target.minor}` on its file to find out."
    fetch = f"pip download --no-deps --python-version {where.python} -d wheel {release}"
    return f"Run `{fetch} && keel matrix wheel/*.whl --torch {target.minor}` to find out."
