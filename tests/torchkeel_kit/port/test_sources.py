"""What `keel port` takes as a source, and what it says of one that it can't use."""

import io
import shutil
import tarfile

import pytest

import mirror
from torchkeel_kit import files, resources
from torchkeel_kit.cli import main
from torchkeel_kit.errors import InputError
from torchkeel_kit.port import packages, recipes, source

from .porting import package


def refusal(capfd, *arguments):
    assert main(["port", *map(str, arguments), "--check"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    return line


def test_sources_that_cannot_be_used(tmp_path, capfd):
    cmake = package(
        tmp_path / "cmake", {"CMakeLists.txt": "", "a.cpp": "", "setup.py": "import skbuild"}
    )
    meson = package(
        tmp_path / "meson",
        {"pyproject.toml": '[build-system]\nbuild-backend="mesonpy"', "setup.py": ""},
    )
    (tmp_path / "text.tar.gz").write_text("words")
    for given, words in {
        cmake: "is built by CMake alone",
        meson: "is built by mesonpy, and has no setup.py",
        package(tmp_path / "bare", {}): "holds no C++ or CUDA",
        tmp_path / "text.tar.gz": "it is no archive of sources",
        tmp_path / "nowhere": "doesn't exist",
        "gone-1.0.tar.gz": "doesn't exist",
    }.items():
        assert words in refusal(capfd, given)


def archive(path, name, size=0):
    with tarfile.open(path, "w:gz") as made:
        member = tarfile.TarInfo(name)
        member.size = size
        made.addfile(member, io.BytesIO(bytes(size)))
    return path


def test_an_sdist_stays_in_its_folder_and_under_the_limit(tmp_path, capfd, monkeypatch):
    assert "can't be unpacked" in refusal(capfd, archive(tmp_path / "a.tar.gz", "../../outside"))
    monkeypatch.setattr(source, "MOST_BYTES", 10)
    assert "unpacks to more than" in refusal(capfd, archive(tmp_path / "b.tar.gz", "big", 11))


def test_a_copy_leaves_out_earlier_builds_and_writes_through_no_link(tmp_path):
    folder = package(
        tmp_path / "tiny", {"a.cpp": "", "build/x": "", "env/pyvenv.cfg": "", "src/build/y": ""}
    )
    (tmp_path / "elsewhere").write_text("kept")
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    (folder / "src/loop").symlink_to("..")
    top = source.find(str(folder)).unpack(tmp_path / "copy")
    (top / "link").write_text("changed")
    found = {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}
    assert found == {"setup.py", "a.cpp", "link", "src/build/y"}
    assert (tmp_path / "elsewhere").read_text() == "kept"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """It has two sdists of `tiny`, and only a wheel of `closed`."""
    for name in "tiny", "closed":
        (tmp_path / "index" / name).mkdir(parents=True)
    for version in "0.3", "0.4":
        package(tmp_path / f"tiny-{version}")
        shutil.make_archive(
            tmp_path / f"index/tiny/tiny-{version}", "gztar", tmp_path, f"tiny-{version}"
        )
    (tmp_path / "index/closed/closed-1-py3-none-any.whl").touch()
    (tmp_path / "home").mkdir()
    with (
        mirror.serving(tmp_path / "index", "login") as server,
        mirror.new_user(tmp_path / "home", monkeypatch),
    ):
        monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("//", f"//{mirror.LOGIN}@"))
        yield tmp_path / "index"


@pytest.mark.lengthy
def test_a_name_is_fetched_from_the_users_index(index, capfd):
    assert source.find("Tiny").origin.name == "tiny-0.4.tar.gz"
    assert (
        source.find("tiny==0.3").origin.read_bytes()
        == (index / "tiny/tiny-0.3.tar.gz").read_bytes()
    )
    capfd.readouterr()
    assert "has no such package" in refusal(capfd, "tiny==9")
    assert "has only wheels" in refusal(capfd, "closed")


RECIPE = """
schema = 1
name = "tiny"
version = "0.3"
sha256 = "{}"
[edit.two]
file = "a.cpp"
old = "return 1"
new = "return 2"
reason = "one is too few"
"""


@pytest.mark.lengthy
def test_a_recipe_checks_and_edits_its_sdist(index, tmp_path):
    good = RECIPE.format(files.sha256(index / "tiny/tiny-0.3.tar.gz"))

    def unpacked(text, name):
        (tmp_path / "tiny.toml").write_text(text)
        return source.find(str(tmp_path / "tiny.toml")).unpack(tmp_path / name)

    assert "return 2" in (unpacked(good, "good") / "a.cpp").read_text()
    with pytest.raises(InputError, match="but its recipe says"):
        unpacked(RECIPE.format("0" * 64), "hash")
    with pytest.raises(InputError, match="which has no 'return 7'"):
        unpacked(good.replace("return 1", "return 7"), "text")
    with pytest.raises(InputError, match="which has no"):
        unpacked(good.replace('"a.cpp"', f'"{tmp_path}/tiny-0.3/a.cpp"'), "outside")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("schema = 2", "reads versions up to 1"),
        ('backends = ["rocm"]', "unknown value 'rocm'"),
        ('test-comand = "x"', "Did you mean 'test-command'"),
        ('test-needs-gpu = "yes"', "expected true or false"),
        ("environment = { A = 1 }", "expected a string"),
        ("conda-names = { a = false }", "expected a string"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_with_its_line(tmp_path, line, words):
    (tmp_path / "r.toml").write_text(f'name = "a"\nversion = "1"\nsha256 = "0"\n{line}\n')
    with pytest.raises(InputError, match=rf"r.toml:4: .*{words}"):
        recipes.load(tmp_path / "r.toml")


def test_a_conda_package_takes_conda_forges_names():
    lines = "torch>=2.10", "OpenCV_Python<5", "tilelang==0.1", "Six===1.17", "a; extra == 'dev'"
    found = packages.for_conda(lines, {"opencv.python": "opencv", "tilelang": ""})
    assert [*found] == ["pytorch >=2.10", "opencv <5", "six ==1.17"]


def test_our_recipes_are_found_by_name_and_edit_no_native_code():
    paths = [*resources.PORTS.glob("*.toml")]
    assert len(paths) >= 5
    for path in paths:
        recipe = recipes.find(path.stem.upper().replace("-", "_"))
        assert recipe.name == path.stem
        assert recipe.test_command
        assert all(edit.file.endswith(".py") and edit.reason for edit in recipe.edits)
