"""`python -m torchkeel [doctor|selftest] [--load] [--json]`, and `python -m torchkeel run`."""

import argparse
import json
import sys

from . import _running
from ._diagnosis import doctor, selftest


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        _running.main(sys.argv[2:])
        return 0
    parser = argparse.ArgumentParser(
        prog="python -m torchkeel",
        description="doctor shows what is installed and in use. selftest also runs every op. "
        + _running.SUMMARY,
        epilog="Exit status: 0 if every device that torch sees works, else 1.",
    )
    parser.add_argument("command", nargs="?", choices=["doctor", "selftest"], default="doctor")
    parser.add_argument(
        "--load", action="store_true", help="load the lazy libraries too, as selftest always does"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    arguments = parser.parse_args()

    report = doctor.examine(load=arguments.load or arguments.command == "selftest")
    lines = doctor.describe(report)
    if arguments.command == "selftest":
        report["checks"] = selftest.run(report)
        report["ok"] = report["ok"] and all(check["error"] is None for check in report["checks"])
        lines += ["", *selftest.describe(report["checks"]), "PASSED" if report["ok"] else "FAILED"]
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(lines))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
