"""Someone ships kernels of their own, with only the kit's wheel installed."""

import json
import re
import shlex
import shutil
import sys
import zipfile

import pytest
import yaml

import pages
from projects import REPOSITORY
from shell import sh

pytestmark = pytest.mark.network

CI = '"$(keel path ci)"'


@pytest.fixture(scope="module")
def project(tmp_path_factory, kit):
    folder = tmp_path_factory.mktemp("new") / "my wörk"
    folder.mkdir()
    sh("keel new my-ops", folder, kit)
    return folder / "my-ops"


def readme_commands(project):
    return re.findall(r"```sh\n(.*?)(?:pip install|```)", (project / "README.md").read_text(), re.S)


def test_the_readmes_commands_for_editing(project, kit, tmp_path):
    editing, _ = readme_commands(project)
    sh(f"uv venv -q --system-site-packages -p {shlex.quote(sys.executable)} venv", tmp_path, kit)
    output = sh(editing, project, tmp_path / "venv/bin", kit, VIRTUAL_ENV=tmp_path / "venv")
    assert re.search(r"\d+ passed", output)


def test_the_readmes_commands_for_shipping(project, kit):
    _, shipping = readme_commands(project)
    output = sh(shipping, project, kit)
    rows = [re.split(r"\s{2,}", line.strip())[1:] for line in output.splitlines()[-2:]]
    assert rows == [["pypi", "passed", "passed"], ["pypi", *["loads; device absent"] * 2]] or (
        rows == [["pypi", "passed", "passed"]] * 2  # on a machine with a GPU
    )
    for wheel in project.glob("dist/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            metadata = next(name for name in archive.namelist() if name.endswith("/METADATA"))
            assert b"torchkeel" not in archive.read(metadata).partition(b"\n\n")[0]


def test_the_scripts_take_it_from_its_sources_to_a_site(project, kit, tmp_path):
    def run(command, status=0):
        variables = {"KEEL_DIST": "the dist", "PROJECT": project}
        return sh(command, tmp_path, kit, tmp_path, status=status, **variables)

    # The machine needs no make, which is conda-build's own choice.
    for name in "make", "gmake":
        (tmp_path / name).symlink_to(shutil.which("false"))
    run("git init -q site && git -C site config user.name CI && git -C site config user.email ci@")
    assert "Run the build first" in run(f'{CI}/audit "$PROJECT"', status=2)
    run(f'{CI}/build "$PROJECT" --format wheel --format conda && {CI}/audit "$PROJECT"')
    run(f'{CI}/matrix "$PROJECT" --torch 2.13 --source conda-forge')
    run(f'{CI}/publish "$PROJECT" site')

    audited = json.loads((tmp_path / "the dist/audit.json").read_text())["artifacts"]
    assert [artifact["findings"] for artifact in audited] == [[], []]
    expected = ["no", "loads", "loads", "loads", "passed", "loads", "loads", "loads"]
    assert [row[:8] for row in pages.grid(tmp_path / "site").values()] == [expected] * 2
    assert run("git -C site status --short && git -C site rev-list --count HEAD") == "1\n"


@pytest.mark.slow
def test_the_manuals_jobs_for_gitlab(tmp_path, kit, dist):
    manual = (REPOSITORY / "docs/ci.md").read_text()
    jobs = yaml.safe_load(re.search(r"## GitLab.*?```yaml\n(.*?)```", manual, re.S)[1])
    sh("keel new my-ops && git init -q --bare site.git && uv venv --seed image", tmp_path, kit)
    variables = {"KEEL_KIT": next(dist.glob("torchkeel_kit-*.whl")), "SITE": tmp_path / "site.git"}
    for job in ("packages", "publish"):
        script = "\n".join([*jobs["default"]["before_script"], *jobs[job]["script"]])
        sh(script, tmp_path / "my-ops", tmp_path / "image/bin", **variables)
    assert (tmp_path / "my-ops" / jobs["packages"]["artifacts"]["reports"]["junit"]).is_file()
    sh("git clone -q --branch pages site.git site && keel index --out site --verify", tmp_path, kit)
    assert [row.count("passed") for row in pages.grid(tmp_path / "site").values()] == [2, 2]
