"""`keel export hub`, on small wheels. tests/journeys loads real ones with `kernels`."""

import base64
import hashlib
import json
import os
from pathlib import Path

import pytest

from ..audit import builders as make
from ..audit.running import keel

OUT = Path("the repö")
RUNTIMES = {
    "cuda": {"runtime": {"major": 12, "library": None}},
    "rocm": {"runtime": {"major": 7, "library": "libamdhip64.so.7"}},
    "xpu": {"runtime": {"major": 2025, "library": "x"}, "compilers": ["IntelLLVM 2025.3.2"]},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wheel(backend="cpu", name="my-ext", files=(), manifest=(), **options):
    name += "" if backend == "cpu" else f"-{backend}"
    package = name.replace("-", "_")
    fields = {"schema": 1, "backend": backend, "torch_min": "2.10", **RUNTIMES.get(backend, {})}
    own = {
        f"{package}/__init__.py": f"# {backend}",
        f"{package}/lib/{backend}/libk.so": make.stable(),
        f"{package}/lib/{backend}/libk.json": json.dumps({**fields, **dict(manifest)}),
        **({f"{package}/_loader.py": ""} if backend == "cpu" else {}),
    }
    return make.wheel(Path("dist"), {**own, **dict(files)}, name=name, **options)


def export(*words):
    return keel("export", "hub", *words, "--out", OUT)


def contents(folder=OUT):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def described():
    found = OUT.glob("build/*/metadata.json")
    return {path.parent.name: json.loads(path.read_text()) for path in found}


def test_each_backend_gets_the_variants_that_it_serves():
    cuda = {"gpu_targets": ["sm_75", "sm_90a", "sm_120", "compute_80"], "torch_min": "2.11"}
    paths = (
        wheel(),
        wheel("cuda", manifest=cuda),
        wheel("rocm", manifest={"gpu_targets": ["gfx942"]}),
    )
    arm = wheel(tag="py3-none-manylinux_2_28_aarch64")
    result = export(*paths, wheel("xpu"), arm)
    nvidia = {"type": "cuda", "archs": ["7.5", "9.0a", "12.0", "8.0+PTX"]}
    expected = {
        "torch-stable-abi210-cpu-aarch64-linux": {"type": "cpu"},
        "torch-stable-abi210-cpu-x86_64-linux": {"type": "cpu"},
        "torch-stable-abi211-cu120-x86_64-linux": nvidia,
        "torch-stable-abi211-cu130-x86_64-linux": nvidia,
        "torch-stable-abi210-rocm70-x86_64-linux": {"type": "rocm", "archs": ["gfx942"]},
        "torch-stable-abi210-xpu20253-x86_64-linux": {"type": "xpu"},
    }
    assert {name: own["backend"] for name, own in described().items()} == expected
    assert result.out.splitlines() == [str(OUT / "build" / name) for name in expected]


def test_a_variant_has_the_package_its_backend_what_they_bundle_and_their_licences():
    licence = {"my_ext-1.0.dist-info/licenses/LICENSE": "", "my_ext/__pycache__/a.pyc": ""}
    base = wheel(files=licence, requires=["torch", "einops"], extra="License: MIT")
    result = export(
        base,
        wheel("cuda", files={"my_ext_cuda.libs/libz.so": make.library()}),
        "--kernel-version=3",
    )
    found = contents(OUT / "build/torch-stable-abi210-cu130-x86_64-linux")
    own = json.loads(found.pop("metadata.json"))
    assert {*found} == {
        *("__init__.py", "my_ext/__init__.py", "my_ext/_loader.py", "my_ext_cuda.libs/libz.so"),
        *(f"my_ext/lib/{b}/libk.{kind}" for b in ("cpu", "cuda") for kind in ("so", "json")),
        *(f"my_ext-1.0.dist-info/{name}" for name in ("METADATA", "licenses/LICENSE")),
        "my_ext_cuda-1.0.dist-info/METADATA",
    }
    digests = {name: base64.b64decode(text) for name, text in own["digest"]["files"].items()}
    assert digests == {name: hashlib.sha256(data).digest() for name, data in found.items()}
    assert (found["my_ext/__init__.py"], result.err) == (b"# cpu", "")
    fields = [own[key] for key in ("name", "version", "license", "python-depends")]
    assert fields == ["my-ext", 3, "MIT", ["einops"]]


def test_a_second_export_replaces_only_its_own_variants():
    export(wheel(files={"my_ext/old.py": ""}), wheel("rocm"))
    (OUT / "README.md").write_text("mine")
    before, first = contents(), described()
    assert (export(*Path("dist").iterdir()).status, contents()) == (0, before)
    result = export(wheel(version="2.0"))
    assert "rocm70-x86_64-linux is of another release" in result.err
    assert [name for name in first if described()[name]["id"] != first[name]["id"]] == [
        "torch-stable-abi210-cpu-x86_64-linux"
    ]
    assert (contents()["README.md"], len([*OUT.rglob("old.py")])) == (b"mine", 1)


def test_what_users_of_the_repository_would_miss_is_said():
    said = export(wheel(requires=["torch", "scipy"])).err
    assert [words in said for words in ("ask for scipy", "no licence", 'backend="cpu"')] == [
        True
    ] * 3


def test_an_import_for_the_type_checker_alone_is_no_obstacle():
    text = "import typing, my_extra\nif typing.TYPE_CHECKING:\n    import my_ext\nfrom . import a"
    assert export(wheel(files={"my_ext/b.py": text})).status == 0


def _occupied():
    (OUT / "build/torch-stable-abi210-cpu-x86_64-linux").mkdir(parents=True)
    (OUT / "build/torch-stable-abi210-cpu-x86_64-linux/__init__.py").write_text("mine")
    return [wheel()]


def _cut_short():
    os.truncate(path := wheel(), 100)
    return [path]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (lambda: ["absent.whl"], "absent.whl"),
        (_cut_short, "damaged"),
        (lambda: [make.conda(Path(), {})], "is not a wheel"),
        (lambda: [make.wheel(Path(), {"ext/_C.so": make.stable()})], "`keel_add_library`"),
        (lambda: [wheel("cuda")], "Name the wheel of its base package"),
        (lambda: [wheel(), wheel("cuda", version="2.0")], "is not of my-ext 1.0"),
        (lambda: [wheel(), wheel("cuda", name="other")], "is not of my-ext 1.0"),
        (lambda: [wheel(), wheel(version="2.0")], "is not of my-ext 1.0"),
        (lambda: [wheel(), wheel(tag="py3-none-linux_x86_64")], "a second build for cpu"),
        (lambda: [wheel(manifest={"schema": 2})], "a manifest that this keel can't read"),
        (lambda: [wheel(manifest={"torch_min": "2.10/.."})], "a manifest that this keel can't"),
        (lambda: [wheel(files={"my_ext/a.py": "\nfrom my_ext.b import c"})], "my_ext/a.py:2"),
        (lambda: [wheel(name="x")], "takes no name like x"),
        (lambda: [wheel(), "--kernel-version=-1"], "whole number"),
        (_occupied, "would be lost"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(words, cause):
    given = words()
    before = contents(), OUT.exists()
    result = export(*given)
    assert (result.status, result.err.count("\n"), (contents(), OUT.exists())) == (2, 1, before)
    assert cause in result.err
