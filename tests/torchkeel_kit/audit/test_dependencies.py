"""An import fails where that of a dependency does."""

import pytest

from torchkeel_kit import releases

from . import builders as make
from . import really
from .builders import SHIM_2_10, SHIM_2_13, library, stable
from .running import audit, keel, since

OPENS = "import ctypes\nctypes.CDLL(__path__[0] + '/libk.so')\n"
NEEDS_2_13 = {"base/__init__.py": OPENS, "base/libk.so": stable(SHIM_2_13)}


def files_of(code):
    return {"ext/__init__.py": OPENS + code, "ext/libk.so": stable()}


def base(code="present = 1", **modules):
    return {"base/__init__.py": code, **{f"base/{n}.py": text for n, text in modules.items()}}


def verdicts(found):
    return [found.report["torch"][version]["loads"] for version in really.SHIMS]


# Each has the package's code, its dependency's files, and whether it imports on 2.10 and on 2.16.
CASES = {
    "a library": ("import base", NEEDS_2_13, [False, True]),
    "a library, never imported": ("def later(): import base", NEEDS_2_13, [True, True]),
    "a library, caught": ("try: import base\nexcept OSError: pass", NEEDS_2_13, [True, True]),
    "a library, the wrong handler": (
        "try: import base\nexcept ImportError: pass",
        NEEDS_2_13,
        [False, True],
    ),
    "a check of torch": (
        "from base.inner import *",
        base(inner="import torch\nassert torch.__version__ < '2.14'"),
        [True, False],
    ),
    "a module that is not reached": ("import base", base(inner="import base.gone"), [True, True]),
    "a name": ("from base import present", base(), [True, True]),
    "a name that is gone": ("from base import gone", base(), [False, False]),
    "a name that is gone, caught": (
        "try: from base import gone\nexcept ImportError: pass",
        base(),
        [True, True],
    ),
    "a name that is imported": ("from base import sys", base("import sys"), [True, True]),
    "a name that is made": ("from base import x", base("globals()['x'] = 1"), [True, True]),
    "a name that another module makes": (
        "from base import x",
        base(
            "from .maker import fill\nfill(__name__)",
            maker="import sys\ndef fill(name): sys.modules[name].x = 1",
        ),
        [True, True],
    ),
    "a module": ("from base import inner", base(inner=""), [True, True]),
    "a module that is gone": ("from base.gone import x", base(), [False, False]),
    "a module that is made": (
        "import base.made",
        base("import sys\nsys.modules['base.made'] = sys"),
        [True, True],
    ),
    "a namespace": ("from base.inner import gone", {"base/inner.py": "x = 1"}, [False, False]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_is_that_of_a_real_import(publish, tmp_path, case):
    code, files, expected = CASES[case]
    wheels = publish(files_of(code), "base"), publish(files, name="base")
    real = [really.imports(tmp_path, version, *wheels) for version in really.SHIMS]
    assert verdicts(audit("ext")) == real == expected


def test_the_reason_names_the_dependency_at_any_depth(publish):
    wheel = publish(files_of("import middle"), "torch>=2.9", "middle")
    publish({"middle.py": "import base"}, "base", name="middle")
    publish(NEEDS_2_13, name="base")
    found = audit(wheel, "--deps")
    assert (found.on(True), found.report["range_to_declare"]) == (since("2.13"), "torch>=2.13")
    assert found.reason("2.12").startswith("imports middle, and base 1.0 needs ")


def test_a_name_that_is_gone_is_no_reason_to_change_the_range_of_torch(publish):
    publish(files_of("from base import gone"), "torch>=2.9", "base")
    publish(base("gone = 1"), name="base")
    publish(base(), name="base", version="2.0")
    found = audit("ext")
    assert found.reason("2.16") == "imports gone from base, which base 2.0 lacks"
    assert "Use a release of base that has it" in found.message("loads-nowhere")
    publish(files_of("from base import gone"), "torch>=2.9", "base<2", version="2.0")
    assert audit("ext").on(True) == releases.minors()


def test_each_torch_gets_the_release_of_a_dependency_that_is_for_it(publish):
    publish(files_of("import base"), "base")
    publish(NEEDS_2_13, "torch>=2.13", name="base", version="2.0")
    publish({**NEEDS_2_13, "base/libk.so": stable(SHIM_2_10)}, "torch==2.10.*", name="base")
    publish(really.torch_files("2.10.0"), name="torch", version="2.10.0")
    assert audit("ext").on(True) == ["2.10", *since("2.13")]


def test_a_package_without_libraries_is_judged_by_its_dependencies(publish):
    publish({"ext/__init__.py": "import base"}, "base")
    publish(NEEDS_2_13, name="base")
    assert audit("ext").on(False) == since("2.9", "2.12")


def test_what_the_machine_decides_is_unknown(publish):
    publish(files_of("import torch\nif torch.cuda.is_available(): import base"), "base")
    publish(NEEDS_2_13, name="base")
    assert verdicts(audit("ext")) == [None, True]


@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_library_of_the_hosts_is_unknown(publish, tmp_path, is_bundled):
    code = "import ctypes\ntry: ctypes.CDLL(__path__[0] + '/libsound_x86.so')\n"
    files = base(code + "except OSError: ctypes.CDLL('libsound.so')")
    files |= {"base/libsound_x86.so": library()} if is_bundled else {}
    wheels = publish(files_of("import base"), "base"), publish(files, name="base")
    assert really.imports(tmp_path, "2.16.0", *wheels) == is_bundled
    assert verdicts(audit("ext")) == [is_bundled or None] * 2


def test_dependencies_that_cannot_be_read_leave_it_unknown(publish):
    publish(files_of("import base"), "base")
    assert "don't resolve to wheels" in audit("ext").message("undecided")
    publish({**NEEDS_2_13, "base/libk.so": stable()[:2000]}, name="base")
    assert "cut short" in audit("ext").message("undecided")


def test_no_network_gets_one_line(tmp_path, no_network, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    result = keel("audit", make.wheel(tmp_path, files_of("import base"), ["base"]), "--deps")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "Check the network" in result.err
