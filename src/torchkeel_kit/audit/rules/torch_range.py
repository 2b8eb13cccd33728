"""Where it loads, against where it says that it does."""

import shlex
from collections.abc import Iterator

from ... import releases
from ...artifacts import sonames
from ...releases.symbols import readable
from .. import abi, spans
from ..findings import Finding, finding, some
from ..subject import Subject
from ..verdicts import Outcome, best

_FAR_FUTURE = "2.999.0"
_LEARN = "It is for a torch that keel doesn't know yet. Run `keel audit --learn RELEASE`."


def _remedy(subject: Subject) -> str:
    if wanted := subject.range_to_declare:
        return f"Declare {wanted}."
    return "Pin the minor release that it was built with."


def _declaration(subject: Subject) -> str:
    return ", ".join(dict.fromkeys(dependency.text for dependency in subject.declared))


def _is_for_a_later_torch(subject: Subject) -> bool:
    major, newest = releases.order(releases.minors()[-1])
    later = (f"{major}.{newest + step}.{patch}" for step in (1, 2, 3, 4) for patch in (0, 1, 2))
    return not subject.declared_minors and any(map(subject.admits, later))


def _contradicted(subject: Subject) -> Iterator[Finding]:
    failing, known = subject.minors(Outcome.FAILS), releases.minors()
    if failing and not subject.possible and not subject.minors(Outcome.OTHER_BUILD):
        last = subject.verdicts[failing[-1]]
        is_later = _is_for_a_later_torch(subject)
        yield finding(
            "loads-nowhere",
            f"It loads on no torch from {known[0]} to {known[-1]}. "
            f"On {failing[-1]} it {last.reason}. "
            + (_LEARN if is_later else last.remedy or "Build it against one of them."),
            # A build for an older or a newer torch that says so is not at fault.
            lenient=bool(subject.declared) and not subject.declared_minors,
        )
    elif subject.declared:
        # The facts are of each release's newest patch, so a pin to an earlier one is not judged.
        wrong = [minor for minor in failing if subject.admits(releases.release(minor).version)]
        if wrong:
            yield finding(
                "declared-range-too-wide",
                f"It declares {_declaration(subject)}, but doesn't load on "
                f"{spans.describe(wrong)}. "
                + (subject.verdicts[wrong[-1]].remedy or _remedy(subject)),
            )


def _asked(subject: Subject) -> Iterator[Finding]:
    if failing := [m for m in subject.setting.asked if subject.verdicts[m].loads is False]:
        works = spans.describe(subject.minors(Outcome.LOADS))
        yield finding(
            "does-not-load",
            f"It doesn't load on torch {spans.describe(failing)}. "
            + (f"Use torch {works}, or another" if works else "Use another")
            + " release of it, or build it for every torch with `keel port`.",
        )


def _undeclared(subject: Subject) -> Iterator[Finding]:
    if subject.artifact.name and subject.stable is not None and subject.possible:
        bounded = not subject.admits("0.1") or not subject.admits(_FAR_FUTURE)
        if not bounded:
            yield finding(
                "no-declared-range",
                f"It links torch, but declares no range of it. {_remedy(subject)}",
            )


def _too_narrow(subject: Subject) -> Iterator[Finding]:
    declared = subject.declared_minors
    if subject.stable and declared:
        later = [m for m in subject.possible if releases.order(m) > releases.order(declared[-1])]
        if later:
            yield finding(
                "declared-range-too-narrow",
                f"It declares {_declaration(subject)}, but uses only the stable ABI, and nothing "
                f"in its libraries rules out {spans.describe(later)}. {_remedy(subject)}",
            )


def _unstable(subject: Subject) -> Iterator[Finding]:
    unstable = {library: use.unstable for library, use in subject.own_uses.items() if use.unstable}
    if not unstable:
        return
    symbols = sorted({symbol for names in unstable.values() for symbol in names})
    yield finding(
        "unstable-abi",
        f"It uses symbols outside torch's stable ABI, in {some(lib.path for lib in unstable)}: "
        f"{some(map(readable, symbols), 2)}. The exports of "
        f"{spans.describe(subject.resolves_on) or 'no release'} satisfy it, but only the release "
        "that it was built with is safe.",
    )
    several = len(subject.declared_minors) > 1 or subject.admits(_FAR_FUTURE)
    if subject.declared and several and not subject.has_builds_by_release:
        yield finding(
            "unstable-range",
            f"It declares {_declaration(subject)}, but torch's C++ layouts change between minor "
            f"releases even where the symbols stay. {_remedy(subject)}",
            lenient=not any(map(subject.always_loads, unstable)),
        )


def _unknown_shims(subject: Subject) -> Iterator[Finding]:
    for library, use in subject.own_uses.items():
        other_build = any(map(sonames.OTHER_BUILD.match, subject.layout.outside(library)))
        unknown = [shim for shim in use.shims if not abi.exported_by(shim)]
        if unknown and not other_build:
            yield finding(
                "unknown-shim",
                f"{library.path} uses {some(unknown)}, which no torch up to "
                f"{releases.minors()[-1]} exports, so its minimum torch is unknown. Build for an "
                "older torch, or run `keel audit --learn RELEASE` with a later one.",
            )


def _optional(subject: Subject) -> Iterator[Finding]:
    working = [m for m in subject.minors(Outcome.LOADS) if m in subject.declared_minors]
    for unit in subject.units:
        if not subject.needed.isdisjoint(unit):
            continue
        verdicts = {
            m: best(subject.of_library(b, subject.targets[m]) for b in unit) for m in working
        }
        if failing := [m for m in working if verdicts[m].outcome is Outcome.FAILS]:
            yield finding(
                "optional-library",
                f"On torch {spans.describe(failing)} it does without {unit[0].path}, which "
                f"{verdicts[failing[-1]].reason}. What that library adds is missing there.",
            )


def _matrix_command(subject: Subject, minors: list[str]) -> str:
    is_package = subject.artifact.format in ("wheel", "conda")
    file = str(subject.artifact.path) if is_package else "WHEEL"
    listed = "all" if minors == releases.minors() else ",".join(minors)
    return shlex.join(["keel", "matrix", file, "--torch", listed])


def _unjudged(subject: Subject) -> Iterator[Finding]:
    asked = subject.setting.asked or releases.minors()
    if minors := [minor for minor in subject.minors(Outcome.UNKNOWN) if minor in asked]:
        may_help = subject.unread and subject.layout.wanted() and subject.artifact.tags
        how = "Add --deps to read its dependencies too, or run" if may_help else "Run"
        yield finding(
            "undecided",
            f"On torch {spans.describe(minors)} it {subject.verdicts[minors[-1]].reason}. "
            f"{how} `{_matrix_command(subject, minors)}` to find out.",
        )
    if minors := subject.minors(Outcome.OTHER_BUILD):
        yield finding(
            "other-torch-build",
            f"On torch {spans.describe(minors)} it {subject.verdicts[minors[-1]].reason}. "
            "Run `keel matrix` with that build's --index.",
        )
    declared, versions = subject.declared_minors, (t.version for t in subject.targets.values())
    if subject.units and declared and not any(map(subject.admits, versions)):
        yield finding(
            "undecided",
            f"It declares {_declaration(subject)}, and keel's facts are of "
            f"{releases.release(declared[-1]).version}. "
            f"Run `{_matrix_command(subject, declared[-1:])}` to find out.",
        )


RULES = (
    _asked,
    _contradicted,
    _undeclared,
    _too_narrow,
    _unstable,
    _unknown_shims,
    _optional,
    _unjudged,
)
