"""The oldest and newest transformers that are supported, and other libraries' models."""

import json
from collections import Counter
from pathlib import Path

import pytest

from others import installed
from processes import run_python

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
LIBRARIES = "timm==1.0.32", "torchvision==0.28.0", "scipy==1.18.1", "diffusers==0.43.0"
# With what it needs beyond the environment, which has the oldest.
NEWEST = """transformers==5.27.1 huggingface-hub==2.8.0 httpx2==2.18.4 httpcore2==2.18.4
    truststore==0.10.5"""


def newest():
    return installed(*NEWEST.split())


def passes(*arguments, path):
    done = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, path=path, timeout=3600
    )
    return done.returncode == 0, done.stdout[-8000:]


@pytest.mark.parametrize(("release", "least"), [("oldest", 335), ("newest", 415)])
def test_every_model_type(release, least):
    path = [*([newest()] if release == "newest" else []), installed(*LIBRARIES)]
    done = run_python(HERE / "every_model.py", path=path, timeout=3600)
    assert done.returncode == 0, done.stderr[-8000:]
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    # A slow machine may give up on a few types, so `least` is below the manual's count.
    counts = Counter((each["step"], each["ours"]) for each in found)
    print(counts)
    assert not [each for each in found if each["ours"] in ("crashed", "differs", "refused")]
    assert not [each for each in found if each["ours"] == "says so" and each["sdpa"]]
    assert counts["forward", "same"] >= least


def test_the_newest_transformers():
    has_passed, output = passes(*HERE.glob("test_transformers*.py"), path=[newest()])
    assert has_passed, output


def test_diffusers_and_timm():
    has_passed, output = passes(HERE / "libraries_cases.py", path=[installed(*LIBRARIES)])
    assert has_passed, output
