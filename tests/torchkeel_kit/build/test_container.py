"""`keel build --container`, but for the container: cibuildwheel reads the settings, and the hooks
run here, with the pinned compilers in place of the image's."""

import json
import shlex
import subprocess
import sys

import pytest
from uv import find_uv_bin

from shell import sh
from torchkeel_kit import resources, settings, toml_file
from torchkeel_kit.build import container, toolchain
from torchkeel_kit.build.command import describe

from ..audit.running import audit, keel

pytestmark = pytest.mark.network


@pytest.fixture
def project(tmp_path):
    assert keel("new", tmp_path / "demo").status == 0
    return settings.load(tmp_path / "demo")


def prepared(project, backend):
    scratch = project.root.with_name("scratch")
    return container.prepare(describe(project, backend), scratch)


def test_cibuildwheel_accepts_the_settings_and_would_refuse_a_mistake(project, tmp_path):
    call = prepared(project, "cuda")
    command = shlex.join(map(str, [*call.command, "--print-build-identifiers"]))
    assert sh(command, call.folder, **call.variables) == "cp312-manylinux_x86_64\n"
    misspelt = tmp_path / "misspelt.toml"
    misspelt.write_text(resources.CIBUILDWHEEL.read_text().replace("before-build", "before-bild"))
    command += f" --config-file {misspelt}"
    assert "before-bild" in sh(f"! {command}", call.folder, **call.variables)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_hooks_build_repair_and_test_a_wheel(project, tmp_path, backend):
    (project.root / "tests/test_swiglu.py").write_text("def test_import():\n    import demo\n")
    call = prepared(project, backend)
    hooks = toml_file.read(resources.CIBUILDWHEEL).table("tool").table("cibuildwheel").values
    venv = [find_uv_bin(), "venv", "-q", "--seed", "-p", sys.executable, tmp_path / "python"]
    subprocess.run(venv, check=True)
    image = toolchain.environment("cpu")
    image["CUDAHOSTCXX"] = image["CXX"]
    paths = [tmp_path / "python/bin", image.pop("PATH").partition(":")[0]]
    passed = {name: call.variables[name] for name in hooks["environment-pass"]}
    exports = "".join(f'export {name}="{value}"\n' for name, value in hooks["environment"].items())

    def run(command):
        return sh(
            exports + command, call.folder, *paths, KEEL_CUDA_TARGETS="sm_80", **image, **passed
        )

    run(" && ".join(hooks["before-build"]))
    arguments = shlex.join(hooks["build-frontend"]["args"])
    run(f"python -m build {call.command[-1]} --wheel --outdir {tmp_path}/raw {arguments}")
    (raw,) = tmp_path.glob("raw/*.whl")
    (tmp_path / "out").mkdir()
    run(hooks["repair-wheel-command"].format(wheel=raw, dest_dir=tmp_path / "out"))
    (wheel,) = tmp_path.glob("out/*-py3-none-manylinux_2_28_x86_64.whl")
    (library,) = audit(wheel).report["libraries"]
    assert library["gpu_targets"] == ["sm_80"] * (backend == "cuda")
    assert ("CIBW_TEST_SKIP" in call.variables) == (backend == "cuda")
    if backend == "cpu":
        run(hooks["test-command"].format(wheel=wheel, project=call.folder))
        (report,) = json.loads((tmp_path / "out/matrix.json").read_text())["artifacts"]
        assert [cell["status"] for cell in report["cells"]] == ["passed", "passed"]


def test_without_an_engine_it_says_what_else_works(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.delenv("CIBW_CONTAINER_ENGINE", raising=False)
    result = keel("build", project.root, "--container", "--out", tmp_path / "dist")
    assert (result.status, "needs Docker or Podman" in result.err) == (2, True)
