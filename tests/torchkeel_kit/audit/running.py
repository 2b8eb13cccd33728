"""Runs `keel` in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

from torchkeel_kit import cli, releases


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def artifacts(self):
        return json.loads(self.out)["artifacts"]


def keel(*words) -> Result:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(list(map(str, words)))
    return Result(status, out.getvalue(), err.getvalue())


@dataclass(frozen=True)
class Audit:
    status: int
    report: dict

    def on(self, loads) -> list[str]:
        """The minor releases with this verdict."""
        verdicts = self.report["torch"].items()
        return [releases.minor_of(v) for v, verdict in verdicts if verdict["loads"] is loads]

    def reason(self, minor: str) -> str:
        return self.report["torch"][releases.release(minor).version]["reason"]

    @property
    def codes(self) -> dict[str, str]:
        return {finding["code"]: finding["severity"] for finding in self.report["findings"]}

    def message(self, code: str) -> str:
        return next(f["message"] for f in self.report["findings"] if f["code"] == code)


def audit(*words) -> Audit:
    """The audit of the first artifact."""
    result = keel("audit", *words, "--json")
    assert result.artifacts, result.err
    return Audit(result.status, result.artifacts[0])


def since(first: str, until: str | None = None) -> list[str]:
    known = releases.minors()
    return known[known.index(first) : known.index(until or known[-1]) + 1]
