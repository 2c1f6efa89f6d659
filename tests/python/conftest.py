import contextlib
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from harness import ROOT, processes_tagged

pytest.register_assert_rewrite("frameworks", "looping", "trainer_cases")

HERE = Path(__file__).parent
SEARCH_PATH = os.pathsep.join(
    map(str, (ROOT / "python", ROOT / "tests/cluster", ROOT / "tests/gpu/programs", HERE))
)


@pytest.fixture(autouse=True)
def worker_environment(monkeypatch, tmp_path):
    """Workers find the package, and none outlives its test."""
    tag = f"TROUPE_TEST_{uuid.uuid4().hex}"
    monkeypatch.setenv(tag, "1")
    monkeypatch.setenv("PYTHONPATH", SEARCH_PATH, os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield
    assert processes_tagged(tag) == {}


@contextlib.contextmanager
def fork_server(*modules):
    """Gives a command like `python`, whose programs start at once."""
    env = {**os.environ, "PYTHONPATH": SEARCH_PATH, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE / "fork_server.py", "serve", f"{folder}/socket", *modules]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as server:
            assert server.stdout.readline() == b"ready\n"
            yield [sys.executable, "-S", HERE / "fork_server.py", f"{folder}/socket"]


@pytest.fixture(scope="session")
def forked_python():
    with fork_server() as python:
        yield python


@pytest.fixture(scope="session")
def python_with_frameworks():
    with fork_server(
        "lit",
        "torch.utils.tensorboard",
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "peft",
        "datasets",
    ) as python:
        yield python


@pytest.fixture
def programs(project, forked_python):
    from looping import Programs

    return Programs(project, forked_python)


@pytest.fixture
def jobs(project, python_with_frameworks):
    from frameworks import Jobs

    return Jobs(project, python_with_frameworks)


@pytest.fixture
def forked_workers(monkeypatch, python_with_frameworks):
    """For the jobs that Python starts for itself."""
    monkeypatch.setattr("troupe._launch.LOCAL_PYTHON", python_with_frameworks)


@pytest.fixture
def seeded():
    import torch

    torch.manual_seed(0)
