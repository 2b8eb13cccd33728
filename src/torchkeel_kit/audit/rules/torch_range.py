"""Where it loads, against where it says that it does."""

from collections.abc import Iterator

from ... import releases
from ...artifacts import sonames
from .. import abi, spans
from ..findings import Finding, finding, some
from ..subject import Subject
from ..verdicts import Outcome

_FAR_FUTURE = "2.999.0"


def _remedy(subject: Subject) -> str:
    if wanted := subject.range_to_declare:
        return f"Declare {wanted}."
    return "Pin the minor release that it was built with."


def _declaration(subject: Subject) -> str:
    return ", ".join(dict.fromkeys(dependency.text for dependency in subject.declared))


def _contradicted(subject: Subject) -> Iterator[Finding]:
    failing, known = subject.minors(Outcome.FAILS), releases.minors()
    if failing and not subject.possible and not subject.minors(Outcome.OTHER_BUILD):
        reason = subject.verdicts[failing[-1]].reason
        yield finding(
            "loads-nowhere",
            f"It loads on no torch from {known[0]} to {known[-1]}. On {failing[-1]} it {reason}. "
            "Build it against one of them.",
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
                f"{spans.describe(wrong)}. {_remedy(subject)}",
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
        f"{some(symbols, 2)}. The exports of {spans.describe(subject.resolves_on) or 'no release'} "
        "satisfy it, but only the release that it was built with is safe.",
    )
    several = len(subject.declared_minors) > 1 or subject.admits(_FAR_FUTURE)
    if subject.declared and several:
        yield finding(
            "unstable-range",
            f"It declares {_declaration(subject)}, but torch's C++ layouts change between minor "
            f"releases even where the symbols stay. {_remedy(subject)}",
            lenient=all(map(subject.is_alternative, unstable)),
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
                "older torch, or install a later torchkeel-kit, from where you got this one.",
            )


def _unjudged(subject: Subject) -> Iterator[Finding]:
    for outcome, code, remedy in (
        (Outcome.UNKNOWN, "undecided", "Run `keel matrix` on it to find out"),
        (Outcome.OTHER_BUILD, "other-torch-build", "Run `keel matrix` with that build's --index"),
    ):
        if minors := subject.minors(outcome):
            reason = subject.verdicts[minors[-1]].reason
            yield finding(code, f"On torch {spans.describe(minors)} it {reason}. {remedy}.")
    declared = subject.declared_minors
    if (
        subject.units
        and declared
        and not any(subject.admits(t.version) for t in subject.targets.values())
    ):
        yield finding(
            "undecided",
            f"It declares {_declaration(subject)}, and keel's facts are of "
            f"{releases.release(declared[-1]).version}. Run `keel matrix` on it to find out.",
        )


RULES = (_contradicted, _undeclared, _too_narrow, _unstable, _unknown_shims, _unjudged)
