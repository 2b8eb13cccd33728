"""The whole command on wheels, beside stand-ins for torch 2.10 and 2.16."""

import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shell import served

from ..audit import builders as make
from ..audit.builders import SHIM_2_10, SHIM_2_13, library, stable
from ..audit.running import keel
from . import fake_torch

pytestmark = pytest.mark.lengthy


@pytest.fixture(autouse=True)
def _only_the_stand_in_index(index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.as_uri())


def extension(libraries=None, requires=("torch>=2.10,<2.17",), *, name="ext", init="", **options):
    package = name.replace("-", "_")
    libraries = {"libk.so": stable(SHIM_2_10)} if libraries is None else libraries
    files = {f"{package}/{file}": binary for file, binary in libraries.items()}
    files[f"{package}/__init__.py"] = init
    return make.wheel(Path.cwd() / "dist", files, requires, name=name, **options)


def matrix(*words, torch="2.10"):
    """The exit status, and the cells of all the artifacts."""
    result = keel("matrix", *words, "--torch", torch, "--json")
    assert result.out, result.err
    return result.status, [cell for artifact in result.artifacts for cell in artifact["cells"]]


def statuses(cells):
    return [cell["status"] for cell in cells]


def on_load(statement):
    headers = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdlib", "unistd"))
    return stable(code=f"{headers}__attribute__((constructor)) void start(void) {{ {statement}; }}")


def with_cuda_code():
    return make.with_section(".nv_fatbin", make.fatbin((2, 80, 0)))


def test_oldest_and_newest_follow_the_declared_range():
    wheel = extension()
    result = keel("matrix", wheel, "--test", "python -c 'import ext'", "--json")
    (report,) = result.artifacts
    assert report["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    found = [(c["torch"], c["python"][:4], c["status"]) for c in report["cells"]]
    assert (result.status, found) == (
        0,
        [("2.10.0", "3.10", "passed"), ("2.16.0", "3.13", "passed")],
    )


def test_a_release_named_outright_runs_outside_the_range_and_torch_stays():
    wheel = extension({"libk.so": stable(SHIM_2_13)}, ["torch>=2.16"])
    status, cells = matrix(wheel, torch="2.10,2.16")
    assert (status, statuses(cells)) == (1, ["failed", "loads"])
    assert (cells[0]["torch"], cells[0]["in_declared_range"]) == ("2.10.0", False)
    assert f"undefined symbol: {SHIM_2_13}" in cells[0]["reason"]


def test_latest_is_the_indexs_newest_even_beyond_the_kits_facts(tmp_path, monkeypatch):
    versions = {"2.16.0": (SHIM_2_10,), "2.99.1": (SHIM_2_10,)}
    monkeypatch.setenv("UV_DEFAULT_INDEX", fake_torch.index(tmp_path / "later", versions))
    status, (cell,) = matrix(extension(requires=["torch>=2.10"]), torch="latest")
    assert (status, cell["torch"], cell["status"]) == (0, "2.99.1", "loads")


def test_all_skips_what_is_not_declared_and_the_grid_shows_it():
    result = keel("matrix", extension(requires=["torch==2.10.0"]), "--torch", "all")
    header, row = (line.split() for line in result.out.splitlines()[-2:])
    assert (result.status, header[3:6]) == (0, ["2.9", "2.10", "2.11"])
    assert row[:6] == ["ext", "1.0", "pypi", "skipped", "loads", "skipped"]


@pytest.mark.parametrize(("kind", "needs"), [("rocm", "libtorch_hip.so"), ("xpu", "libsycl.so.8")])
def test_a_backend_for_another_build_of_torch_runs_only_beside_a_named_index(index, kind, needs):
    backend = extension({"libk.so": stable(needs=(needs,))}, ["ext==1.0"], name=f"ext-{kind}")
    status, cells = matrix(extension(), backend)
    assert (status, statuses(cells)) == (0, ["loads", "skipped"])
    assert f"built for {kind}; name an index of those with --index" in cells[1]["reason"]
    status, cells = matrix(extension(), backend, "--index", index)
    assert (status, statuses(cells)) == (1, ["loads", "failed"])
    assert needs in cells[1]["reason"]


def test_cuda_for_aarch64_skips_the_release_that_pypi_has_only_for_the_cpu():
    binary = make.for_aarch64(stable(needs=("libtorch_cuda.so",)))
    status, (cell,) = matrix(extension({"libk.so": binary}, tag="py3-none-manylinux_2_28_aarch64"))
    assert (status, cell["status"]) == (2, "skipped")
    assert "built for cuda; name an index" in cell["reason"]


def test_a_cell_that_cannot_be_set_up_is_no_pass_and_the_rest_run():
    status, cells = matrix(extension(), "--junit", "out/junit.xml", torch="2.10,2.13")
    assert (status, statuses(cells)) == (2, ["loads", "setup-error"])
    assert "torch==2.13.0" in cells[1]["reason"]
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors"), suite.get("failures")) == ("2", "1", "0")


def test_the_index_option_supplies_torch(index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", tmp_path.as_uri())
    assert statuses(matrix(extension())[1]) == ["setup-error"]
    assert statuses(matrix(extension(), "--index", index)[1]) == ["loads"]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [("raise(SIGSEGV)", "crashed"), ("for (;;) pause()", "timeout"), ("exit(0)", "failed")],
)
def test_a_library_that_takes_its_process_down_is_that_cells_result(statement, expected):
    bad = extension({"liba.so": on_load(statement), "libb.so": stable()})
    status, cells = matrix(bad, extension(name="other"), "--timeout", 3)
    assert (status, statuses(cells)) == (1, [expected, "loads"])
    assert statuses(cells[0]["steps"]) == [expected, "passed", "passed"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [("exit 3", "failed"), ("python -c 'import os; os.abort()'; exit $?", "crashed")],
)
def test_the_test_commands_result(command, expected):
    status, cells = matrix(extension(), "--test", command)
    assert (status, statuses(cells)) == (1, [expected])


HANG = "sleep 60 & echo $! > {project}/pid"


def the_hung_child_ends():
    for _ in range(100):
        try:
            if Path("/proc", Path("pid").read_text().strip(), "stat").read_text().split()[2] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return Path("pid").exists()
        time.sleep(0.05)
    return False


def test_a_hung_test_is_stopped_with_its_children():
    _, cells = matrix(extension(), "--test", f"{HANG}; wait", "--timeout", 3)
    assert (statuses(cells), the_hung_child_ends()) == (["timeout"], True)


@pytest.mark.parametrize(("name", "status"), [("TERM", 143), ("HUP", 129)])
def test_a_signal_to_keel_stops_the_test(name, status):
    command = ["env", "--default-signal", sys.executable, "-m", "torchkeel_kit", "matrix"]
    command += [extension(), "--torch", "2.10", "--test", f"{HANG}; kill -{name} $PPID; wait"]
    assert (subprocess.run(command, check=False).returncode, the_hung_child_ends()) == (
        status,
        True,
    )


def test_a_daemon_of_the_test_ends_with_its_cell():
    _, cells = matrix(extension(), "--test", f"setsid {HANG}; sleep .2")
    assert (statuses(cells), the_hung_child_ends()) == (["passed"], True)


def test_no_report_holds_a_secret(monkeypatch):
    monkeypatch.setenv("MIRROR", "https://me:hunter2@example.org/t/hunter3/a?key=hunter4")
    # The part of the output that is kept starts within the address.
    test = "echo $MIRROR; head -c 32680 /dev/zero | tr '\\0' x; echo; echo $MIRROR; false"
    files = ["--report", "matrix.json", "--junit", "junit.xml"]
    result = keel("matrix", extension(), "--torch", "2.10", "--test", test, *files)
    for text in (result.out, Path("matrix.json").read_text(), Path("junit.xml").read_text()):
        assert ("****@example.org/t/****/a?key=****" in text, "hunter" in text) == (True, False)


def test_a_channel_that_fails_does_not_show_its_password(tmp_path, monkeypatch):
    with served(tmp_path) as server:
        monkeypatch.setenv("KEEL_CONDA_CHANNEL", server.url.replace("//", "//me:hunter2@"))
        files = ["--report", "matrix.json", "--junit", "junit.xml"]
        result = keel("matrix", extension(), "--source", "conda-forge", *files)
    assert (result.status, bool(server.requests)) == (2, True)
    reports = [Path("matrix.json").read_text(), Path("junit.xml").read_text()]
    for text in (result.out + result.err, *reports):
        assert ("****@127.0.0.1" in text, "hunter2" in text) == (True, False)


def test_an_import_can_fail_although_the_libraries_load():
    status, (cell,) = matrix(extension(init="from torch import removed"), "--test", "true")
    assert (status, statuses(cell["steps"])) == (1, ["passed", "failed"])
    assert cell["reason"].startswith("import ext: ImportError")


def test_a_compiled_module_outside_any_package_is_imported_after_torch():
    # A PyModuleDef starts with its reference count, and has its name in the sixth word.
    code = """
        void *PyModuleDef_Init(void *), *definition[13] = {(void *)1, [5] = "bare"};
        void *PyInit_bare(void) { return PyModuleDef_Init(definition); }
    """
    wheel = make.wheel(Path.cwd(), {"bare.abi3.so": stable(SHIM_2_10, code=code)}, ["torch"])
    status, (cell,) = matrix(wheel)
    assert (status, [step["kind"] for step in cell["steps"]]) == (0, ["load", "import"])


def test_artifacts_that_depend_on_each_other_come_from_the_named_files(index):
    fake_torch.publish(index, make.wheel(index / "ext", {"ext/__init__.py": "1 / 0"}, ()))
    base = extension(init="import os; os.environ['BASE_IMPORTED'] = '1'")
    backend = extension(
        {"libk.so": on_load('if (!getenv("BASE_IMPORTED")) abort()')}, ["ext==1.0"], name="ext-cuda"
    )
    status, cells = matrix(backend, base, "--test", "echo ran >> {project}/log")
    assert (status, statuses(cells), Path("log").read_text()) == (0, ["passed"] * 2, "ran\n")
    alone = keel("matrix", backend)
    assert (alone.status, "won't take from an index" in alone.err) == (2, True)
    mixed = keel("matrix", backend, extension(version="2.0"))
    assert (mixed.status, "Name files of one build" in mixed.err) == (2, True)


def test_gpu_code_passes_only_on_its_device(monkeypatch):
    wheels = [extension(), extension({"k.so": with_cuda_code()}, ["ext==1.0"], name="ext-cuda")]
    test = ["--test", 'echo $KEEL_DEVICE >> {project}/log; test -z "$BREAK" -o $KEEL_DEVICE = cpu']
    status, cells = matrix(*wheels, *test, "--junit", "junit.xml")
    assert (status, statuses(cells)) == (0, ["passed", "device-absent"])
    assert len(ElementTree.parse("junit.xml").findall(".//skipped")) == 1
    assert "loads; device absent" in keel("matrix", *wheels, "--torch", "2.10").out
    monkeypatch.setenv("FAKE_GPU", "1")
    assert statuses(matrix(*wheels, *test)[1]) == ["passed", "passed"]
    assert Path("log").read_text().split() == ["cpu", "cpu", "cuda"]
    monkeypatch.setenv("BREAK", "1")
    assert statuses(matrix(*wheels, *test)[1]) == ["passed", "failed"]


def test_the_projects_tests_run_outside_the_checkout_on_its_own_artifacts(index, monkeypatch):
    fake_torch.publish(index, make.wheel(index / "helper", {"helper.py": ""}, (), name="helper"))
    project = Path("my project").absolute()
    project.mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("PYTHONPATH", str(project))
    Path("ext.py").write_text("raise SystemExit('the checkout was imported')")
    Path("check").write_text("import ext, helper, os; assert 'my project' not in os.getcwd()")
    Path("pyproject.toml").write_text(
        '[project]\nname = "ext"\n[tool.keel]\n'
        'test-command = "python - < {project}/check"\ntest-requires = ["helper"]\n'
    )
    assert statuses(matrix(extension(), extension(name="other"))[1]) == ["passed", "loads"]
    _, (cell,) = matrix(extension(), "--test-requires", "absent-helper")
    assert (cell["status"], "absent-helper" in cell["reason"]) == ("setup-error", True)


def test_a_cell_leaves_nothing_to_the_next():
    assert statuses(matrix(extension(name="first"))[1]) == ["loads"]
    assert statuses(matrix(extension(init="import first"))[1]) == ["failed"]


@pytest.mark.parametrize(("body", "expected"), [("print('usage')", "loads"), ("1 / 0", "failed")])
def test_a_pure_tool_is_imported_and_asked_for_help_without_torch(body, expected):
    files = {
        "tool/__init__.py": f"def main(): {body}",
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\nTool = tool:main\n",
    }
    wheel = make.wheel(Path.cwd(), files, (), name="tool", tag="py3-none-any")
    _, (cell, _) = matrix(wheel, extension(), "--test", "python -c 'import torch'")
    assert (cell["status"], cell["torch"]) == (expected, None)
    assert [step["kind"] for step in cell["steps"]] == ["import", "script"]


def test_siblings_alternatives_and_the_hosts_libraries():
    core = stable(defines=("helper",), soname="libcore.so")
    libraries = {
        "libcore.so": core,
        "libnamed.so": library(("helper",), ("libcore.so",)),
        "libunnamed.so": library(("helper",)),
        "libk_cuda11.so": stable(needs=("libcudart.so.11.0",)),
        "libk_cuda12.so": stable(),
    }
    optional = {"libk.so": stable(), "libvideo.so": stable(needs=("libvideo-codec.so.1",))}
    wheels = [extension(libraries), extension(optional, name="optional")]
    status, cells = matrix(*wheels)
    assert (status, statuses(cells)) == (0, ["device-absent", "host-library-absent"])
    assert [s["subject"] for s in cells[0]["steps"] if s["status"] != "passed"] == [
        "ext/libk_cuda11.so"
    ]
    assert statuses(matrix(extension({"k.so": optional["libvideo.so"]}))[1]) == ["failed"]


@pytest.mark.parametrize("route", ["loader's cache", "LD_LIBRARY_PATH", "RPATH"])
def test_the_hosts_cuda_does_not_make_a_library_load(tmp_path, monkeypatch, route):
    name, host = "libcudart.so.99", tmp_path / "host"
    host.mkdir()
    (host / name).write_bytes(library(soname=name))
    flags = ()
    if route == "LD_LIBRARY_PATH":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(host))
    else:
        # The loader searches a RUNPATH just before its cache, which a test can't write to.
        tags = "disable" if route == "RPATH" else "enable"
        flags = (f"-Wl,-rpath,{host},--{tags}-new-dtags",)
        (host / "ldconfig").write_text(f"#!/bin/sh\nprintf '\\t{name} (libc6) => {host}\\n'\n")
        (host / "ldconfig").chmod(0o755)
        monkeypatch.setenv("PATH", f"{host}:{os.environ['PATH']}")
    status, (cell,) = matrix(extension({"libk.so": stable(needs=(name,), flags=flags)}))
    cause = {"RPATH": "from the host", "LD_LIBRARY_PATH": "No such file"}.get(route, "is hidden")
    assert (status, name in cell["reason"], cause in cell["reason"]) == (1, True, True)


def test_the_driver_stays_visible(tmp_path, monkeypatch):
    (tmp_path / "libnvidia-stand-in.so.1").write_bytes(library())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    wheel = extension({"libk.so": stable(needs=("libnvidia-stand-in.so.1",))})
    assert statuses(matrix(wheel)[1]) == ["loads"]


def test_names_and_output_stay_plain_text():
    wheel = extension({"[red]<b>&\u2028.so": stable(SHIM_2_13)}, init=r"exit('\x00\x1b[2J]]>')")
    result = keel("matrix", wheel, "--torch", "2.10", "--junit", "junit.xml")
    assert r"[red]<b>&\u2028.so" in result.out
    assert not {"\x1b", "\0"} & set(result.out + result.err)
    case = ElementTree.parse("junit.xml").find(".//testcase")
    assert r"[red]<b>&\u2028.so" in case.find("failure").get("message")
    assert r"\x00\x1b[2J]]>" in case.find("system-out").text


@pytest.mark.parametrize(
    ("options", "words", "cause"),
    [
        ({}, ["--torch", "freshest"], "'freshest' is not a release"),
        ({}, ["--timeout", "0"], "--timeout must be"),
        ({"tag": "py3-none-manylinux_2_28_s390x"}, [], "not for this machine"),
        ({"requires": ["torch<2"]}, [], "has no torch in the range"),
        ({"requires": ["torch<2"]}, ["--torch", "all"], "nothing could be run"),
        ({"tag": "cp310-cp310-linux_x86_64"}, ["--torch", "2.10,2.16"], "beside torch 2.16"),
    ],
)
def test_unusable_calls(options, words, cause):
    result = keel("matrix", extension(**options), *words)
    assert (result.status, cause in result.err) == (2, True), result.err


def test_a_bare_library_cannot_be_installed():
    Path("libk.so").write_bytes(stable())
    result = keel("matrix", "libk.so")
    assert (result.status, "Name a wheel or a conda package" in result.err) == (2, True)
