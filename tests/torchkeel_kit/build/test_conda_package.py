"""How conda-build is run, with a script in its place."""

import platform
from concurrent.futures import ThreadPoolExecutor

from torchkeel_kit import backends, toolchains
from torchkeel_kit.build import conda_package
from torchkeel_kit.build.job import Job


def test_builds_of_different_backends_take_turns_with_the_downloads(tmp_path, monkeypatch):
    tools, project, log = tmp_path / "tools", tmp_path / "project", tmp_path / "log"
    (tools / "bin").mkdir(parents=True)
    script = tools / "bin" / "conda-build"
    script.write_text(f"#!/bin/sh\necho in >>{log}; sleep 0.5; echo out >>{log}\n")
    script.chmod(0o755)
    (project / "recipe").mkdir(parents=True)
    (project / "recipe" / "meta.yaml").write_text("source: {path: ..}")
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchains, "install", lambda _: tools)

    def build(backend):
        job = Job(project, project, backend, platform.machine())
        (tmp_path / job.name).mkdir()
        return conda_package.run_recipe(job, tmp_path / job.name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(build, [None, backends.DEFAULT]))
    assert log.read_text().split() == ["in", "out"] * 2
