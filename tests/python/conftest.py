import os
import uuid
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "clusters")

from clusters import Cluster  # noqa: E402
from harness import ROOT, Project, processes_tagged  # noqa: E402


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    """Workers find the package, and none outlives its test."""
    tag = f"TROUPE_TEST_{uuid.uuid4().hex}"
    monkeypatch.setenv(tag, "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"), os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield
    assert processes_tagged(tag) == {}


@pytest.fixture
def project(tmp_path):
    project = Project(Path(tmp_path))
    yield project
    for run in project.runs:
        if run.process.returncode != 0:
            run.kill_all()


@pytest.fixture
def cluster(project):
    cluster = Cluster(project).start_scheduler()
    yield cluster
    cluster.shut_down()
