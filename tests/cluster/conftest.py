import pytest

pytest.register_assert_rewrite("harness")

from harness import Project  # noqa: E402


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    """So that `device: auto` means the same on every machine."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for run in project.runs:
        run.kill_all()
