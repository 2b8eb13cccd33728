"""The audit's work grows in step with its input. It is counted in lines run, not timed."""

import sys

import pytest

from torchkeel_kit.artifacts import reader
from torchkeel_kit.audit import report, rules
from torchkeel_kit.audit.subject import Subject

from . import builders as make

SHAPES = {
    "unrelated": lambda count: {f"ext/lib{n}.so": make.stable() for n in range(count)},
    "in pairs": lambda count: make.chain(count, together=2),
    "copies of one pair": lambda count: {
        f"copy{n}/{name}": library
        for n in range(count // 2)
        for name, library in make.chain(2).items()
    },
    "one lender": lambda count: {
        **{f"ext/lib{n}.so": make.stable("lent") for n in range(count)},
        "ext/libz.so": make.library(defines=("lent",)),
    },
}


def lines_run(path):
    artifact, count = reader.read(path), 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        subject = Subject(artifact)
        report.as_json({subject: rules.apply(subject, ())}, {})
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_libraries_are_four_times_the_work(tmp_path, shape):
    # The first run fills the caches.
    _, few, many = (lines_run(make.wheel(tmp_path, SHAPES[shape](n))) for n in (2, 20, 80))
    assert many < 4.1 * few
