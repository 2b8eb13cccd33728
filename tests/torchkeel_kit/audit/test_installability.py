"""A wheel that installers refuse, or install wrongly, fails the audit."""

import pytest

from . import builders as make
from .running import audit, keel

INFO = "ext-1.0.dist-info"


@pytest.fixture
def wheel(tmp_path):
    return make.wheel(tmp_path, {"ext/libk.so.1": make.stable()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"without": "RECORD"}, f"has no {INFO}/RECORD"),
        ({"without": "WHEEL"}, f"has no {INFO}/WHEEL"),
        ({"files": {f"{INFO}/WHEEL": "Wheel-Version: 2.0"}}, "gives 2.0 for Wheel-Version"),
        ({"files": {f"{INFO}/WHEEL": ""}}, "gives nothing for Wheel-Version"),
        ({"files": {f"{INFO}/RECORD": "a,b,c"}}, "its RECORD is not"),
        ({"files": {"other-1.dist-info/a": ""}}, "has other-1.dist-info beside"),
        ({"files": {"ext-1.0.data/etc/a": ""}}, "in no folder of .data"),
        ({"files": {f"{INFO}/entry_points.txt": "[console_scripts]\na=b"}}, "names no function"),
        ({"files": {f"{INFO}/entry_points.txt": "a"}}, "can't be parsed"),
        ({"links": {"ext/libk.so": "libk.so.1"}}, "ext/libk.so is a symbolic link"),
    ],
)
def test_its_contents(wheel, change, cause):
    found = audit(make.repacked(wheel, **change))
    assert (found.status, found.codes) == (1, {"not-installable": "error"})
    assert cause in found.message("not-installable")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"ext-2.0-{make.LINUX}.whl", "holds ext 1.0, which is not what its name says"),
        (f"other-1.0-{make.LINUX}.whl", "holds ext 1.0, which is not what its name says"),
        ("ext (1).whl", "its name is not of the form"),
    ],
)
def test_its_name(wheel, name, cause):
    assert cause in audit(wheel.rename(name)).message("not-installable")


def test_another_spelling_of_its_name_is_no_fault(wheel):
    assert audit(wheel.rename(f"Ext-1.0.0-1-{make.LINUX}.whl")).codes == {}


def test_an_invalid_python_range_is_named_and_the_audit_goes_on(tmp_path):
    path = make.wheel(tmp_path, {"ext/k.so": make.stable()}, extra="Requires-Python: >=3.6.*")
    result = keel("audit", path)
    assert (result.status, result.err) == (0, "")
    assert "warning invalid-metadata: Its Requires-Python is '>=3.6.*'" in result.out
