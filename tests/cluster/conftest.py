import pytest

pytest.register_assert_rewrite("harness", "clusters", "tables")

from clusters import Cluster, Network  # noqa: E402
from harness import EXACT, Faults, Project  # noqa: E402


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    """So that `device: auto` means the same on every machine."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for run in project.runs:
        if run.process.returncode != 0:
            run.kill_all()


@pytest.fixture
def faults(project):
    return Faults(project.folder / "faults")


@pytest.fixture
def cluster(project):
    cluster = Cluster(project).start_scheduler()
    yield cluster
    for hold in cluster.faults.folder.glob("all.*"):
        hold.unlink()
    cluster.shut_down()


@pytest.fixture
def network():
    network = Network()
    yield network
    network.remove()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The EXACT job on one worker."""
    return Project(tmp_path_factory.mktemp("undisturbed")).train(workers=1, device="cpu", **EXACT)
