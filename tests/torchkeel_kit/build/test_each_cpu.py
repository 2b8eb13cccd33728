"""EACH_CPU, and the check that all other code runs on any CPU."""

from pathlib import Path

import pytest

from dependent import append, edit, new_project, unpacked
from processes import run_python
from torchkeel_kit.cli import main

pytestmark = pytest.mark.network

WIDTH = """
#include <keel/cpu.h>
template <class Cpu>
int width();
"""
COMPILED_FOR = """
template <>
int width<keel::cpu::This>() { return __BIGGEST_ALIGNMENT__; }
"""
ASKS = """
STABLE_TORCH_LIBRARY_FRAGMENT(wide, m) { m.def("width() -> int"); }
static int64_t best() { return keel::cpu::with_best([](auto c) { return width<decltype(c)>(); }); }
STABLE_TORCH_LIBRARY_IMPL(wide, CompositeExplicitAutograd, m) { m.impl("width", TORCH_BOX(&best)); }
"""


def build(project):
    return main(["build", str(project), "--out", str(project / "dist")])


def test_each_instruction_set_has_its_own_code_and_passes_the_projects_tests(tmp_path):
    project = new_project(tmp_path / "wide")
    append(project / "csrc" / "swiglu_cpu.cpp", WIDTH + COMPILED_FOR)
    append(project / "csrc" / "ops.cpp", WIDTH + ASKS)
    append(project / "tests" / "test_swiglu.py", "print('width', torch.ops.wide.width())\n")
    assert build(project) == 0
    site = unpacked(next(project.glob("dist/*.whl")), tmp_path / "site")
    flags = Path("/proc/cpuinfo").read_text().split()
    present = 64 if "avx512vl" in flags else 32 if "avx2" in flags else 16
    options = ("-m", "pytest", "-qs", "-p", "no:cacheprovider", "-k", "not tracing", "tests")
    for cap, width in {"": 64, "AVX2": 32, "portable": 16}.items():
        done = run_python(*options, path=[site], cwd=project, KEEL_CPU=cap)
        assert done.returncode == 0, done.stdout
        assert f"width {min(width, present)}\n" in done.stdout
    done = run_python("-c", "import wide, torch; torch.ops.wide.width()", path=[site], KEEL_CPU="x")
    assert "KEEL_CPU is 'x'. Unset it, or choose from: portable, avx2, avx512." in done.stderr


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("", "-march=x86-64-v2"),
        ("target_compile_options(ops PRIVATE -mavx2)", ""),
        ("set_source_files_properties(csrc/ops.cpp PROPERTIES COMPILE_OPTIONS -mbmi2)", ""),
    ],
)
def test_baseline_code_that_needs_more_fails_the_build(tmp_path, capfd, monkeypatch, line, flags):
    project = new_project(tmp_path / "p")
    (project / "csrc" / "ops.cpp").write_text("")
    edit(project / "CMakeLists.txt", " EACH_CPU csrc/swiglu_cpu.cpp", "")
    append(project / "CMakeLists.txt", line)
    monkeypatch.setenv("CXXFLAGS", flags)
    assert build(project) == 1
    assert "need more than a plain x86-64 CPU" in capfd.readouterr().err
    assert not [*project.glob("dist/*")]


def test_code_that_would_run_at_load_fails_the_build(tmp_path, capfd):
    project = new_project(tmp_path / "p")
    (project / "csrc" / "ops.cpp").write_text("")
    code = "#include <cstdlib>\nstatic volatile int early = std::rand();\n"
    (project / "csrc" / "swiglu_cpu.cpp").write_text(code)
    assert build(project) == 1
    assert "has code that runs as the library loads" in " ".join(capfd.readouterr().err.split())
