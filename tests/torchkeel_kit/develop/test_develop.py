"""An author's loop: install once, then edit and import."""

import json
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from dependent import SUMS, append, dependent_project, edit, new_project
from torchkeel_kit.cli import main

pytestmark = pytest.mark.network

CALL = "import sums, torch; print(sums.swiglu(torch.tensor([99.]), torch.tensor([2.])).item())"


def test_an_edit_takes_effect_at_the_next_import(tmp_path, monkeypatch):
    project, venv = dependent_project(tmp_path / "my wörk" / "sums"), tmp_path / "venv"
    making = ["venv", "-q", "--system-site-packages", "--python", sys.executable, venv]
    subprocess.run([find_uv_bin(), *making], check=True)
    with monkeypatch.context() as patch:
        patch.setenv("VIRTUAL_ENV", str(venv))
        assert main(["develop", str(project), "--debug"]) == 0

    elsewhere = {"PATH": "/bin", "XDG_CACHE_HOME": str(tmp_path / "another cache")}

    def run(code):
        command = [venv / "bin" / "python", "-c", code]
        done = subprocess.run(command, env=elsewhere, capture_output=True, text=True, check=False)
        return (done.stdout + done.stderr).strip()

    assert run(f"{CALL}; print(torch.ops.sums.sums())").splitlines() == ["198.0", SUMS]
    commands = json.loads((project / "compile_commands.json").read_text())
    assert str(project / "csrc" / "ops.cpp") in {command["file"] for command in commands}
    (library,) = project.glob("build/develop/*/site/sums/lib/cpu/*.so")
    assert b".debug_info" in library.read_bytes()
    assert str(project / "csrc").encode() in library.read_bytes()

    (binding,) = project.glob("build/develop/**/ops.cpp.o")
    compiled = binding.stat().st_mtime_ns
    kernel = project / "csrc" / "swiglu_cpu.cpp"
    edit(kernel, "T(x / (1", "T(oops * x / (1")
    assert "'oops' was not declared" in run(CALL)
    edit(kernel, "oops", "3")
    append(project / "src" / "sums" / "__init__.py", "print('edited')\n")
    append(project / "CMakeLists.txt", "# CMake runs again.\n")
    assert run(CALL).splitlines() == ["edited", "594.0"]
    assert binding.stat().st_mtime_ns == compiled

    shutil.rmtree(project / "build")
    assert run(CALL).endswith("Run `keel develop` there.")
    assert run("print('others still run')") == "others still run"


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "no environment is active"), (["--python", "nowhere"], "nowhere is no Python")],
)
def test_without_an_environment_nothing_is_built(tmp_path, monkeypatch, capfd, options, message):
    monkeypatch.chdir(new_project(tmp_path / "p"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    assert main(["develop", *options]) == 2
    assert message in capfd.readouterr().err
    assert not (tmp_path / "p" / "build").exists()
