"""`keel build`, on someone else's project, and `pip install` on ours."""

import os
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from processes import INSTALLED, output_of, run_python
from projects import REPOSITORY, SYSTEM_LIBRARIES, linkage, write_project
from torchkeel_kit.cli import main


def test_a_project_becomes_a_manylinux_wheel_that_runs(tmp_path, capfd, monkeypatch):
    project = write_project(tmp_path / "my projéct")
    assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 0
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wheel.name == "demo-1.2-py3-none-manylinux_2_28_x86_64.whl"
    assert capfd.readouterr().out == f"{wheel}\n"

    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = {name for name in archive.namelist() if "dist-info" not in name and name[-1] != "/"}
    library = "demo/lib/cpu/libdemo_ops"
    assert names == {"demo/__init__.py", "demo/_loader.py", f"{library}.so", f"{library}.json"}
    code = """
        import demo, torch
        print(torch.ops.demo.twice(torch.ones(2)).tolist())
        try:
            torch.ops.demo.twice(torch.ones(2, 3))
        except RuntimeError as error:
            print(error)
    """
    assert output_of(code, path=[tmp_path / "site"]).splitlines() == [
        "[2.0, 2.0]",
        "twice: x must be [n], found shape [2, 3].",
    ]

    # Everything is cached, so a second build needs no index or channel, and compiles nothing.
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "nowhere").as_uri())
    monkeypatch.setenv("KEEL_CONDA_CHANNEL", (tmp_path / "nowhere").as_uri())
    assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 0
    assert "no work to do" in capfd.readouterr().err


def test_our_library_exports_nothing_and_links_only_torch_and_the_system():
    needed, search_paths, exported = linkage(next(INSTALLED.glob("lib/cpu/*.so")))
    assert (needed - SYSTEM_LIBRARIES, search_paths, exported) == ({"libtorch_cpu.so"}, [], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("op.cpp", "keel::Tensor twice", "nonsense twice"), "failed with status"),
        (("pyproject.toml", "torch>=2.10", "torch>=2.9"), "declared-range-too-wide"),
    ],
    ids=["compiler", "audit"],
)
def test_a_failed_build_leaves_nothing(tmp_path, capfd, change, message):
    name, old, new = change
    path = write_project(tmp_path / "project") / name
    path.write_text(path.read_text().replace(old, new))
    assert main(["build", str(path.parent), "--out", str(tmp_path / "dist")]) == 1
    assert message in capfd.readouterr().err
    assert list((tmp_path / "dist").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["docs"], "has no pyproject.toml"),
        (["--backend", "cuba"], "Did you mean 'cuda'?"),
        (["--receipt", "ful"], "Did you mean 'full'?"),
        (["--receipt", "none.toml"], "there is no receipt file"),
        (["wheels/kit", "--receipt", "ci"], "has no receipts"),
    ],
)
def test_a_call_that_cannot_be_used(tmp_path, capfd, monkeypatch, arguments, message):
    monkeypatch.chdir(REPOSITORY)
    assert main(["build", *arguments, "--out", str(tmp_path)]) == 2
    assert message in capfd.readouterr().err


def test_pip_installs_from_git_with_the_machines_compiler(tmp_path):
    subprocess.run(
        [find_uv_bin(), "venv", "-q", "--seed", "-p", sys.executable, tmp_path / "env"], check=True
    )
    pip = [tmp_path / "env/bin/pip", "install", "--no-deps", "--target", tmp_path / "site"]
    variables = {**os.environ, "PATH": os.defpath, "KEEL_CACHE": str(tmp_path / "cache")}
    command = [*pip, "-v", f"git+{REPOSITORY.as_uri()}"]
    result = subprocess.run(
        command,
        env={**variables, "KEEL_RECEIPT": "ci"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 5e6
    selftest = run_python("-m", "torchkeel", "selftest", path=[tmp_path / "site"])
    assert selftest.stdout.endswith("PASSED\n"), selftest.stdout
    assert str(tmp_path / "site") in selftest.stdout
