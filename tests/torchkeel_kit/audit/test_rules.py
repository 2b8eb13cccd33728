"""Each finding, from an artifact that has that fault alone."""

import re
from pathlib import Path

import pytest

from torchkeel_kit import settings
from torchkeel_kit.audit.command import check_built
from torchkeel_kit.errors import KeelError
from torchkeel_kit.finding_codes import CODES

from . import builders as make
from .builders import CPP_ALWAYS, SHIM_2_13, TORCH, library, stable
from .running import audit, keel

STD = "_ZNSt7__cxx1118basic_stringstreamIcSt11char_traitsIcESaIcEEC1Ev"
ABI3, CP312 = "cp310-abi3-manylinux_2_28_x86_64", "cp312-cp312-manylinux_2_28_x86_64"


def versioned(owner, version):
    return stable(versions=((owner, version, "novel"),), flags=("-nostdlib",))


def module():
    return stable(make.SHIM_2_9, "PyLong_FromLong", defines=("PyInit__C",))


# Name, the wheel's files, its other settings, and every finding expected.
WHEELS = [
    ("clean", stable, {}, {}),
    ("no range", stable, {"requires": ()}, {"no-declared-range": "warning"}),
    ("bare name", stable, {"requires": ["torch"]}, {"no-declared-range": "warning"}),
    (
        "range only in an extra",
        stable,
        {"requires": ['torch>=2.9; extra == "gpu"']},
        {"no-declared-range": "warning"},
    ),
    (
        "range by marker",
        lambda: stable(SHIM_2_13),
        {"requires": ['torch>=2.13; sys_platform == "linux"', 'torch>=2; os_name == "nt"']},
        {},
    ),
    (
        "pin",
        stable,
        {"requires": ["torch==2.10.0+cu128"]},
        {"declared-range-too-narrow": "warning"},
    ),
    (
        "pin to an earlier patch",
        lambda: library((CPP_ALWAYS,), TORCH),
        {"requires": ["torch==2.9.0"]},
        {"unstable-abi": "warning", "undecided": "warning"},
    ),
    (
        "unstable and open",
        lambda: library((CPP_ALWAYS,), TORCH),
        {"requires": ["torch>=2.16"]},
        {"unstable-abi": "warning", "unstable-range": "error"},
    ),
    ("std", lambda: stable(STD), {}, {"borrowed-std": "warning"}),
    (
        "aarch64 in x86-64",
        lambda: make.for_aarch64(stable()),
        {},
        {"wrong-architecture": "error", "loads-nowhere": "error"},
    ),
    ("native in any", stable, {"tag": "py3-none-any"}, {"wrong-architecture": "error"}),
    ("glibc at the tag", lambda: versioned("libm.so.6", "GLIBC_2.28"), {}, {}),
    ("glibc", lambda: versioned("libm.so.6", "GLIBC_2.29"), {}, {"glibc-too-new": "error"}),
    ("relr", lambda: versioned("libm.so.6", "GLIBC_ABI_DT_RELR"), {}, {"glibc-too-new": "error"}),
    (
        "glibc against the oldest tag",
        lambda: versioned("libm.so.6", "GLIBC_2.27"),
        {"tag": "py3-none-manylinux2014_x86_64.manylinux_2_28_x86_64"},
        {"glibc-too-new": "error"},
    ),
    ("libstdc++ at the tag", lambda: versioned("libstdc++.so.6", "GLIBCXX_3.4.24"), {}, {}),
    (
        "libstdc++",
        lambda: versioned("libstdc++.so.6", "GLIBCXX_3.4.32"),
        {},
        {"libstdcxx-too-new": "error"},
    ),
    ("module in abi3", lambda: {"ext/_C.abi3.so": module()}, {"tag": ABI3}, {}),
    ("module in none", lambda: {"ext/_C.so": module()}, {}, {"python-tag": "error"}),
    *(
        (
            f"cpython-310 in {tag}",
            lambda: {"ext/_C.cpython-310-x86_64-linux-gnu.so": module()},
            {"tag": tag},
            {"python-tag": "error"},
        )
        for tag in (ABI3, CP312)
    ),
    *(
        (name, lambda name=name: {f"ext.libs/{name}": library(soname=name)}, {}, {code: severity})
        for name, code, severity in (
            ("libtorch_cpu-0a1b2c3d.so", "bundled-torch", "error"),
            ("libc10.so", "bundled-torch", "error"),
            ("libcuda-0a1b2c3d.so.570.1", "bundled-driver", "error"),
            ("libgomp-0a1b2c3d.so.1.0.0", "bundled-openmp", "warning"),
            ("libamdhip64-0a1b2c3d.so.7.1", "bundled-runtime", "warning"),
            ("libsycl.so.8", "bundled-runtime", "warning"),
            ("libiomp5.so", "bundled-openmp", "warning"),
        )
    ),
    ("a name like torch's", lambda: {"ext/libtorchaudio.so": stable()}, {}, {}),
    *(
        (path, lambda path=path: stable(flags=(f"-Wl,-rpath,{path}",)), {}, found)
        for path, found in (
            ("$ORIGIN/../lib", {}),
            ("/opt/build/lib", {"absolute-rpath": "warning"}),
            ("$ORIGIN:lib", {"absolute-rpath": "warning"}),
        )
    ),
    (
        "blas",
        lambda: stable(needs=("libopenblas.so.0",)),
        {},
        {"links-blas": "warning", "undecided": "warning"},
    ),
    (
        "libpython",
        lambda: stable(needs=("libpython3.12.so.1.0",)),
        {},
        {"links-libpython": "error", "undecided": "warning"},
    ),
]


@pytest.mark.parametrize(
    ("files", "options", "expected"), [pytest.param(*case[1:], id=case[0]) for case in WHEELS]
)
def test_wheel(tmp_path, files, options, expected):
    files = files()
    files = files if isinstance(files, dict) else {"ext/libk.so": files}
    found = audit(make.wheel(tmp_path, files, **options))
    assert (found.codes, found.status) == (expected, int("error" in expected.values()))


def test_a_bundled_libtorch_does_not_hide_an_unstable_library(tmp_path):
    copy = library(defines=(CPP_ALWAYS,), soname="libtorch_cpu.so")
    files = {"ext/libk.so": library((CPP_ALWAYS,), TORCH), "ext/libtorch_cpu.so": copy}
    assert audit(make.wheel(tmp_path, files)).report["stable_abi"] is False


ONE_PYTHON = "lib/python3.12/site-packages"
PINNED = {"noarch": None, "depends": ["pytorch >=2.9", "python_abi 3.12.* *_cp312"]}


@pytest.mark.parametrize(
    ("code", "library_path", "options", "expected"),
    [
        ("site-packages", "site-packages/ext", {}, {}),
        ("site-packages", "lib", {}, {}),
        ("site-packages", "ext/lib", {}, {"conda-layout": "error"}),
        (ONE_PYTHON, f"{ONE_PYTHON}/ext", {}, {"conda-layout": "error"}),
        (ONE_PYTHON, f"{ONE_PYTHON}/ext", {"noarch": None}, {"conda-layout": "error"}),
        ("site-packages", "site-packages/ext", {"noarch": None}, {"conda-layout": "error"}),
        (ONE_PYTHON, f"{ONE_PYTHON}/ext", PINNED, {"conda-python-pin": "warning"}),
        ("site-packages", "lib", {"subdir": "noarch"}, {"wrong-architecture": "error"}),
        (
            "site-packages",
            "lib",
            {"depends": ["pytorch >=2.9", "libtorch >=2.10.0,<2.11.0a0"]},
            {"declared-range-too-narrow": "warning"},
        ),
        ("site-packages", "lib", {"depends": ["pytorch * cpu*"]}, {"no-declared-range": "warning"}),
    ],
)
def test_conda(tmp_path, code, library_path, options, expected):
    files = {f"{code}/ext/__init__.py": "", f"{library_path}/libk.so": stable()}
    assert audit(make.conda(tmp_path, files, **options)).codes == expected


def test_conda_glibc_is_held_to_the_virtual_package(tmp_path):
    found = audit(make.conda(tmp_path, {"lib/libk.so": versioned("libm.so.6", "GLIBC_2.34")}))
    assert "needs glibc 2.34, but __glibc >=2.28" in found.message("glibc-too-new")


@pytest.fixture
def too_wide(tmp_path):
    return make.wheel(tmp_path, {"ext/libk.so": stable(SHIM_2_13)})


def write_project(name, *waived):
    text = f'[project]\nname = "{name}"\n[tool.keel]\nwaive = {list(waived)}\n'
    Path("pyproject.toml").write_text(text)


def test_a_waived_finding_is_reported_and_does_not_fail(too_wide):
    found = audit(too_wide, "--waive", "declared-range-too-wide")
    assert (found.status, [f["waived"] for f in found.report["findings"]]) == (0, [True])
    assert audit(too_wide, "--waive", "links-blas").status == 1


def test_a_projects_waivers_apply_to_its_own_artifacts(too_wide):
    write_project("Ext", "declared-range-too-wide")
    assert audit(too_wide).status == 0
    write_project("other", "declared-range-too-wide")
    assert audit(too_wide).status == 1


def test_a_misspelt_waiver_is_refused(too_wide):
    result = keel("audit", too_wide, "--waive", "links-bias")
    assert (result.status, "Did you mean 'links-blas'?" in result.err) == (2, True)
    write_project("ext", "links-bias")
    result = keel("audit", too_wide)
    assert (result.status, "pyproject.toml:4: tool.keel.waive" in result.err) == (2, True)


def test_a_build_fails_on_an_error_unless_it_is_waived(too_wide, capsys):
    write_project("ext")
    with pytest.raises(KeelError, match="declared-range-too-wide") as raised:
        check_built([too_wide], settings.here().waive)
    assert raised.value.exit_status == 1
    assert "Declare torch>=2.13" in capsys.readouterr().err
    write_project("ext", "declared-range-too-wide")
    check_built([too_wide], settings.here().waive)
    assert "waived declared-range-too-wide" in capsys.readouterr().err


def test_the_manual_lists_every_code_with_its_severity():
    manual = (Path(__file__).parents[3] / "docs" / "audit.md").read_text()
    assert dict(re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", manual, re.M)) == CODES
