"""What GitHub's documentation asks of the workflows, beyond what actionlint checks."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from projects import REPOSITORY
from shell import sh

from .audit import builders as make

FOLDER = REPOSITORY / ".github" / "workflows"
# The first major of each action that runs on Node 24.
NODE_24 = {
    "attest": 4,
    "cache": 5,
    "checkout": 5,
    "download-artifact": 7,
    "setup-python": 6,
    "upload-artifact": 6,
}


def workflow(name):
    return yaml.safe_load((FOLDER / name).read_text())


def step(job, name):
    return next(s for s in workflow("keel.yml")["jobs"][job]["steps"] if s.get("name") == name)


def test_each_action_is_pinned_to_a_commit_that_runs_on_node_24():
    text = "".join(path.read_text() for path in FOLDER.iterdir())
    used = re.findall(r"uses: actions/([\w-]+)@[0-9a-f]{40} # v(\d+)\.", text)
    assert len(used) == len(re.findall(r"uses: [^.]", text))
    assert {name for name, major in used if int(major) >= NODE_24[name]} == {*NODE_24}
    assert [name for name, major in used if int(major) < NODE_24[name]] == []


def test_a_caller_that_grants_only_reading_and_no_secret_is_not_refused():
    called = workflow("keel.yml")
    asked = [job.get("permissions", {}) for job in (called, *called["jobs"].values())]
    assert {pair for permissions in asked for pair in permissions.items()} == {("contents", "read")}
    interface = called[True]["workflow_call"]  # YAML reads `on` as true.
    assert not any(one.get("required") for kind in interface.values() for one in kind.values())


def test_the_artifacts_keep_the_hidden_folder_of_the_debug_symbols():
    steps = [one for job in workflow("keel.yml")["jobs"].values() for one in job["steps"]]
    uploads = [one["with"] for one in steps if "upload-artifact" in one.get("uses", "")]
    assert [(one["path"], one["include-hidden-files"]) for one in uploads] == [("dist", True)] * 2


def test_no_job_is_cancelled_for_another():
    assert not any("concurrency" in job for job in workflow("keel.yml")["jobs"].values())


@pytest.mark.parametrize("mirror", ["", "https://example.org/a b?$(id)"])
def test_a_mirror_reaches_the_later_steps_and_otherwise_the_runners_own_stays(tmp_path, mirror):
    pip = tmp_path / "kit/bin/pip"
    pip.parent.mkdir(parents=True)
    pip.write_text('#!/bin/sh\necho "$PIP_INDEX_URL $*"')
    pip.chmod(0o755)
    (tmp_path / "env").touch()
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_ENV": "env", "GITHUB_PATH": "path"}
    given = {"KIT": "./kit", "INDEX": mirror, "CHANNEL": mirror, "PIP_INDEX_URL": "own"}
    script = f"python() {{ :; }}\n{step('build', 'Install the kit')['run']}"
    assert sh(script, tmp_path, **runner, **given) == f"{mirror or 'own'} install ./kit\n"
    names = ["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "KEEL_CONDA_CHANNEL"] if mirror else []
    assert (tmp_path / "env").read_text().splitlines() == [f"{name}={mirror}" for name in names]


@pytest.mark.parametrize(("shared", "title"), [("", "ops"), ("some/site", "Packages")])
def test_publishing_pushes_to_its_own_repository_or_to_a_shared_one(tmp_path, shared, title):
    repository = shared or "some/ops"
    make.wheel(tmp_path / "dist", {"ext.py": ""}, (), tag="py3-none-any")
    sh(f"touch pyproject.toml && git init -q --bare server/{repository}", tmp_path)
    runner = {"GITHUB_SERVER_URL": tmp_path / "server", "GITHUB_REPOSITORY": "some/ops"}
    runner |= {"GITHUB_ACTOR": "someone", "KEEL_CACHE": tmp_path / "cache", "PROJECT": "."}
    given = {"BRANCH": "pages", "SHARED": shared, "URL": "https://example.org"}
    sh(step("publish", "Publish")["run"], tmp_path, Path(sys.executable).parent, **runner, **given)
    page = sh(f"git -C server/{repository} show pages:index.html", tmp_path)
    assert (f"<h1>{title}</h1>" in page, "https://example.org/simple ext" in page) == (True, True)


@pytest.mark.parametrize("has_pages", [True, False])
def test_publishing_asks_for_a_build_of_pages(tmp_path, has_pages):
    assert workflow("release.yml")["jobs"]["kernels"]["permissions"]["pages"] == "write"
    asking = step("publish", "Ask GitHub Pages to build the site")["run"]
    gh = f'gh() {{ echo "$*" >>calls; echo {str(has_pages).lower()}; }}'
    sh(f"{gh}\n{asking}", tmp_path, GITHUB_REPOSITORY="some/ops")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ("api --method POST repos/some/ops/pages/builds" in calls) == has_pages


@pytest.mark.parametrize(("free", "status"), [(14, 1), (39, 0)])
def test_the_whole_check_starts_only_with_room_for_it(tmp_path, free, status):
    *_, making_room, check = workflow("ci.yml")["jobs"]["test"]["steps"]
    assert check["run"] == ".ci/run"
    # With no PATH, the step can run only these stand-ins, and so deletes nothing here.
    stand_ins = f"PATH=/nonexistent; sudo() {{ :; }}; df() {{ :; }}; tail() {{ echo ' {free}'; }}"
    sh(f"{stand_ins}\n{making_room['run']}", tmp_path, status=status)
