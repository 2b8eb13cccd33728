"""Runs a command beside built wheels and one release of torch, through `keel matrix`."""

import json

from torchkeel_kit.cli import main


def passed_cell(wheels, command, *requires, torch, timeout):
    """The report's one cell, whose last step is the command."""
    report = wheels[0].with_name("matrix.json")
    options = ["--torch", torch, f"--timeout={timeout}", f"--report={report}", "--test", command]
    options += [f"--test-requires={name}" for name in ("numpy", *requires)]
    assert main(["matrix", *map(str, wheels), *options]) == 0
    (cell,) = json.loads(report.read_text())["artifacts"][0]["cells"]
    assert cell["status"] == "passed"
    return cell
