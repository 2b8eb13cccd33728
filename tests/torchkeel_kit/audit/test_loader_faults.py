"""Each fault has a fixture, and a twin without it. The real loader is tried on both."""

import ctypes
import platform
import struct
import subprocess
import sys

import pytest

from torchkeel_kit import releases
from torchkeel_kit.audit import demands

from . import builders as make
from . import really
from .builders import CPP_ALWAYS, TORCH, library, stable
from .running import audit

ALL = releases.minors()
OPENS = "import ctypes\nctypes.CDLL(__path__[0] + '/libk.so')\n"


def wheel_of(folder, files, **options):
    files = files if isinstance(files, dict) else {"ext/libk.so": files}
    return make.wheel(folder, {"ext/__init__.py": OPENS, **files}, **options)


def trial(folder, files, code="import ext"):
    """The audit of a package that opens ext/libk.so, and what Python does with it."""
    wheel = wheel_of(folder, files)
    return audit(wheel), really.run(really.install(folder / "site", wheel), code)


def misaligned(elf):
    """Its last segment starts 8 bytes earlier in the file, at the same address."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x20), struct.unpack_from("<H", elf, 0x38)
    at = max(at for at in range(table, table + 56 * count, 56) if elf[at : at + 4] == b"\1\0\0\0")
    (offset,) = struct.unpack_from("<Q", elf, at + 8)
    return elf[: at + 8] + struct.pack("<Q", offset - 8) + elf[at + 16 :]


def three_deep(tags, *, middle=()):
    """libk needs libb, which needs libc1. Only libk has a search path."""
    path = f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/libs"
    return {
        "ext/libk.so": library(needs=("libb.so", *middle), flags=(path,)),
        "ext/libs/libb.so": library(needs=("libc1.so",), soname="libb.so"),
        "ext/libs/libc1.so": library(soname="libc1.so"),
    }


def tls(size, model):
    variable = f'__thread char room[{size}] __attribute__((tls_model("{model}")));'
    return library(code=variable + "char *get(void) { return room; }")


# The faulty files, their twin, and words of the audit's reason and of the loader's.
FAULTS = {
    "misaligned": (lambda: misaligned(library()), library, "not aligned", "aligned"),
    "runpath": (lambda: three_deep("enable"), lambda: three_deep("disable"), "RUNPATH", "libc1.so"),
    "runpath, unless the top names it too": (
        lambda: three_deep("enable"),
        lambda: three_deep("enable", middle=("libc1.so",)),
        "RUNPATH of libb.so",
        "libc1.so",
    ),
    "no path to a sibling": (
        lambda: {**three_deep("disable"), "ext/libk.so": library(needs=("libc1.so",))},
        lambda: {
            **three_deep("disable"),
            "ext/libk.so": library(needs=("libc1.so",)),
            "ext/__init__.py": OPENS.replace("libk", "libs/libc1") + OPENS,
        },
        "needs libc1.so",
        "libc1.so",
    ),
    "static TLS": (
        lambda: tls(65536, "initial-exec"),
        lambda: tls(65536, "global-dynamic"),
        "65,536 bytes of static TLS",
        "static TLS",
    ),
    "static TLS, just too much": (
        lambda: tls(demands.SPARE_TLS + 256, "initial-exec"),
        lambda: tls(512, "initial-exec"),
        "static TLS",
        "static TLS",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_refuses_what_the_loader_does(tmp_path, fault):
    faulty, sound, reason, complaint = FAULTS[fault]
    found, done = trial(tmp_path / "faulty", faulty())
    assert (found.on(False), found.status) == (ALL, 1)
    assert (reason in found.reason("2.16"), complaint in done.stderr) == (True, True)
    found, done = trial(tmp_path / "sound", sound())
    assert (found.on(True), found.codes, done.returncode) == (ALL, {}, 0)


def test_a_system_library_of_another_version_is_not_promised(tmp_path):
    found = audit(wheel_of(tmp_path, library(needs=("libnsl.so.3",))))
    assert (found.on(None), "libnsl.so.3 from the host" in found.reason("2.16")) == (ALL, True)
    # A conda environment's Python has that one.
    found, done = trial(tmp_path / "9", library(needs=("libnsl.so.9",)))
    assert (found.on(None), "libnsl.so.9: cannot open" in done.stderr) == (ALL, True)
    found, done = trial(tmp_path / "1", library(needs=("librt.so.1",)))
    assert (found.on(True), done.returncode) == (ALL, 0)


def test_shm_unlink_is_glibcs(tmp_path):
    files = library(("shm_unlink",), flags=("-nostdlib",))
    found, done = trial(
        tmp_path, files, "import ctypes; ctypes.CDLL('librt.so.1', 256); import ext"
    )
    assert (found.on(True), done.returncode) == (ALL, 0)


def abi3_wheel(folder, symbol, python):
    module = library((symbol,), defines=("PyInit__C",))
    files = {"ext/__init__.py": "from . import _C", "ext/_C.abi3.so": module}
    return make.wheel(folder, files, tag=f"{python}-abi3-manylinux_2_28_x86_64")


def test_an_abi3_module_may_not_use_a_later_pythons_symbol(tmp_path):
    found = audit(abi3_wheel(tmp_path, "PyType_GetName", "cp310"))
    assert "PyType_GetName, which Python 3.10 lacks" in found.reason("2.10")
    assert (found.on(False)[:2], found.codes["python-tag"]) == (["2.9", "2.10"], "error")
    found = audit(abi3_wheel(tmp_path, "PyType_GetName", "cp311"))
    assert (found.on(True), found.codes) == (ALL, {})


@pytest.mark.parametrize("symbol", ["PyType_GetName", "PyList_GetItemRef", "PyLong_AsInt32"])
def test_this_python_has_the_symbols_that_the_audit_says(tmp_path, symbol):
    wheel = abi3_wheel(tmp_path, symbol, "cp310")
    found = audit(wheel, "--python", "{}.{}".format(*sys.version_info))
    site = really.install(tmp_path / "site", wheel)
    done = really.run(site, "import ctypes; ctypes.CDLL('ext/_C.abi3.so')")
    assert found.on(done.returncode == 0) == ALL
    assert (done.returncode == 0) == hasattr(ctypes.pythonapi, symbol)


def test_an_executable_stack(tmp_path):
    stack = "import ext; print(*(x.split()[1] for x in open('/proc/self/maps') if '[stack]' in x))"
    found, done = trial(tmp_path / "x", library(flags=("-Wl,-z,execstack",)), stack)
    assert found.codes == {"executable-stack": "error"}
    refuses = releases.order(platform.libc_ver()[1]) >= (2, 41)
    assert "executable stack" in done.stderr if refuses else done.stdout == "rwxp\n"
    found, done = trial(tmp_path / "plain", library(), stack)
    assert (found.codes, done.stdout) == ({}, "rw-p\n")


@pytest.mark.parametrize("packing", [(), ("-Wl,-z,pack-relative-relocs",)])
def test_fast_math_at_link_time(tmp_path, packing):
    # gcc 13 and later leave this object out of a library unless it is named.
    start = subprocess.check_output(["gcc", "-print-file-name=crtfastmath.o"], text=True).strip()
    tiny = "import ext; x = float('1e-320'); print(x * 2 > 0)"
    found, done = trial(tmp_path / "fast", library(flags=(start, *packing)), tiny)
    assert (found.codes["flushes-subnormals"], done.stdout) == ("error", "False\n")
    found, done = trial(tmp_path / "plain", library(flags=packing), tiny)
    assert ("flushes-subnormals" in found.codes, done.stdout) == (False, "True\n")


def cpp_library(folder, source, *flags):
    folder.mkdir()
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", *flags, "-o", folder / "out"]
    subprocess.run(command, input=source, text=True, check=True)
    return (folder / "out").read_bytes()


def test_an_exported_static_libstdcxx(tmp_path):
    source = "#include <sstream>\nint f(int n) { std::ostringstream s; s << n; return s.good(); }"
    # Whether a library that is loaded later could bind to its copy of the locales.
    exposed = "import ctypes; print(hasattr(ctypes.CDLL('ext/libk.so'), '_ZNSt6locale7classicEv'))"
    for name, flags in (("shown", ()), ("hidden", ("-Wl,--exclude-libs,ALL",))):
        binary = cpp_library(tmp_path / name, source, "-static-libstdc++", *flags)
        found, done = trial(tmp_path / name, binary, exposed)
        assert ("exported-libstdcxx" in found.codes) == (done.stdout == "True\n") == (not flags)


def test_the_old_string_abi(tmp_path):
    head = "#include <string>\nnamespace c10 { void LogAPIUsage(const std::string&); }"
    definition = "void c10::LogAPIUsage(const std::string&) {}"
    cpp_library(tmp_path / "c10", head + definition, "-Wl,-soname,libc10.so")
    opens = f"import ctypes; ctypes.CDLL('{tmp_path}/c10/out'); import ext"
    for abi in (0, 1):
        source, folder = head + 'void f() { c10::LogAPIUsage("x"); }', tmp_path / str(abi)
        flags = (f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-xnone", tmp_path / "c10/out")
        found, done = trial(folder, cpp_library(folder, source, *flags), opens)
        assert ("old-string-abi" not in found.codes) == (done.returncode == 0) == bool(abi)
        assert found.on(bool(abi)) == ALL


def test_an_abi3_module_must_not_link_libtorch_python(tmp_path):
    needs = (*TORCH, "libtorch_python.so")
    binary = library(("THPVariableClass",), needs, defines=("PyInit__C",))
    for tag, severity in (("cp310-abi3", "error"), ("cp312-cp312", None)):
        path = make.wheel(tmp_path, {"ext/_C.so": binary}, tag=f"{tag}-manylinux_2_28_x86_64")
        assert audit(path).codes.get("links-torch-python") == severity


LOOP = "void scale(float *x, int n) { for (int i = 0; i < n; ++i) x[i] *= 3; }"
DISPATCH = """
__attribute__((target("avx512f")))
static void fast(float *x) { for (int i = 0; i < 64; ++i) x[i] *= 3; }
void scale(float *x) { if (__builtin_cpu_supports("avx512f")) fast(x); }
"""


@pytest.mark.parametrize(
    ("code", "flags", "severity"),
    [
        (LOOP, ("-march=sapphirerapids", "-mneeded"), "error"),
        (LOOP, ("-march=sapphirerapids", "-frecord-gcc-switches"), "error"),
        (LOOP, ("-march=sapphirerapids",), "warning"),
        (LOOP, ("-march=x86-64", "-mneeded", "-frecord-gcc-switches"), None),
        (DISPATCH, ("-march=x86-64",), None),
    ],
)
def test_code_for_a_later_cpu(tmp_path, code, flags, severity):
    binary = library(code=code, flags=("-O3", *flags))
    assert audit(wheel_of(tmp_path, binary)).codes.get("cpu-too-new") == severity


@pytest.mark.qemu
@pytest.mark.parametrize(("code", "march"), [(LOOP, "sapphirerapids"), (DISPATCH, "x86-64")])
def test_such_code_dies_on_an_old_cpu(tmp_path, code, march):
    wheel = wheel_of(tmp_path, library(code=code, flags=("-O3", f"-march={march}")))
    call = "import ctypes as c; c.CDLL('ext/libk.so').scale((c.c_float * 64)(), 64)"
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-S", "-c", call]
    site = really.install(tmp_path / "site", wheel)
    done = subprocess.run(command, cwd=site, capture_output=True, check=False)
    assert (done.returncode != 0) == ("cpu-too-new" in audit(wheel).codes) == (code == LOOP)


def test_a_renamed_copy_of_torch_that_the_rpath_reaches(tmp_path):
    name = "libtorch_cpu-0a1b2c3d.so"
    files = {
        "ext/libk.so": library((CPP_ALWAYS,), (name,), flags=("-Wl,-rpath,$ORIGIN/../ext.libs",)),
        f"ext.libs/{name}": library(defines=(CPP_ALWAYS,), soname=name),
    }
    found, done = trial(tmp_path, files)
    assert (found.on(None), done.returncode, found.codes["bundled-torch"]) == (ALL, 0, "error")
    assert "loads-nowhere" not in found.codes


def test_a_conda_packages_constraint_is_its_declared_range(tmp_path):
    files = {"lib/libk.so": stable(make.SHIM_2_13)}
    assert audit(make.conda(tmp_path, files, (), constrains=["pytorch >=2.13"])).codes == {}
    found = audit(make.conda(tmp_path, files, (), constrains=["pytorch >=2.10"]))
    assert found.message("declared-range-too-wide").endswith("Declare pytorch >=2.13.")
