"""A report as Markdown."""

from collections.abc import Callable, Iterator

import results
from results import BARE, OURS, Record, Report


def _ours(record: Record, scale: float = 1e3) -> str:
    return _figure(record["seconds"][OURS] * scale)


def _peer(record: Record, scale: float = 1e3) -> str:
    return _figure(record["seconds"][record["fastest_peer"]] * scale)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _rate(record: Record) -> str:
    if record.get("bound") == "copy":
        return results.rate(record["gbytes_per_second"], "B")
    return results.rate(record["gflops"], "FLOP")


def _share(record: Record) -> str:
    return f"{record['of_ceiling']:.0%} of {record['bound']}" if "bound" in record else ""


def _over_plain(record: Record) -> str:
    times = record["seconds"]
    plain = min(times[name] for name in times if name != OURS and BARE not in name)
    return f"{plain / times[OURS]:.2f}"


_Columns = dict[str, Callable[[Record], str]]
_NAME: _Columns = {"id": lambda r: r["id"], "work": lambda r: r["work"]}
_PEER: _Columns = {"fastest peer": lambda r: r["fastest_peer"]}
_RATIO: _Columns = {"ratio": lambda r: f"{r['ratio']:.2f}"}
_VERSUS = _PEER | {"its ms": _peer} | _RATIO
_MICROSECONDS = {"µs": lambda r: _ours(r, 1e6)} | _PEER | {"its µs": lambda r: _peer(r, 1e6)}
_ROWS = _NAME | {"ms": _ours, "rate": _rate, "ceiling": _share} | _VERSUS
_TARGET: _Columns = {"target": lambda r: f"{r['target']:.2f}" if "target" in r else ""}
_COLUMNS: dict[str, _Columns] = {
    "rows": _ROWS | _TARGET,
    "sweeps": _ROWS,
    "models": _NAME | {"ms": _ours} | _VERSUS | {"over plain transformers": _over_plain},
    "calls": _NAME | _MICROSECONDS | _RATIO,
    "costs": _NAME | {"measured": lambda r: f"{_figure(r['value'])} {r['unit']}"},
}
_TITLES = {
    "rows": "Kernels",
    "sweeps": "Sweeps",
    "models": "Models",
    "calls": "Calls on tiny inputs",
    "costs": "Import and memory",
}


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def head(part: str) -> str:
    names = [*_COLUMNS[part]]
    rules = ["---" if name in (*_NAME, *_PEER) else "--:" for name in names]
    return f"{_line(names)}\n|{'|'.join(rules)}|"


def line(part: str, record: Record) -> str:
    return _line([cell(record) for cell in _COLUMNS[part].values()])


def _sweeps(report: Report) -> Iterator[str]:
    yield "| sweep | of | ratio at each |\n|---|---|---|"
    for title, points in results.sweeps(report).items():
        ratios = "; ".join(f"{point['value']}: {point['ratio']:.2f}" for point in points)
        yield _line([title, points[0]["axis"], ratios])


def markdown(report: Report) -> str:
    lines = [f"## {report['hardware']}", "", f"With {results.versions(report)}."]
    if report["ceilings"]:
        lines.append(f"Ceilings: {results.ceilings(report)}.")
    for part in filter(report.get, results.PARTS):
        lines += ["", f"### {_TITLES[part]}", ""]
        if part == "sweeps":
            lines += _sweeps(report)
        else:
            lines += [head(part), *(line(part, record) for record in report[part])]
    return "\n".join(lines)
