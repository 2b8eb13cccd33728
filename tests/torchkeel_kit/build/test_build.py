"""`keel build`, on someone else's project, and `pip install` on ours."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import types
import zipfile

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from processes import INSTALLED, output_of
from projects import LEAST_RECEIPT, REPOSITORY, SYSTEM_LIBRARIES, linkage, write_project
from shell import sh
from torchkeel_kit import backends, toml_file
from torchkeel_kit.build import staging, toolchain
from torchkeel_kit.build.job import Job
from torchkeel_kit.build.wheel import build_wheel
from torchkeel_kit.cli import main
from torchkeel_kit.errors import InputError

pytestmark = pytest.mark.network


def test_a_project_becomes_a_manylinux_wheel_that_runs(tmp_path, capfd, monkeypatch):
    project = write_project(tmp_path / "my projéct")
    assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 0
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert wheel.name == "demo-1.2-py3-none-manylinux_2_28_x86_64.whl"
    printed = capfd.readouterr()
    assert printed.out == f"{wheel}\n"
    # Such a path would leave a gap of its length, which depends on where the cache is.
    assert "Removed runtime path" not in printed.err

    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = {name for name in archive.namelist() if "dist-info" not in name and name[-1] != "/"}
    library = "demo/lib/cpu/libdemo_ops"
    assert names == {
        *("demo/__init__.py", "demo/_loader.py", "demo/_pyinstaller/hook-demo.py"),
        *(f"{library}.so", f"{library}.json"),
        *("demo/lib/cpu/licenses/keel.txt", "demo/lib/cpu/licenses/torch.txt"),
    }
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


def test_another_sdist_in_the_same_folder_is_compiled_anew(tmp_path):
    project, marker = write_project(tmp_path / "demo-1.2"), "a text of the second sdist"
    (project / "PKG-INFO").write_text("Metadata-Version: 2.2\nName: demo\nVersion: 1.2\n")
    for text in ("", marker):
        (project / "op.cpp").write_text(f'#include <cstdio>\nint shown = std::puts("{text}");')
        os.utime(project / "op.cpp", (1e9, 1e9))
        assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 0
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert marker.encode() in wheel.read("demo/lib/cpu/libdemo_ops.so")


def built_bytes(project):
    assert main(["build", str(project), "--out", str(project / "dist")]) == 0
    return next(project.glob("dist/*.whl")).read_bytes()


MARKED = """
#include <cstdio>
#if defined(MARK) || __has_include(<mark.h>)
int shown = std::puts("marked");
#endif
"""
FINDS_A_HEADER = """
find_path(FOUND mark.h PATHS ENV HOST_HEADERS NO_CMAKE_FIND_ROOT_PATH)
if(FOUND)
  target_include_directories(ops PRIVATE "${FOUND}")
endif()
"""


def test_no_setting_of_one_build_stays_for_the_next(tmp_path, monkeypatch):
    project = write_project(tmp_path / "project", source=MARKED)
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write(FINDS_A_HEADER)
    (tmp_path / "mark.h").touch()
    clean = built_bytes(project)
    for name, value in {
        "CXXFLAGS": "-DMARK",
        "SKBUILD_CMAKE_DEFINE": "CMAKE_CXX_FLAGS_RELEASE=-DMARK",
        "HOST_HEADERS": str(tmp_path),
        "CPATH": str(tmp_path),
    }.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert built_bytes(project) != clean, name
        assert built_bytes(project) == clean, name


def test_a_shared_dependency_that_cannot_be_found_is_named(tmp_path, capfd, monkeypatch):
    source = 'extern "C" int extra();\nint used = extra();'
    project = write_project(tmp_path / "project", source=source)
    compiler = [*shlex.split(toolchain.environment("cpu")["CC"]), "-shared", "-xc", "-"]
    compiler += ["-Wl,-soname,libextra.so", "-o", tmp_path / "libextra.so"]
    subprocess.run(compiler, input=b"int extra(void) { return 1; }", check=True)
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write(f'target_link_libraries(ops PRIVATE "{tmp_path}/libextra.so")')
    assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 1
    said = capfd.readouterr().err
    assert "libdemo_ops.so needs libextra.so, which can't be found" in said.splitlines()[-1]
    assert "too-recent" not in said
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert b"demo.libs/libextra-" in built_bytes(project)


def test_a_job_needs_no_pyproject_toml_and_names_its_architecture(tmp_path):
    (tmp_path / "setup.py").write_text(
        "import setuptools\nsetuptools.setup(name='old', version='2')"
    )
    (wheel,) = build_wheel(Job(tmp_path, tmp_path, None, "x86_64"), tmp_path / "out")
    assert wheel.name == "old-2-py3-none-any.whl"
    with pytest.raises(InputError, match="no compiler is pinned for riscv64"):
        build_wheel(Job(tmp_path, tmp_path, backends.DEFAULT, "riscv64"), tmp_path / "out")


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
        (["--container", "--format", "conda"], "--container applies to wheels"),
        (["--container", "--backend", "xpu"], "has no compiler for xpu"),
        (["--backend", "rocm"], "ROCM_PATH is docs, which has no llvm/bin/clang++"),
        (["wheels/kit", "--receipt", "ci"], "has no receipts"),
    ],
)
def test_a_call_that_cannot_be_used(tmp_path, capfd, monkeypatch, arguments, message):
    monkeypatch.chdir(REPOSITORY)
    monkeypatch.setenv("ROCM_PATH", "docs")
    assert main(["build", *arguments, "--out", str(tmp_path)]) == 2
    assert message in capfd.readouterr().err


def test_an_unreachable_index_is_named_as_the_cause(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "nowhere").as_uri())
    assert main(["build", str(REPOSITORY / "wheels/kit"), "--out", str(tmp_path / "dist")]) == 1
    last = capfd.readouterr().err.splitlines()[-1]
    assert last.startswith("keel: error: installing hatchling")
    assert "Check the network, and the package index" in last


@pytest.mark.parametrize("kind", ["wheel", "conda"])
def test_a_cache_that_the_compiler_cannot_use_is_refused(tmp_path, capfd, monkeypatch, kind):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "my cache"))
    assert main(["build", str(REPOSITORY), "--format", kind, "--out", str(tmp_path)]) == 2
    assert "has a space. Set KEEL_CACHE" in capfd.readouterr().err


def test_a_full_disk_is_named_as_the_cause(tmp_path, capfd, monkeypatch):
    project = write_project(tmp_path, source="#error stands for a compiler that can't write")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=4096))
    assert main(["build", str(project), "--out", str(tmp_path / "dist")]) == 2
    assert "is full (0 MiB free). Free some space" in capfd.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("tracked", [True, False])
def test_staging_takes_sources_and_leaves_environments_and_outputs(tmp_path, tracked):
    project = tmp_path / "repository" / "project"
    for name in ("pyproject.toml", "recipe/meta.yaml", ".pixi/x", "dist/x", "src/build/x.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    (project.parent / ".gitignore").write_text(".pixi\ndist\n")
    subprocess.run(["git", "init", "-q"], cwd=project.parent, check=True)
    if tracked:
        subprocess.run(["git", "add", "pyproject.toml"], cwd=project, check=True)
    top = staging.stage(project, project / "recipe", tmp_path / "copy")
    assert top == (project.parent if tracked else project)
    copy = tmp_path / "copy" / project.relative_to(top)
    found = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()}
    assert found == {"pyproject.toml", "recipe/meta.yaml", "src/build/x.py"}


def test_the_kits_recipe_has_the_dependencies_of_its_wheel():
    listed = toml_file.read(REPOSITORY / "wheels/kit/pyproject.toml").table("project")
    on_conda_forge = {"build": "python-build", "uv": "python-uv"}
    wanted = {
        f"{on_conda_forge.get(requirement.name, requirement.name)} {requirement.specifier}"
        for requirement in map(Requirement, listed.words("dependencies"))
    }
    recipe = (REPOSITORY / "recipes/torchkeel-kit/meta.yaml").read_text()
    run = re.findall(r"- (.+)", recipe.partition("  run:")[2].partition("\n\n")[0])
    assert set(run) == {*wanted, f"python {listed.values['requires-python']}"}


def test_pip_installs_from_git_with_the_machines_compiler(tmp_path):
    (tmp_path / "least.toml").write_text(LEAST_RECEIPT)
    uv, python, source = map(shlex.quote, (find_uv_bin(), sys.executable, REPOSITORY.as_uri()))
    sh(
        f"{uv} venv --seed -p {python} env && env/bin/pip install --no-deps -t site git+{source}",
        tmp_path,
        CXX=shutil.which("g++"),
        KEEL_CACHE=tmp_path / "cache",
        KEEL_RECEIPT=tmp_path / "least.toml",
    )
    # It took torch's headers, and not torch.
    assert 1e5 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 5e6
    code = """
        import torch, torchkeel
        offs = torch.tensor([1])
        print(torchkeel.grouped_mm(torch.ones(1, 3), torch.ones(1, 3, 1), offs=offs).item())
        print(torchkeel.__file__)
    """
    expected = ["3.0", str(tmp_path / "site/torchkeel/__init__.py")]
    assert output_of(code, path=[tmp_path / "site"]).splitlines() == expected
