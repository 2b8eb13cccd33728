"""The benchmark's commands and arithmetic, at tiny sizes. Nothing here depends on a speed."""

import json
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import torchkeel
from processes import run_python

pytestmark = pytest.mark.lengthy

FOLDER = Path(__file__).parents[2] / "benchmarks"


def run(script, *arguments):
    return run_python(FOLDER / script, *map(str, arguments))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmark") / "new folder" / "cpu.json"
    outputs = "--json", path, "--chart", path.with_suffix(".png")
    done = run("run.py", "--device", "cpu", "--tiny", "--seconds", 0, *outputs)
    assert done.returncode == 0, done.stderr
    return path


@pytest.fixture(scope="module")
def report(saved):
    return json.loads(saved.read_text())


def test_the_report_says_where_it_ran(report):
    assert report["schema"] == 2
    assert (report["torch"], report["torchkeel"]) == (torch.__version__, torchkeel.__version__)
    assert report["hardware"].endswith("threads")
    assert set(report["ceilings"]) == {"copy", "bf16", "fp32"}
    assert not report["failures"]


def test_a_ratio_is_the_fastest_peers_time_over_ours(report):
    for record in (r for part in ("rows", "sweeps", "models", "calls") for r in report[part]):
        peers = dict(record["seconds"])
        ours = peers.pop("torchkeel")
        assert peers[record["fastest_peer"]] == min(peers.values())
        assert record["ratio"] == pytest.approx(min(peers.values()) / ours)
        assert not record["refusals"]


@pytest.mark.parametrize(
    ("name", "flops", "moved"),
    [
        ("A7", 4 * 12 * 32 * 32 * 16, 4 * 4 * 32 * 12 * 16),
        ("A5", 4 * 16 * 32 * 32 * 16 / 2, 2 * 2 * 32 * (16 + 4) * 16),
        ("M1", 4 * 12 * 32 * 32 * 16, 4 * (4 * 32 * 12 * 16 + 12 * 32 * 32)),
        ("D5", 4 * 32 * 32 * 16, 4 * 2 * (32 + 32 * 8) * 16),
        ("L6", 2 * 9 * 3**3, 4 * 2 * 2 * 3 * 3),
    ],
)
def test_a_row_is_bound_by_the_ceiling_that_needs_longer(report, name, flops, moved):
    (row,) = (row for row in report["rows"] if row["id"] == name)
    nanoseconds, ceilings = row["seconds"]["torchkeel"] * 1e9, report["ceilings"]
    least = {"matmul": flops / ceilings[row["dtype"]], "copy": moved / ceilings["copy"]}
    assert row["gflops"] == pytest.approx(flops / nanoseconds)
    assert row["gbytes_per_second"] == pytest.approx(moved / nanoseconds)
    assert least[row["bound"]] == max(least.values())
    assert row["of_ceiling"] == pytest.approx(max(least.values()) / nanoseconds)


def test_every_part_is_whole(report):
    ids = {record["id"] for part in ("sweeps", "models", "costs") for record in report[part]}
    assert ids >= {"S-A5-32", "S-A5-320", "S-G5-10", "S-G5-100", "I-import", "R-calls"}
    assert ids >= {f"W{model}-{step}" for model in "34" for step in ("train", "decode")}
    functions = [name for name in torchkeel.__all__ if name.startswith("grouped_")]
    functions += ["attention", "scaled_dot_product_attention"]
    functions += torchkeel.flash_attn.__all__ + torchkeel.linalg.__all__
    assert {record["id"] for record in report["calls"]} == {f"C-{name}" for name in functions}


@pytest.mark.parametrize(
    ("name", "peers"),
    [
        ("G5", {"torch grouped_mm, in fp32", "loop of mm, in fp32"}),
        ("G5-grad", {"torch grouped_mm, in fp32", "loop of mm, in fp32"}),
        ("S-G5-100", {"loop of mm, in fp32"}),
        ("B4", {"loop of bmm", "padded bmm"}),
        ("T3", {"torch SDPA", "torch SDPA, in fp32"}),
        ("D4", {"torch SDPA, folded", "torch SDPA, folded, in fp32"}),
        ("S-D4-320", {"torch SDPA, folded", "matmul and softmax, folded"}),
        ("L7", {"torch eigh", "torch eigh, in threads"}),
        ("W3-decode", {"SDPA", "bare SDPA folded"}),
        ("W4-train", {"SDPA, grouped_mm", "bare SDPA in fp32, bare grouped_mm in fp32"}),
    ],
)
def test_torch_is_asked_in_each_way_that_could_be_fastest(report, name, peers):
    (record,) = (
        r for part in ("rows", "sweeps", "models") for r in report[part] if r["id"] == name
    )
    assert peers <= record["seconds"].keys()


def test_the_run_draws_its_charts(saved):
    for name in ("cpu.png", "cpu-sweeps.png"):
        assert imread(saved.with_name(name)).std() > 0.05


def test_saved_reports_are_joined_and_drawn_without_torch(saved, report, tmp_path):
    old_row = {
        "id": "G1",
        "work": "an old row",
        "seconds": {"torchkeel": 0.002, "loop of mm": 0.003},
        "fastest_peer": "loop of mm",
        "ratio": 1.5,
        "gflops": 650_000.0,
        "gbytes_per_second": 500.0,
    }
    about = {"hardware": "A GPU", "path": "sm90", "torch": "2.11.0", "torchkeel": "0.1.0"}
    again = {**report["rows"][0], "work": "measured again"}
    files = {
        tmp_path / "old.json": {"schema": 1, **about, "rows": [old_row]},
        tmp_path / "again.json": {**report, "rows": [again], "models": []},
    }
    for path, content in files.items():
        path.write_text(json.dumps(content))
    (tmp_path / "torch.py").write_text("raise ImportError")
    arguments = saved, *files, "--chart", tmp_path / "both.svg"
    done = run_python(FOLDER / "report.py", *arguments, path=[tmp_path])
    assert done.returncode == 0, done.stderr

    assert "| G1 | an old row | 2 | 650.0 TFLOP/s |  | loop of mm | 3 | 1.50 |  |" in done.stdout
    assert done.stdout.count("\n| G5 |") == done.stdout.count("| G5 | measured again |") == 1
    drawn = (tmp_path / "both.svg").read_text()
    for text in ("A GPU", "an old row", "measured again", report["models"][0]["work"]):
        assert text in drawn
        assert text in done.stdout


@pytest.mark.parametrize("content", ["", "[1]", '{"schema": 3, "hardware": "A GPU"}'])
def test_a_file_that_is_no_report_is_named(tmp_path, content):
    (tmp_path / "odd.json").write_text(content)
    done = run("report.py", tmp_path / "odd.json")
    assert done.returncode == 2
    assert f"error: {tmp_path / 'odd.json'}" in done.stderr


def test_a_wrong_answer_gets_no_time_and_fails_the_run(tmp_path):
    code = """if True:
        import sys, torchkeel, run
        right = torchkeel.grouped_mm
        torchkeel.grouped_mm = lambda x, w, offs: right(x, w, offs=offs) * 1.00001
        run.main()
    """
    options = "--device", "cpu", "--tiny", "--seconds", "0", "--json", tmp_path / "out.json"
    done = run_python("-c", code, *options, "--part", "rows", "G7", "L6", "S", path=[FOLDER])
    found = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 1
    assert "G7 failed: the error of torchkeel is" in done.stderr
    assert [*found["failures"]] == ["G7", "G7-grad"]
    assert [record["id"] for record in found["rows"] + found["sweeps"]] == ["L6"]


def test_stretch_moves_the_lengths_of_real_models(tmp_path):
    options = "--device", "cpu", "--tiny", "--seconds", 0, "--json", tmp_path / "out.json"
    assert run("run.py", *options, "--stretch", 1.1, "M1").returncode == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert "1 x 35 x" in row["work"]
    assert "must be above 0" in run("run.py", *options, "--stretch", 0).stderr
