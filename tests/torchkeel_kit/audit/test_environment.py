"""`keel audit --env`: what is broken now, what an upgrade would break, and the remedies."""

import json
import sys

import pytest

from . import builders as make
from . import really
from .builders import SHIM_2_10, SHIM_2_13, library, stable
from .running import keel

PYTHON = "{}.{}".format(*sys.version_info)


def files_of(name, binary):
    code = "import ctypes\nctypes.CDLL(__path__[0] + '/libk.so')\n"
    return {f"{name}/__init__.py": code, f"{name}/libk.so": binary}


class Venv:
    def __init__(self, root):
        self.root, self.site = root, root / "lib" / f"python{PYTHON}" / "site-packages"
        self.site.mkdir(parents=True)
        (root / "pyvenv.cfg").write_text(f"version = {PYTHON}.0\n")
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(sys.executable)

    def add(self, name, files, *requires, version="1.0"):
        files = files if isinstance(files, dict) else files_of(name, files)
        wheel = make.wheel(self.root.parent / "wheels", files, requires, name=name, version=version)
        really.install(self.site, wheel)

    def add_torch(self, version="2.10.0", shims=None):
        self.add("torch", really.torch_files(version, shims), version=version)

    def audit(self, *words):
        result = keel("audit", "--env", self.root, "--json", *words)
        return result.status, {artifact["file"]: artifact for artifact in result.artifacts}


@pytest.fixture
def venv(tmp_path, publish):
    return Venv(tmp_path / "venv")


def findings(artifact):
    return {finding["code"]: finding["message"] for finding in artifact["findings"]}


def test_what_is_broken_now_is_what_fails_to_import(venv):
    venv.add_torch()
    venv.add("good", stable(SHIM_2_10), "torch>=2.10")
    venv.add("new", stable(SHIM_2_13), "torch>=2.10")
    venv.add("lonely", stable(needs=("libnowhere.so.1",)))
    venv.add("runtime", {"runtime/libhelp.so": library(soname="libhelp.so")})
    venv.add("helped", stable(needs=("libhelp.so",), flags=("-Wl,-rpath,$ORIGIN/../runtime",)))
    venv.add("plain", library())
    (venv.site / "trap.pth").write_text(f"import os; os.mkdir('{venv.root}/ran')")
    status, found = venv.audit()
    names = ["good", "helped", "lonely", "new"]
    assert (status, list(found)) == (1, [f"{name}==1.0" for name in names])
    for name, artifact in zip(names, found.values(), strict=True):
        works = really.run(venv.site, f"import torch, {name}").returncode == 0
        assert (artifact["torch"]["2.10.0"]["loads"], "broken-now" in findings(artifact)) == (
            works,
            not works,
        )
    assert "loads on PyPI's torch 2.13 to" in findings(found["new==1.0"])["broken-now"]
    assert not (venv.root / "ran").exists()


def test_an_upgrade_lists_what_breaks_with_each_remedy(venv, publish):
    venv.add_torch()
    old = stable(needs=("libcudart.so.12",))
    for name in ("mended", "stuck"):
        venv.add(name, old, "torch>=2.9")
        publish(files_of(name, old), "torch>=2.9", name=name, version="3.0")
    venv.add("pinned", stable(), "torch==2.10.0")
    venv.add("good", stable(), "torch>=2.9")
    publish(files_of("mended", stable()), "torch>=2.9", name="mended", version="2.0")
    publish(files_of("mended", stable()), "torch<2.16", name="mended", version="4.0")
    status, found = venv.audit("--torch", "2.16")
    assert (status, findings(found["good==1.0"])) == (1, {})
    assert list(found["good==1.0"]["torch"]) == ["2.16.0", "2.10.0"]
    assert "`pip install mended==2.0`" in findings(found["mended==1.0"])["broken-by-upgrade"]
    assert "`keel port stuck==1.0`" in findings(found["stuck==1.0"])["broken-by-upgrade"]
    assert list(findings(found["pinned==1.0"])) == ["holds-torch-back"]


@pytest.mark.parametrize(
    ("words", "code"), [((), "broken-now"), (("--torch", "2.12"), "broken-by-upgrade")]
)
def test_no_network_gets_one_line_after_the_verdicts(venv, no_network, words, code):
    venv.add_torch()
    for name in ("new", "newer"):
        venv.add(name, stable(SHIM_2_13))
    result = keel("audit", "--env", venv.root, "--json", *words)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "Check the network" in result.err
    for name, artifact in zip(("new", "newer"), result.artifacts, strict=True):
        assert f"`keel port {name}==1.0`" in findings(artifact)[code]
    assert "network" not in result.out


def test_no_network_is_needed_where_nothing_breaks(venv, no_network):
    venv.add_torch()
    venv.add("good", stable(), "torch>=2.9")
    assert venv.audit("--torch", "2.16")[0] == 0


def test_a_package_is_broken_by_what_it_imports(venv):
    venv.add_torch()
    venv.add("base", stable(SHIM_2_13))
    venv.add("plain", {"plain/__init__.py": "present = 1"})
    lines = {
        "fine": "from plain import present",
        "lonely": "import nowhere",
        "stale": "from plain import gone",
        "user": "import base",
    }
    for name, line in lines.items():
        files = files_of(name, stable())
        files[f"{name}/__init__.py"] += line
        venv.add(name, files)
    found = venv.audit()[1]
    real = [really.run(venv.site, f"import torch, {name}").returncode == 0 for name in lines]
    assert real == [True, False, False, False]
    said = [found[f"{name}==1.0"]["torch"]["2.10.0"]["loads"] for name in lines]
    assert said == [True, None, False, False]
    assert "Use a release of plain that has it" in findings(found["stale==1.0"])["broken-now"]
    assert "replace base==1.0" in findings(found["user==1.0"])["broken-now"]


def test_a_later_release_whose_dependency_fails_is_no_remedy(venv, publish):
    venv.add_torch()
    venv.add("ext", stable(SHIM_2_13))
    publish({"plain/__init__.py": "present = 1"}, name="plain")
    for version, name in (("2.0", "present"), ("3.0", "gone")):
        files = files_of("ext", stable())
        files["ext/__init__.py"] += f"from plain import {name}"
        publish(files, "plain", version=version)
    assert "`pip install ext==2.0`" in findings(venv.audit()[1]["ext==1.0"])["broken-now"]


def test_a_torch_that_keel_does_not_know_is_judged_by_its_own_files(venv):
    venv.add_torch("2.99.0+cpu", ("aoti_torch_from_the_future",))
    venv.add("future", stable("aoti_torch_from_the_future"))
    venv.add("gpu", stable("aoti_torch_from_the_future", needs=("libtorch_cuda.so",)))
    verdicts = [one["torch"]["2.99.0+cpu"]["loads"] for one in venv.audit()[1].values()]
    assert verdicts == [True, False]
    assert "keel doesn't know torch 2.99" in keel("audit", "--env", venv.root).out


def test_it_is_named_by_its_folder_its_python_or_by_being_active(venv, monkeypatch):
    venv.add_torch()
    venv.add("good", stable())
    monkeypatch.setenv("VIRTUAL_ENV", str(venv.root))
    for words in ([venv.root], [venv.root / "bin/python"], []):
        result = keel("audit", "--env", *words)
        assert (result.status, result.out.splitlines()[2].split()) == (0, ["good==1.0", "yes"])


def test_a_damaged_package_does_not_hide_the_others(venv):
    venv.add_torch()
    venv.add("cut", stable()[:2000], "torch")
    venv.add("good", stable())
    result = keel("audit", "--env", venv.root, "--json")
    (unreadable,) = json.loads(result.out)["unreadable"]
    assert (result.status, unreadable["file"], len(result.artifacts)) == (1, "cut==1.0", 1)
    assert "cut short" in unreadable["error"]


def test_an_editable_install_is_read_where_it_is(venv, tmp_path):
    venv.add_torch()
    really.install(tmp_path / "src", make.wheel(tmp_path, files_of("ext", stable(SHIM_2_13))))
    origin = json.dumps({"dir_info": {"editable": True}})
    venv.add("ext", {"ext.pth": f"{tmp_path}/src\n", "ext-1.0.dist-info/direct_url.json": origin})
    assert "broken-now" in findings(venv.audit()[1]["ext==1.0"])


def test_a_conda_environment(venv):
    site, meta = venv.site.relative_to(venv.root), venv.root / "conda-meta"
    meta.mkdir()
    packages = {
        ("pytorch", "2.10.0"): {f"{site}/{n}": x for n, x in really.torch_files("2.10.0").items()},
        ("help", "1"): {"lib/libhelp.so": library(soname="libhelp.so")},
        ("good", "1"): {f"{site}/good/libk.so": stable(needs=("libhelp.so",))},
        ("new", "1"): {"lib/libnew.so": stable(SHIM_2_13)},
    }
    for (name, version), files in packages.items():
        (venv.root / "files.zip").write_bytes(make.zip_of(files))
        really.install(venv.root, venv.root / "files.zip")
        record = {"name": name, "version": version, "subdir": "linux-64", "files": list(files)}
        (meta / f"{name}-{version}-0.json").write_text(json.dumps(record))
    status, found = venv.audit()
    assert (status, list(found), findings(found["good==1"])) == (1, ["good==1", "new==1"], {})
    assert "Ask conda for a build" in findings(found["new==1"])["broken-now"]


@pytest.mark.parametrize("name", ["", "absent", "file"])
def test_what_is_no_environment_gets_one_line(tmp_path, name):
    (tmp_path / "file").touch()
    result = keel("audit", "--env", tmp_path / name)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "is not a Python environment" in result.err
