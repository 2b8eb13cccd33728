"""`ci/publish --branch`: a site in a git repository that several projects publish to."""

import shlex
import sys
from pathlib import Path

import pytest

import pages
from shell import sh
from torchkeel_kit import resources

from ..audit import builders as make
from . import git_server
from .sites import SITE, change, resolved

pytestmark = pytest.mark.lengthy

PUBLISH = shlex.quote(str(resources.CI / "publish"))
BRANCH = "site.git --branch pages"


@pytest.fixture(autouse=True)
def _repository(_in_an_empty_folder):
    run("git init -q --bare site.git")


def run(command, status=0, **variables):
    settings = {"GIT_CONFIG_GLOBAL": Path("gitconfig").absolute(), "no_proxy": "127.0.0.1"}
    return sh(command, Path(), Path(sys.executable).parent, status=status, **settings, **variables)


def project(folder, name=None, **options):
    files = {"ext.py": folder}
    make.wheel(Path(folder, "dist"), files, (), name=name or folder, tag="py3-none-any", **options)
    Path(folder, "pyproject.toml").touch()


def published():
    """The projects in a new clone, once that is verified."""
    run(f"rm -rf '{SITE}' && git -c core.autocrlf=false clone -q -b pages site.git '{SITE}'")
    assert change("--verify").status == 0
    return sorted(name.partition("-")[0] for name in pages.grid(SITE))


def overtaken_by(folder):
    """That project publishes while the next push is on its way."""
    hook, here = Path("site.git/hooks/pre-receive"), shlex.quote(str(Path.cwd()))
    hook.parent.mkdir(exist_ok=True)
    lines = ['rm "$0"', "unset ${!GIT_@}", f"cd {here}", f"{PUBLISH} {folder} {BRANCH}"]
    hook.write_text("\n".join(["#!/usr/bin/env bash", *lines]))
    hook.chmod(0o755)


def test_projects_that_publish_at_once_lose_nothing():
    for name in "abc":
        project(name)
    run(f"for name in a b c; do {PUBLISH} $name {BRANCH} & done; for _ in 1 2 3; do wait -n; done")
    assert published() == ["a", "b", "c"]
    assert "is up to date" in run(f"{PUBLISH} a {BRANCH}")


def test_a_yank_that_is_overtaken_is_made_again():
    project("a"), project("b")
    run(f"{PUBLISH} a {BRANCH} && rm -r a/dist")
    overtaken_by("b")
    assert "made again" in run(f"{PUBLISH} a {BRANCH} --yank a==1.0 --reason 'it is slow'")
    assert (published(), resolved("a"), resolved("b")) == (["a", "b"], "", "b==1.0")
    assert "(2 checked)" in run(f"{PUBLISH} a {BRANCH} --verify")


def test_of_two_builds_of_one_release_the_later_is_refused():
    project("a"), project("b", name="a")
    overtaken_by("b")
    assert "with other bytes" in run(f"{PUBLISH} a {BRANCH}", status=2)
    assert published() == ["a"]
    assert (
        next(SITE.glob("files/*.whl")).read_bytes() == next(Path("b").rglob("*.whl")).read_bytes()
    )


def test_gits_settings_neither_drop_nor_change_a_file():
    Path("ignored").write_text("*.whl\n")
    run('git config --global core.excludesFile "$PWD/ignored"')
    run("git config --global core.autocrlf input")
    project("a", extra="Summary: From Windows\r\n")
    run(f"{PUBLISH} a {BRANCH}")
    assert published() == ["a"]


def test_a_checkout_gets_a_commit_and_no_push():
    project("a")
    run("git config --global user.name CI && git config --global user.email ci@example.org")
    run(f"git clone -q site.git mine && echo '*.whl' >mine/.gitignore && {PUBLISH} a mine")
    assert "files/a-1.0-py3-none-any.whl" in run("git -C mine ls-tree -r --name-only HEAD").split()
    assert run("git -C site.git for-each-ref") == ""
    # Someone spoils the site, and pushes that.
    run("cd mine && git rm -q files/*.whl && git commit -qm Tidy && git push -q origin HEAD:pages")
    assert "any.whl: is missing" in run(f"{PUBLISH} a {BRANCH} --verify", status=1)


def test_the_token_logs_in_and_is_never_shown(tmp_path):
    project("a")
    with git_server.serving(tmp_path, "s3cret/Token") as url:
        command = f"{PUBLISH} a {url}/{BRANCH}"
        refusal = run(command, status=2, KEEL_SITE_TOKEN="s3cret/Wrong")
        said = run(command, KEEL_SITE_TOKEN="s3cret/Token", GIT_TRACE=1)
    assert ("Check its address" in refusal, "s3cret" in refusal + said) == (True, False)
    assert published() == ["a"]


def test_a_push_that_is_forbidden_is_not_tried_again():
    project("a")
    run("mkdir -p site.git/hooks && ln -s $(type -P false) site.git/hooks/pre-receive")
    said = run(f"{PUBLISH} a {BRANCH}", status=2)
    assert ("may write to pages" in said, "made again" in said) == (True, False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("site.git --branch", "can't name a branch"),
        ("site.git --branch='a b'", "can't name a branch"),
        ("file:///site.git", "Add --branch"),
        ("http://me:hunter2@127.0.0.1:1/site.git --branch pages", "set KEEL_SITE_TOKEN"),
        (f"{BRANCH} --yank a==1.0", "has no catalogue.json"),
    ],
)
def test_a_bad_call_gets_one_line_and_pushes_nothing(words, cause):
    project("a")
    said = run(f"{PUBLISH} a {words}", status=2)
    assert (cause in said, said.count("\n"), "hunter2" in said) == (True, 1, False)
    assert run("git -C site.git for-each-ref") == ""
