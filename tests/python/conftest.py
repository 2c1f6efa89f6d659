import os
import uuid

import pytest
from harness import ROOT, processes_tagged


@pytest.fixture(autouse=True)
def worker_environment(monkeypatch, tmp_path):
    """Workers find the package, and none outlives its test."""
    tag = f"TROUPE_TEST_{uuid.uuid4().hex}"
    monkeypatch.setenv(tag, "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"), os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield
    assert processes_tagged(tag) == {}
