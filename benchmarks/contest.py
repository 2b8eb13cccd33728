"""Checks each rival's result, and then times them."""

from typing import Any

from accuracy import Bound
from case import Contest
from results import OURS
from timing import Work, race

# A peer may be less accurate than torchkeel must be, but not so far that it does other work.
_PEERS_ROOM = 8


class WrongResult(RuntimeError):
    """A time counts only for the right answer."""


def _check(name: str, share: float, room: float) -> None:
    if not share <= room:
        raise WrongResult(f"the error of {name} is {share / room:.3g} times what is allowed")


def decide(contest: Contest, device: str, budget: float) -> dict[str, Any]:
    """A peer that refuses the work is left out, as torch's grouped_mm is past 1024 groups."""
    bound = Bound(contest.reference, contest.dtype)
    share = bound.share(contest.answer(contest.rivals[OURS]))
    _check(OURS, share, 1)
    peers: dict[str, Work] = {}
    refusals = {}
    for name, work in contest.rivals.items():
        if name == OURS:
            continue
        try:
            theirs = contest.answer(work)
        except RuntimeError as error:
            refusals[name] = str(error).partition("\n")[0]
            continue
        _check(name, bound.share(theirs), _PEERS_ROOM)
        peers[name] = work
    if not peers:
        raise RuntimeError(f"no peer takes this work: {refusals}")
    del bound, theirs  # gives their memory back

    seconds = race(
        {OURS: contest.rivals[OURS], **peers}, device, budget, contest.clock, contest.rounds
    )
    peer = min(peers, key=seconds.__getitem__)
    return {
        "seconds": seconds,
        "fastest_peer": peer,
        "ratio": seconds[peer] / seconds[OURS],
        "of_allowed_error": share,
        "refusals": refusals,
    }
