"""What a wheel with other people's libraries holds, says of itself, and leaves for a debugger."""

import hashlib
import json
import re
import subprocess
import zipfile
from types import SimpleNamespace

import pytest
from elftools.elf.elffile import ELFFile

from dependent import (
    SUMS,
    append,
    bill_of,
    dependent_project,
    edit,
    new_project,
    parts_of,
    unpacked,
)
from processes import output_of, run_python
from projects import SYSTEM_LIBRARIES, linkage
from shell import sh
from torchkeel_kit import conda, toolchains
from torchkeel_kit.cli import main

pytestmark = pytest.mark.network

COMMIT = (
    "git add -A && git -c user.name=- -c user.email=-@localhost commit -qm . && git rev-parse @"
)
CALL = "import sums, torch; print(torch.ops.sums.sums())"


def build(project, *options, status=0):
    assert (
        main(["build", str(project), "--out", str(project / "dist"), *map(str, options)]) == status
    )


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    project = dependent_project(tmp_path_factory.mktemp("shipped") / "sums")
    commit = sh(f"git init -q && {COMMIT}", project).split()[-1]
    build(project, "--format", "wheel", "--format", "sdist")
    (wheel,) = project.glob("dist/*.whl")
    site = unpacked(wheel, project.parent / "site")
    library = site / "sums" / "lib" / "cpu" / "libsums_ops.so"
    return SimpleNamespace(project=project, commit=commit, wheel=wheel, site=site, library=library)


def test_it_runs_on_what_it_brings(shipped):
    assert output_of(CALL, path=[shipped.site]) == SUMS
    (bundled,) = shipped.site.glob("sums.libs/*")
    assert bundled.name.startswith("libzstd-")
    needed, _, exported = linkage(shipped.library)
    assert (needed - SYSTEM_LIBRARIES, exported) == ({"libtorch_cpu.so", bundled.name}, [])


def test_its_bill_has_each_part_with_version_hash_and_licence(shipped):
    bill = bill_of(shipped.site)
    parts = parts_of(bill)
    licences = {"xxhash": "BSD-2-Clause", "zlib": "Zlib", "zstd": "BSD-3-Clause"}
    for name, licence in {**licences, "torch-headers": "BSD-3-Clause"}.items():
        assert parts[name]["licenses"] == [{"expression": licence}]
        assert re.match(r"\d+\.\d", parts[name]["version"])
        assert len(parts[name]["hashes"][0]["content"]) == 64
        assert (
            "opyright" in (shipped.site / parts[name]["properties"][0]["value"]).read_text()
            or name == "zlib"
        )
    digest = hashlib.sha256(shipped.library.read_bytes()).hexdigest()
    assert parts["sums/lib/cpu/libsums_ops.so"]["hashes"][0]["content"] == digest
    own = bill["metadata"]["component"]
    assert own["licenses"] == [{"expression": "MIT"}]
    assert own["pedigree"] == {"commits": [{"uid": shipped.commit}]}
    tools = {tool["name"] for tool in bill["metadata"]["tools"]["components"]}
    assert {"gxx_impl_linux-64", "scikit-build-core", "torchkeel-kit"} <= tools
    manifest = json.loads(shipped.library.with_suffix(".json").read_text())
    assert manifest["source"] == {"commit": shipped.commit}
    assert any(
        re.fullmatch(r"cpu:gxx_impl_linux-64 ==13[\d.]+ \w+", s) for s in manifest["toolchain"]
    )
    assert str(shipped.project.parent) not in json.dumps([bill, manifest])


def test_it_is_hardened(shipped):
    with shipped.library.open("rb") as file:
        elf = ELFFile(file)
        segments = {segment["p_type"]: segment for segment in elf.iter_segments()}
        flags = {t["d_tag"]: t["d_val"] for t in segments["PT_DYNAMIC"].iter_tags()}
        assert "PT_GNU_RELRO" in segments
        assert flags["DT_FLAGS_1"] & 1  # NOW
        assert not segments["PT_GNU_STACK"]["p_flags"] & 1
        assert elf.get_section_by_name(".dynsym").get_symbol_by_name("__stack_chk_fail")
        assert not elf.get_section_by_name(".symtab")


def test_a_users_crash_can_be_read(shipped, tmp_path):
    append(
        tmp_path / "trace.cpp",
        """
        #include <execinfo.h>
        #include <signal.h>
        #include <unistd.h>
        extern "C" void watch() {
          signal(SIGSEGV, [](int) {
            void* frames[9];
            backtrace_symbols_fd(frames, backtrace(frames, 9), 2);
            _exit(1);
          });
        }
        """,
    )
    subprocess.run(
        ["g++", "-shared", "-fPIC", "trace.cpp", "-o", "trace.so"], cwd=tmp_path, check=True
    )
    code = f"{CALL}; import ctypes; ctypes.CDLL('./trace.so').watch(); torch.ops.sums.crash(8)"
    crashed = run_python("-c", code, path=[shipped.site], cwd=tmp_path)
    address = re.search(r"libsums_ops\.so\(\+(0x\w+)\)", crashed.stderr)[1]
    notes = subprocess.check_output(["readelf", "-n", shipped.library], text=True)
    first, rest = re.search(r"Build ID: (\w\w)(\w{38})", notes).groups()
    folder = shipped.project / "dist" / "debug" / shipped.wheel.stem
    symbols = folder / ".build-id" / first / f"{rest}.debug"
    assert first + rest in subprocess.check_output(["readelf", "-n", symbols], text=True)
    place = subprocess.check_output(["addr2line", "-fCe", symbols, address], text=True)
    lines = (shipped.project / "csrc" / "sums.cpp").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "void crash" in text)
    assert re.fullmatch(rf".*crash.*\n\S*csrc/sums\.cpp:{line}\n", place)


def test_the_sdist_gives_the_same_bytes_though_the_pins_have_moved(
    shipped, tmp_path, monkeypatch, capfd
):
    sh(f"tar xf {shipped.project}/dist/*.tar.gz", tmp_path)
    (project,) = tmp_path.iterdir()
    pinned = toolchains.pinned
    moved = {"gxx_linux-64 13.*": "gxx_linux-64 12.*"}
    monkeypatch.setattr(toolchains, "pinned", lambda n: [moved.get(s, s) for s in pinned(n)])
    build(project, "--like", shipped.wheel, "--clean")
    again = project / "dist" / shipped.wheel.name
    assert again.read_bytes() == shipped.wheel.read_bytes()

    # A wheel that differs doesn't take the place of the one that it was to equal.
    append(project / "src" / "sums" / "__init__.py", "# changed\n")
    capfd.readouterr()
    build(project, "--like", again, status=1)
    assert "in sums/__init__.py." in capfd.readouterr().err
    assert again.read_bytes() == shipped.wheel.read_bytes()


@pytest.mark.parametrize("spec", [None, "cpu:https://localhost/gxx.conda", "pip:--index-url=x"])
def test_like_takes_only_exact_versions_from_a_wheel(tmp_path, capfd, spec):
    tools = [{"properties": [{"name": "keel:install", "value": spec}]}]
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        if spec:
            bill = json.dumps({"metadata": {"tools": {"components": tools}}})
            wheel.writestr("a.dist-info/sboms/keel.cdx.json", bill)
    build(new_project(tmp_path / "p"), "--like", tmp_path / "a.whl", status=2)
    assert ("no exact version" if spec else "records its tools") in capfd.readouterr().err


def test_code_without_a_known_licence_is_named(tmp_path, capfd):
    project = new_project(tmp_path / "mixed")
    append(project / "third_party" / "found" / "a.h", "inline int a() { return 1; }\n")
    append(project / "csrc" / "given" / "b.h", "inline int b() { return 2; }\n")
    append(project / "csrc" / "given" / "LICENSE.md", "Do as you like.\n")
    append(tmp_path / "afar" / "c.h", "inline int c() { return 3; }\n")
    append(project / "third_party" / "unused" / "d.h", "")
    headers = ("../third_party/found/a.h", "given/b.h", tmp_path / "afar" / "c.h")
    append(project / "csrc" / "ops.cpp", "".join(f'#include "{name}"\n' for name in headers))
    build(project)
    warned = re.findall(r"code of (\S+), whose licence is not known", capfd.readouterr().err)
    assert warned == ["afar", "found"]
    site = unpacked(next(project.glob("dist/*.whl")), tmp_path / "site")
    parts = parts_of(bill_of(site))
    assert ("licenses" in parts["found"], "unused" in parts) == (False, False)
    assert (site / parts["given"]["properties"][0]["value"]).read_text() == "Do as you like.\n"


def test_the_machines_own_libraries_are_not_found(tmp_path, capfd, monkeypatch):
    project, machine = new_project(tmp_path / "p", ["xxhash"]), tmp_path / "machine"
    append(machine / "lib" / "cmake" / "own" / "own-config.cmake", "")
    append(machine / "include" / "own.h", "")
    monkeypatch.setenv("CMAKE_PREFIX_PATH", str(machine))
    # The toolchain has zstd for its own programs.
    search = """
        find_package(own CONFIG QUIET)
        find_path(OWN own.h)
        find_path(ZSTD zstd.h)
        find_library(XXHASH xxhash)
        message(FATAL_ERROR "found:${own_FOUND},${OWN},${ZSTD},${XXHASH}.")
    """
    edit(project / "CMakeLists.txt", "find_package(Keel CONFIG)", search)
    build(project, status=1)
    wanted = r"found:0,OWN-NOTFOUND,ZSTD-NOTFOUND,\S+/libraries/\w+/lib/libxxhash\.so\."
    assert re.search(wanted, capfd.readouterr().err)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("no-such-library-at-all", "can't be met.*no-such-library-at-all"),
        ("zstd >=99", "can't be met.*zstd >=99"),
        ("other::zstd", "pyproject.toml:\\d+: tool.keel.host-requires: can't use"),
    ],
)
def test_an_unknown_dependency_gives_one_line_and_changes_nothing(tmp_path, capfd, spec, message):
    project = new_project(tmp_path / "p", [spec])
    before = sorted(project.rglob("*"))
    capfd.readouterr()
    build(project, status=2)
    (line,) = [s for s in capfd.readouterr().err.splitlines() if not s.endswith("...")]
    assert re.search(message, line)
    assert sorted(project.rglob("*")) == before


@pytest.mark.slow
def test_a_conda_package_is_rebuilt_from_the_users_compiler_cache(tmp_path, monkeypatch):
    project, log = new_project(tmp_path / "again"), tmp_path / "results"
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("CCACHE_STATSLOG", str(log))
    monkeypatch.setenv("CCACHE_REMOTE_STORAGE", f"file:{tmp_path}/remote-secret")
    for misses in True, False:
        log.write_text("")
        build(project, "--format", "conda")
        results = log.read_text().split()
        assert ("cache_miss" in results, "direct_cache_hit" in results) == (misses, not misses)
    cph = toolchains.install("conda-build") / "bin" / "cph"
    sh(f"{cph} extract dist/*.conda --dest tree && ! grep -r remote-secret tree", project)


@pytest.mark.slow
def test_a_conda_package_depends_on_them_and_has_its_bill(tmp_path):
    project = dependent_project(tmp_path / "sums")
    build(project, "--format", "conda")
    (package,) = project.glob("dist/*.conda")
    cph = toolchains.install("conda-build") / "bin" / "cph"
    subprocess.run([cph, "extract", package, "--dest", tmp_path / "tree"], check=True)
    depends = json.loads((tmp_path / "tree" / "info" / "index.json").read_text())["depends"]
    assert "zstd" in {line.split()[0] for line in depends}
    site = tmp_path / "tree" / "site-packages"
    assert {"xxhash", "zlib", "zstd"} <= {*parts_of(bill_of(site))}
    assert not [*site.rglob("libzstd*")]
    for entry in json.loads((tmp_path / "tree" / "info" / "paths.json").read_text())["paths"]:
        data = (tmp_path / "tree" / entry["_path"]).read_bytes()
        assert hashlib.sha256(data).hexdigest() == entry["sha256"]

    conda.create(prefix := tmp_path / "env", ["zstd"])
    (prefix / "lib" / "python3.12").mkdir()
    site = site.rename(prefix / "lib" / "python3.12" / "site-packages")
    found = subprocess.check_output(["ldd", site / "sums/lib/cpu/libsums_ops.so"], text=True)
    assert f"libzstd.so.1 => {prefix}" in found
    assert output_of(CALL, path=[site]) == SUMS
    assert [*project.glob(f"dist/debug/{package.stem}/*.debug")]


@pytest.mark.slow
@pytest.mark.backend
def test_a_cuda_wheel_bundles_one_too_and_is_the_same_each_time(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CUDA_TARGETS", "sm_80")
    project = dependent_project(tmp_path / "sums")
    append(project / "CMakeLists.txt", "find_package(CUDAToolkit REQUIRED)\n")
    build(project, "--backend", "cuda")
    (wheel,) = project.glob("dist/*.whl")
    parts = parts_of(bill_of(unpacked(wheel, tmp_path / "site")))
    assert {"zstd", "cuda-cudart-static_linux-64"} <= {*parts}
    assert [*tmp_path.glob("site/*.libs/libzstd-*")]
    build(project, "--backend", "cuda", "--clean", "--like", wheel)
