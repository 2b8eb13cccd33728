"""The verdict on a package follows from how its Python code uses its libraries."""

import textwrap

import pytest

from torchkeel_kit import releases

from . import builders as make
from . import really
from .builders import CPP_ALWAYS, SHIM_2_10, SHIM_2_13, TORCH, library, stable
from .running import audit, keel, since

HEAD = "import contextlib, ctypes, os, pathlib, sys, torch\nhere = pathlib.Path(__file__).parent\n"
CORE = 'torch.ops.load_library(here / "libcore.so")\n'


def package(folder, code, files=None, requires=("torch>=2.10",)):
    """libcore loads from 2.10 on, and libnew from 2.13."""
    libraries = {"ext/libcore.so": stable(SHIM_2_10), "ext/libnew.so": stable(SHIM_2_13)}
    source = HEAD + textwrap.dedent(code).replace("CORE", CORE)
    return make.wheel(folder, {"ext/__init__.py": source, **(files or libraries)}, requires)


def verdicts(found):
    return [found.report["torch"][version]["loads"] for version in really.SHIMS]


# Each has its code, and whether the import then needs libnew.
USES = {
    "unconditional": ('CORE\nctypes.CDLL(f"{here}/libnew.so")', True),
    "through helpers": (
        """
        CORE
        def path(name): return os.path.join(here, "lib" + name + ".so")
        class Loader:
            def load(self, name): torch.ops.load_library(path(name))
        Loader().load("new")
        """,
        True,
    ),
    "in a loop": ("for file in sorted(here.glob('lib*.so')): ctypes.CDLL(file)", True),
    "raised again": (
        """
        CORE
        try: ctypes.CDLL(here / "libnew.so")
        except OSError as error: raise ImportError("no") from error
        """,
        True,
    ),
    "the wrong handler": (
        'CORE\ntry: ctypes.CDLL(here / "libnew.so")\nexcept ImportError: pass',
        True,
    ),
    "caught": ('CORE\ntry: ctypes.CDLL(here / "libnew.so")\nexcept OSError: pass', False),
    "suppressed": (
        'CORE\nwith contextlib.suppress(OSError): ctypes.CDLL(here / "libnew.so")',
        False,
    ),
    "on first use": ('CORE\ndef fast(): ctypes.CDLL(here / "libnew.so")', False),
    "for Windows": ('CORE\nif sys.platform == "win32": ctypes.CDLL(here / "libnew.so")', False),
    "on request": ('CORE\nif os.getenv("EXT_NEW"): ctypes.CDLL(here / "libnew.so")', False),
    "for later releases": (
        """
        CORE
        if tuple(map(int, torch.__version__.split("."))) >= (2, 13): ctypes.CDLL(here / "libnew.so")
        """,
        False,
    ),
}


@pytest.mark.parametrize("use", USES)
def test_the_verdict_is_that_of_a_real_import(tmp_path, use):
    code, is_needed = USES[use]
    wheel = package(tmp_path, code)
    real = [really.imports(tmp_path, version, wheel) for version in really.SHIMS]
    assert verdicts(audit(wheel)) == real == [not is_needed, True]


def test_an_optional_library_is_marked_and_costs_only_a_warning(tmp_path):
    wheel = package(tmp_path, USES["caught"][0])
    found = audit(wheel)
    assert [library["optional"] for library in found.report["libraries"]] == [False, True]
    assert (found.codes, found.report["min_torch"]) == ({"optional-library": "warning"}, "2.10")
    assert "2.10 to 2.12 it does without ext/libnew.so" in found.message("optional-library")
    assert "libnew.so (optional)" in keel("audit", wheel).out


def test_a_package_without_its_only_operators_does_not_work(tmp_path):
    code = 'try: ctypes.CDLL(here / "libnew.so")\nexcept OSError: pass'
    assert audit(package(tmp_path, code, {"ext/libnew.so": stable(SHIM_2_13)})).on(True) == since(
        "2.13"
    )


def test_a_module_that_is_caught_once_and_imported_again_is_needed(tmp_path):
    files = {
        "ext/a.py": "from . import _C",
        "ext/_C.so": library(("gone",), ("libcudart.so.11",), ("PyInit__C",)),
    }
    code = "try: from . import a\nexcept ImportError: pass\n"
    assert audit(package(tmp_path, code, files)).on(True) == releases.minors()
    assert audit(package(tmp_path, code + "import ext.a", files)).on(False) == releases.minors()


def test_what_the_machine_decides_is_unknown_and_names_the_command(tmp_path):
    wheel = package(tmp_path, 'CORE\nif torch.cuda.is_available(): ctypes.CDLL(here / "libnew.so")')
    found = audit(wheel)
    assert (found.on(None), found.on(True)) == (since("2.10", "2.12"), since("2.13"))
    assert f"`keel matrix {wheel} --torch 2.10,2.11,2.12`" in found.message("undecided")


BY_RELEASE = 'ctypes.CDLL(here / ("torch-" + torch.__version__.rpartition(".")[0]) / "libk.so")'


def test_a_build_for_each_release_serves_that_release_alone(tmp_path):
    files = {
        f"ext/torch-{minor}/libk.so": library((CPP_ALWAYS,), TORCH) for minor in ("2.10", "2.12")
    }
    found = audit(package(tmp_path, BY_RELEASE, files, ["torch>=2.10,!=2.11.*,<2.13"]))
    assert (found.on(True), found.on(None), found.status) == (["2.10", "2.12"], [], 0)
    assert found.reason("2.16") == "has builds for torch 2.10 and 2.12, and none for this release"


def test_a_backport_is_not_needed_where_torch_has_the_feature(tmp_path):
    code = f"""
        def load():
            if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"): return
            {BY_RELEASE}
        load()
    """
    files = {
        f"ext/torch-{minor}/libk.so": library((CPP_ALWAYS,), TORCH) for minor in ("2.8", "2.9")
    }
    assert audit(package(tmp_path, code, files)).on(True) == releases.minors()


def test_a_check_of_torchs_version_counts(tmp_path):
    code = 'CORE\nif torch.__version__ >= "2.14": raise RuntimeError("too new")'
    wheel = package(tmp_path, code, {"ext/libcore.so": stable(SHIM_2_10)})
    found = audit(wheel)
    assert verdicts(found) == [really.imports(tmp_path, v, wheel) for v in really.SHIMS]
    assert found.on(True) == since("2.10", "2.13")
    assert found.reason("2.14") == "checks torch's version, and raises (ext/__init__.py:5)"


def test_a_check_against_the_release_that_it_was_built_with(tmp_path):
    code = """
        from .built import TORCH
        def minor(version): return ".".join(version.split(".")[:2])
        differs = minor(torch.__version__) != minor(TORCH)
        if not differs: ctypes.CDLL(here / "libcore.so")
        elif os.path.exists(here / "libother.so"): ctypes.CDLL(here / "libother.so")
        else: raise ImportError
    """
    files = {"ext/libcore.so": stable(), "ext/built.py": "TORCH = '2.10.0+cpu'"}
    wheel = package(tmp_path, code, files)
    real = [really.imports(tmp_path, version, wheel) for version in really.SHIMS]
    assert verdicts(audit(wheel)) == real == [True, False]


@pytest.mark.parametrize(("part", "doubted"), [("", since("2.15")), (".split('.')[0]", [])])
def test_a_check_of_cudas_minor_version_is_unknown_where_that_changes(tmp_path, part, doubted):
    code = f"CORE\nif torch.version.cuda{part} != torch.ops.ext.cuda(): raise RuntimeError"
    found = audit(package(tmp_path, code, {"ext/libcore.so": stable(SHIM_2_13)}))
    assert (found.on(None), found.on(False)) == (doubted, since("2.9", "2.12"))


def test_an_import_of_what_a_release_lacks_counts_unless_it_is_caught(tmp_path):
    files, line = {"ext/libcore.so": stable()}, "from torch.nn.functional import grouped_mm"
    found = audit(package(tmp_path, f"CORE\n{line}", files))
    assert (found.on(False), found.on(True)) == (["2.9"], since("2.10"))
    assert "imports grouped_mm from torch.nn.functional" in found.reason("2.9")
    caught = package(tmp_path, f"CORE\ntry: {line}\nexcept ImportError: pass", files)
    assert audit(caught).on(True) == releases.minors()


def test_an_unstable_build_that_registers_operators_is_trusted_only_with_its_own_release(tmp_path):
    files = {"ext/libcore.so": library(("_ZN5torch7Library5resetEv",), TORCH)}
    assert audit(package(tmp_path, "CORE", files)).on(True) == []
    assert audit(package(tmp_path, "CORE", files, ["torch==2.10.*"])).on(True) == ["2.10"]


@pytest.mark.parametrize(
    "code",
    [
        "def (",
        "x = " + "(" * 5000 + ")" * 5000,
        "x = " + "+".join(["'a'"] * 50_000),
        "def f(): f(); f(); f(); f(); f(); f(); f(); f(); f(); f(); f(); f()\nf()",
        "x = 'ab'\n" + "x = x + x\n" * 200,
        "from ...... import *\nimport ext.a.b.c",
    ],
    ids=["syntax", "nesting", "a long sum", "recursion", "doubling", "imports from nowhere"],
)
def test_source_that_cannot_be_followed_excuses_no_library(tmp_path, code):
    assert audit(package(tmp_path, code)).on(True) == since("2.13")


def test_a_module_that_cannot_be_read_may_need_what_it_names(tmp_path):
    files = {"ext/libcore.so": stable(), "ext/libnew.so": stable(SHIM_2_13), "ext/a.py": "libnew ("}
    found = audit(package(tmp_path, "CORE\nfrom . import a", files))
    assert (found.on(None), found.on(True)) == (since("2.9", "2.12"), since("2.13"))


def test_a_load_that_names_no_file_may_be_of_any_library(tmp_path):
    code = 'CORE\nfor name in os.listdir(here):\n  if name.endswith("so"): ctypes.CDLL(here / name)'
    wheel = package(tmp_path, code)
    assert (verdicts(audit(wheel)), really.imports(tmp_path, "2.10.0", wheel)) == (
        [None, True],
        False,
    )


def test_none_of_the_code_is_run(tmp_path):
    assert audit(package(tmp_path, f"CORE\nopen({str(tmp_path / 'ran')!r}, 'w')")).status == 0
    assert not (tmp_path / "ran").exists()
