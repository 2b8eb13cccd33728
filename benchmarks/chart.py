"""Draws reports: each row's ratio beside its share of the ceiling, and each sweep as a line."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import results
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator
from results import BARE, OURS, Record, Report

_AHEAD, _BEHIND, _INK, _FAINT, _TRACK = "#1f6fb2", "#d9730d", "#1f2328", "#656d76", "#e7eaee"
_STYLE = {"font.size": 9, "text.color": _INK, "xtick.color": _FAINT, "ytick.color": _FAINT}
_WIDTH = 11.0  # inches, as are the next two
_LINE, _HEADING = 0.2, 1.1
_ACROSS = 3  # sweeps
_LONGEST = 12  # a longer bar is cut, so that those near 1 stay legible
_KEY = (
    "Attention shapes are batch x length x query/KV heads x head size. "
    f"A {BARE} peer has torch's kernels, called by the benchmark in place of transformers."
)


def _colour(ratio: float) -> str:
    return _AHEAD if round(ratio, 2) >= 1 else _BEHIND


def _times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}\N{MULTIPLICATION SIGN}"


def _mark_ratios(axis: Any, low: float, high: float) -> None:
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 5 else (1, 2, 5) if high / low < 60 else (1, 3)
    ticks = [step * 10.0**power for power in range(-2, 4) for step in steps]
    axis.set_major_locator(FixedLocator([tick for tick in ticks if low <= tick <= high]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}\N{MULTIPLICATION SIGN}"))


def _bare(axes: Any) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, labelsize=8)
    axes.set_axisbelow(True)


def _panels(heights: list[float]) -> tuple[Figure, list[Any]]:
    figure = Figure((_WIDTH, sum(heights)), facecolor="white")
    return figure, [*figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]]


def _title(panel: Any, height: float, report: Report) -> None:
    details = results.versions(report)
    if report["ceilings"]:
        details += f"\nCeilings: {results.ceilings(report)}"
    panel.text(0.01, 1 - 0.28 / height, report["hardware"], size=12, weight="bold")
    panel.text(0.01, 1 - 0.38 / height, details, size=8, color=_FAINT, va="top")


def _contests(report: Report) -> list[Record]:
    """Those against torch. The rest compare two of torchkeel's own layouts."""
    records = report["rows"] + report["models"]
    return [record for record in records if not record["fastest_peer"].startswith(OURS)]


def _bars(panel: Any, height: float, records: list[Record], limits: tuple[float, float]) -> None:
    span = len(records) * _LINE / height
    bottom = 1 - _HEADING / height - span
    names, ratios, peers, shares = (
        panel.add_axes((left, bottom, width, span), ylim=(len(records) - 0.5, -0.5), yticks=[])
        for left, width in [(0.01, 0.41), (0.43, 0.22), (0.66, 0.20), (0.87, 0.12)]
    )
    heads = ["", "speed over the fastest peer's", "fastest peer", "share of the ceiling"]
    for axes, head in zip((names, ratios, peers, shares), heads, strict=True):
        _bare(axes)
        axes.set(xticks=[], xlim=(0, 1))
        axes.text(0, 1 + 1.2 / len(records), head, transform=axes.transAxes, weight="bold", size=8)
    ratios.set(xlim=limits, xscale="log")
    ratios.xaxis.tick_top()
    _mark_ratios(ratios.xaxis, *limits)
    ratios.grid(axis="x", color=_TRACK)
    ratios.axvline(1, color=_INK, linewidth=0.8)
    shares.set_xlim(0, 2.3)

    for y, record in enumerate(records):
        ratio, small = record["ratio"], {"va": "center", "size": 8}
        name = record["id"].partition("-")[0]
        if y == 0 or name != records[y - 1]["id"].partition("-")[0]:
            names.text(0, y, name, weight="bold", **small)
        names.text(0.07, y, record["work"], **small)
        ratios.barh(y, ratio - 1, 0.7, left=1, color=_colour(ratio))
        if ratio < limits[1] / 2:
            ratios.text(max(ratio, 1) * 1.05, y, _times(ratio), color=_colour(ratio), **small)
        else:
            end = min(ratio, limits[1]) / 1.04
            label = _times(ratio) + " \N{RIGHTWARDS ARROW}" * (ratio > limits[1])
            ratios.text(end, y, label, color="white", ha="right", **small)
        peers.text(0, y, record["fastest_peer"], color=_FAINT, **small)
        if "bound" in record:
            shares.barh([y, y], [1, min(record["of_ceiling"], 1)], 0.5, color=[_TRACK, _FAINT])
            share = f"{record['of_ceiling']:.0%} {record['bound']}"
            shares.text(1.1, y, share, color=_FAINT, **small)


def rows_figure(reports: list[Report]) -> Figure:
    contests = [_contests(report) for report in reports]
    ratios = [record["ratio"] for records in contests for record in records]
    limits = min(0.7, 0.95 * min(ratios)), min(max(4, *ratios), _LONGEST)
    heights = [_HEADING + _LINE * (len(records) + 0.5) for records in contests]
    heights[-1] += _LINE * 1.5
    figure, panels = _panels(heights)
    panels[-1].text(0.01, 0.1 / heights[-1], _KEY, size=8, color=_FAINT)
    for panel, height, report, records in zip(panels, heights, reports, contests, strict=True):
        _title(panel, height, report)
        _bars(panel, height, records, limits)
    return figure


def _sweep(axes: Any, title: str, points: list[Record]) -> None:
    places, ratios = range(len(points)), [point["ratio"] for point in points]
    low, high = min(0.8, *ratios) / 1.15, max(1.5, *ratios) * 1.15
    _bare(axes)
    axes.set(yscale="log", ylim=(low, high))
    axes.set_xticks(places, [f"{point['value']}\n{point['of_ceiling']:.0%}" for point in points])
    axes.tick_params(axis="x", labelsize=7)
    _mark_ratios(axes.yaxis, low, high)
    axes.grid(axis="y", color=_TRACK)
    axes.axhline(1, color=_INK, linewidth=0.8)
    axes.plot(places, ratios, color=_FAINT, linewidth=1)
    edges = [*map(_colour, ratios)]
    fills = ["white" if p["refusals"] else edge for p, edge in zip(points, edges, strict=True)]
    axes.scatter(places, ratios, 22, fills, edgecolors=edges, zorder=3, clip_on=False)
    phrases = " ".join(f"{part},".replace(" ", "\N{NO-BREAK SPACE}") for part in title.split(", "))
    axes.set_title(textwrap.fill(phrases[:-1], 48), size=8, loc="left")


def sweeps_figure(reports: list[Report]) -> Figure:
    lines = [math.ceil(len(results.sweeps(report)) / _ACROSS) for report in reports]
    heights = [0.95 + 2 * count for count in lines]
    figure, panels = _panels(heights)
    for panel, height, report, count in zip(panels, heights, reports, lines, strict=True):
        _title(panel, height, report)
        key = "Speed over the fastest peer's. Under each point: N, and the share of the ceiling."
        key += " Hollow: a peer refused the work."
        panel.text(0.01, 1 - 0.85 / height, key, size=8)
        margins = {"left": 0.05, "right": 0.98, "top": 1 - 1.35 / height, "bottom": 0.4 / height}
        grid = panel.add_gridspec(count, _ACROSS, hspace=0.75, wspace=0.22, **margins)
        for index, (title, points) in enumerate(results.sweeps(report).items()):
            _sweep(panel.add_subplot(grid[index]), title, points)
    return figure


def draw(reports: list[Report], path: Path) -> None:
    """Writes `path` if there are rows or models, and one named `-sweeps` if there are sweeps."""
    with matplotlib.rc_context(_STYLE):
        if with_rows := [report for report in reports if _contests(report)]:
            rows_figure(with_rows).savefig(path, dpi=150)
        if with_sweeps := [report for report in reports if report["sweeps"]]:
            sweeps_figure(with_sweeps).savefig(path.with_stem(f"{path.stem}-sweeps"), dpi=150)
