"""`keel_add_library(... LAZY)`, on the project in lazy_project/."""

import json
import shutil
from pathlib import Path

import pytest

from processes import output_of
from projects import INIT, SYSTEM_LIBRARIES, cmake, linkage

pytestmark = pytest.mark.network

LAZY = "demo/lib/cpu/lazy/libdemo_heavy.so"
PRELUDE = """
        import os, threading, time, torch, demo
        def twice(count=2):
            try:
                return torch.ops.demo.twice(torch.ones(count)).tolist()
            except RuntimeError as error:
                error = demo._loader.translate(error)
                return f"{type(error).__name__}: {error}"
        def mapped():
            return "libdemo_heavy" in open("/proc/self/maps").read()
"""


def build(folder, *definitions, edits=(), **variables):
    """Builds a copy of the project with `edits` made. Returns success, the output and the site."""
    source = shutil.copytree(Path(__file__).parent / "lazy_project", folder / "source")
    for name, old, new in edits:
        text = (source / name).read_text()
        assert old in text
        (source / name).write_text(text.replace(old, new))
    built, output = cmake(source, folder / "build", *definitions, **variables)
    if built:
        (folder / "build/site/demo/__init__.py").write_text(INIT)
    return built, output, folder / "build/site"


def site_of(folder, *definitions, **options):
    built, output, site = build(folder, *definitions, **options)
    assert built, output
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return site_of(tmp_path_factory.mktemp("lazy"))


def run(code, site, **options):
    return output_of(PRELUDE + code, path=[site], **options).splitlines()


def test_each_library_has_its_own_kernels_and_exports(site):
    needed, search_paths, exported = linkage(site / LAZY)
    assert (needed - SYSTEM_LIBRARIES, search_paths) == (set(), [])
    assert exported == ["keel_lazy_table_heavy"]
    needed, _, exported = linkage(site / "demo/lib/cpu/libdemo_ops.so")
    assert (needed - SYSTEM_LIBRARIES, exported) == ({"libtorch_cpu.so"}, [])
    manifests = (json.loads(path.read_text()) for path in site.rglob("*.json"))
    units = {manifest["name"]: manifest["receipt"]["units"] for manifest in manifests}
    assert units == {"ops": [], "heavy": ["scale.float"]}


def test_it_is_loaded_at_first_use_from_beside_its_caller(site, tmp_path):
    for decoy in (tmp_path / "libdemo_heavy.so", tmp_path / "lazy/libdemo_heavy.so"):
        decoy.parent.mkdir(exist_ok=True)
        decoy.write_text("not this one")
    code = f"""
        os.chdir({str(tmp_path)!r})
        print(torch.ops.demo.light(torch.ones(3)), mapped())
        print(twice(), mapped())
        print(twice(0))
    """
    assert run(code, ".", cwd=site, LD_LIBRARY_PATH=str(tmp_path)) == [
        "6 False",
        "[2.0, 2.0] True",
        "RuntimeError: twice: x is empty.",
    ]


def test_threads_and_a_fork_in_the_midst_of_the_one_load(site, tmp_path):
    code = """
        import signal
        barrier, results = threading.Barrier(8), []
        def first_call():
            barrier.wait()
            results.append(twice())
        threads = [threading.Thread(target=first_call) for _ in range(8)]
        for thread in threads:
            thread.start()
        while not os.path.exists(os.environ["DEMO_LOAD_LOG"]):
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(60)
            print(twice(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        for thread in threads:
            thread.join()
        print(results)
    """
    log = tmp_path / "log"
    assert run(code, site, DEMO_LOAD_LOG=str(log)) == ["[2.0, 2.0]", str([[2.0, 2.0]] * 8)]
    assert log.read_text() == "load\n"


def test_a_broken_library_gives_one_error_until_it_is_mended(site, tmp_path):
    good = (site / LAZY).read_bytes()
    newer = [
        ("heavy.h", "kVersion = 1", "kVersion = 2"),
        ("heavy.h", "> scale;", "> scale, again;"),
        ("heavy.cpp", "<scale_if_ready>", "<scale_if_ready>, keel::lazy::entry<scale_if_ready>"),
    ]
    no_sections = good[:40] + bytes(8) + good[48:60] + bytes(4) + good[64:]
    faults = [
        (None, "it is missing"),
        (b"", "it is not a shared library"),
        (b"version 1 of a pointer to a large file\n" * 3, "it is not a shared library"),
        (good[:-1], "it is cut short"),
        (no_sections[:5000], "it is cut short"),
        (good.replace(b"usleep", b"unkept"), "undefined symbol: unkept"),
        (good.replace(b"table_heavy", b"table_other"), "it lacks the symbol keel_lazy_table_heavy"),
        (good.replace(b"demo 1.2", b"demo 1.3"), "it is from demo 1.3 (cpu)"),
        (
            (site_of(tmp_path / "newer", edits=newer) / LAZY).read_bytes(),
            "its table is version 2 with 2 functions, not version 1 with 1 functions",
        ),
    ]
    for index, content in enumerate([*(content for content, _ in faults), good]):
        if content is not None:
            (tmp_path / f"{index}.so").write_bytes(content)
    copy = shutil.copytree(site, tmp_path / "site")
    (copy / LAZY).unlink()
    code = f"""
        for index in range({len(faults) + 1}):
            if index > 0:
                os.replace(f"{{index}}.so", {str(copy / LAZY)!r})
            assert twice() == twice() and torch.ops.demo.light(torch.ones(3)) == 6
            print(twice())
    """
    *errors, mended = run(code, copy, cwd=tmp_path)
    for error, (_, reason) in zip(errors, faults, strict=True):
        assert error.startswith(f"UnsupportedError: {copy / LAZY} can't be loaded: ")
        assert reason in error
        assert error.endswith(". Reinstall demo 1.2 (cpu).")
    assert mended == "[2.0, 2.0]"


# With no catalogue to share out, the two libraries may be added in either order.
OPS_FIRST = [
    ("CMakeLists.txt", "\n  CATALOGUE kernels.toml FAMILIES scaling", ""),
    ("CMakeLists.txt", "keel_add_library(ops BACKEND cpu SOURCES ops.cpp both.cpp", "#"),
    ("CMakeLists.txt", "(.)", "(.)\nkeel_add_library(ops BACKEND cpu SOURCES ops.cpp both.cpp)"),
    (
        "heavy.cpp",
        "template <class T>\nvoid scale(T* values, int64_t count);",
        '#include "scale.h"',
    ),
]


@pytest.mark.parametrize("edits", [[], OPS_FIRST], ids=["catalogue", "ops-first"])
def test_the_same_code_links_in_directly(tmp_path, edits):
    site = site_of(tmp_path, "-DKEEL_LAZY=OFF", edits=edits)
    assert {path.stem for path in (site / "demo/lib/cpu").iterdir()} == {"libdemo_ops", "licenses"}
    assert linkage(site / "demo/lib/cpu/libdemo_ops.so")[2] == []
    code = """
        print(twice(), mapped(), twice(0))
    """
    assert run(code, site) == ["[2.0, 2.0] False RuntimeError: twice: x is empty."]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("heavy.cpp", "KEEL_LAZY_EXPORT", "//"), "keel_lazy_table_heavy: undefined version"),
        (
            ("heavy.cpp", "  scale(v", "  heavy->scale(v"),
            "undefined reference to `keel_lazy_heavy'",
        ),
        (("heavy.h", "> scale;", "> scale, forgotten;"), "could not convert"),
        (("heavy.h", "<float*,", "<std::string,"), "only numbers, pointers and plain structs"),
        (("CMakeLists.txt", "FAMILIES scaling", "FAMILIES scalng"), "Did you mean 'scaling'?"),
        (("CMakeLists.txt", "FAMILIES scaling", "KERNELS scal"), "Did you mean 'scale'?"),
        (("CMakeLists.txt", " FAMILIES scaling", ""), "Give all three together"),
        (("CMakeLists.txt", "(heavy", "(too-heavy"), "Use only letters, digits and '_'"),
        (("CMakeLists.txt", "(.)", "(.)\nset(KEEL_LAZY never)"), "Choose from: ON, OFF"),
        (
            (
                "CMakeLists.txt",
                "(.)",
                "(.)\nkeel_add_library(early BACKEND cpu SOURCES ops.cpp CATALOGUE kernels.toml)",
            ),
            "Add heavy before it",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_stops_the_build(tmp_path, edit, message):
    built, output, _ = build(tmp_path, edits=[edit])
    assert not built
    assert message in output
