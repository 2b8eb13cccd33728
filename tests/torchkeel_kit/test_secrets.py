"""No secret reaches the terminal or a file. The addresses here are only text: none is contacted."""

import json
import os
import subprocess
import sys

import pytest

from torchkeel_kit import masking

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def _forgetting():
    yield
    masking.learn([])


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("(https://me:pw@example.org/a)", "(https://****@example.org/a)"),
        ("git+https://me:pw@example.org/kit@v1.0", "git+https://****@example.org/kit@v1.0"),
        ("https://token@example.org", "https://****@example.org"),
        ("https://me@example.org:p@ss/w#rd@example.org/a", "https://****@example.org/a"),
        ("https://me:a/b?c@example.org/a", "https://****@example.org/a"),
        ("['http://a:b@example.org','ftp://c:d@x']", "['http://****@example.org','ftp://****@x']"),
        ("https://example.org/t/abc/conda", "https://example.org/t/****/conda"),
        ("https://example.org/Ab3dEf6hIj9kLm2n/simple", "https://example.org/****/simple"),
        ("https://example.org/1aB2c-dE3fG4h_I5jK6", "https://example.org/****"),
        ("https://example.org/a?x=1&sig=b%3D#top", "https://example.org/a?x=****&sig=****#top"),
        ("(https://example.org/a?opaque): 403", "(https://example.org/a?****): 403"),
        ("Authorization: Basic bWU6cHc=", "Authorization: Basic ****"),
    ],
)
def test_each_place_in_an_address(text, masked):
    assert (masking.mask(text), masking.mask(masked)) == (masked, masked)


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org:8080/kit.git@v1#subdirectory=wheels/kit",
        "git+ssh://git@example.org/kit",
        "https://example.org/manylinux_2_28_x86_64/torch-nightly-cu128/a-1-py312hca6d3e1_0.conda",
        "file:///tmp/t/0123456789abcdef0123/a?b",
        "c10::f@GLIBC_2.2.5 in image:tag@sha256:0a",
    ],
)
def test_the_rest_is_left(text):
    assert masking.mask(text) == text


def test_configured_secrets_are_known_outside_their_address(monkeypatch):
    monkeypatch.setenv("UV_INDEX_OWN_PASSWORD", "first-secret-1")
    monkeypatch.setenv("KEEL_CONDA_CHANNEL", "https://me:second%2Fsecret2@example.org")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:torchkeel@example.org")
    masking.learn(["me:third@example.org"])
    text = "first-secret-1 second/secret2 me:third@example.org dist/torchkeel-1.whl"
    assert masking.mask(text) == "**** **** ****@example.org dist/torchkeel-1.whl"


@pytest.mark.parametrize(
    "secret", ["hf_AbcdEfghIjklMnop", "correct-horse-battery", "Tr*ubador", "1234567890123456"]
)
def test_a_secret_needs_no_mix_of_letters_and_digits(secret, monkeypatch):
    monkeypatch.setenv("OWN_TOKEN", secret)
    masking.learn([])
    assert masking.mask(f"denied: {secret}.") == "denied: ****."


def test_json_stays_valid():
    data = {"a": ['https://me:"é\\@example.org?a=b"\nnext', 1]}
    text = masking.mask(json.dumps(masking.mask_values(data)))
    assert json.loads(text) == {"a": ['https://****@example.org?a=****"\nnext', 1]}


PROGRAM = """
import subprocess, sys
from torchkeel_kit import cli, errors, progress
url = "https://me:" + "hunter" + "2@example.org"
def fail(error):
    raise error
def work():
    {}
    return 0
sys.exit(cli.reporting_errors(work))
"""


def run(statement, **options):
    command = [sys.executable, "-c", PROGRAM.format(statement)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, **streams, timeout=60, check=False, **options).stdout


@pytest.mark.parametrize(
    "statement",
    [
        "print(url)",
        "progress.say(url)",
        "fail(errors.InputError(url))",
        "fail(OSError(url))",
        "fail(RuntimeError(url))",
        # A child that writes it in two pieces, with no end of line.
        "subprocess.run(['sh', '-c', 'printf $0; sleep .1; printf $1', url[:18], url[18:]],"
        "stdout=2)",
    ],
)
def test_every_way_out_of_a_command(statement):
    output = run(statement).decode()
    assert ("https://****@example.org" in output, SECRET in output) == (True, False)


def test_a_mistyped_call():
    command = [sys.executable, "-m", "torchkeel_kit", "path", f"https://me:{SECRET}@example.org"]
    error = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert ("****@example.org" in error, SECRET in error) == (True, False)


def test_long_output_arrives_whole_and_before_the_results():
    output = run("subprocess.run(['seq', '100000'], stdout=2); print('result', flush=True)")
    assert output.decode().split() == [*map(str, range(1, 100_001)), "result"]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8:strict"])
def test_a_path_keeps_its_bytes_whatever_stdout_can_encode(encoding):
    variables = {**os.environ, "PYTHONIOENCODING": encoding, "PYTHONUTF8": "1"}
    assert run(r"print('d\xef/\udcff')", env=variables) == b"d\xc3\xaf/\xff\n"
