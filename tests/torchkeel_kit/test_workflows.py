"""What GitHub's documentation asks of the workflows, beyond what actionlint checks."""

import re

import pytest
import yaml

from projects import REPOSITORY
from shell import sh

FOLDER = REPOSITORY / ".github" / "workflows"
# The first major of each action that runs on Node 24.
NODE_24 = {
    "cache": 5,
    "checkout": 5,
    "download-artifact": 7,
    "setup-python": 6,
    "upload-artifact": 6,
}


def workflow(name):
    return yaml.safe_load((FOLDER / name).read_text())


def test_no_action_runs_on_node_20():
    text = "".join(path.read_text() for path in FOLDER.iterdir())
    used = re.findall(r"uses: actions/([\w-]+)@v(\d+)", text)
    assert {name for name, major in used if int(major) >= NODE_24[name]} == {*NODE_24}
    assert [name for name, major in used if int(major) < NODE_24[name]] == []


@pytest.mark.parametrize("has_pages", [True, False])
def test_publishing_asks_for_a_build_of_pages(tmp_path, has_pages):
    assert workflow("release.yml")["permissions"]["pages"] == "write"
    step = workflow("keel.yml")["jobs"]["publish"]["steps"][-1]["run"]
    gh = f'gh() {{ echo "$*" >>calls; echo {str(has_pages).lower()}; }}'
    sh(f"{gh}\n{step}", tmp_path, GITHUB_REPOSITORY="some/ops")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ("api --method POST repos/some/ops/pages/builds" in calls) == has_pages


@pytest.mark.parametrize(("free", "status"), [(14, 1), (39, 0)])
def test_the_whole_check_starts_only_with_room_for_it(tmp_path, free, status):
    *_, making_room, check = workflow("ci.yml")["jobs"]["test"]["steps"]
    assert check["run"] == ".ci/run"
    # With no PATH, the step can run only these stand-ins, and so deletes nothing here.
    stand_ins = f"PATH=/nonexistent; sudo() {{ :; }}; df() {{ :; }}; tail() {{ echo ' {free}'; }}"
    sh(f"{stand_ins}\n{making_room['run']}", tmp_path, status=status)
