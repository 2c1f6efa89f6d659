import pytest

pytest.register_assert_rewrite("harness")

from harness import Project  # noqa: E402


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for run in project.runs:
        run.kill_all()
