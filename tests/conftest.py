"""The fixtures that all the Python tests share, and the marker `matrix`."""

import os
import shutil
from collections import defaultdict

import pytest

pytest.register_assert_rewrite("harness", "chaos", "clusters", "tables")

from chaos import Machines  # noqa: E402
from clusters import Cluster, Network  # noqa: E402
from harness import EXACT, GPT_CASE, Faults, Project  # noqa: E402
from matrix import covering_subset  # noqa: E402
from programs import Program  # noqa: E402


def axes_of(item):
    """The case's value on each axis. Parameters that one `parametrize` lists together are one axis."""
    axes = dict(item.callspec.params)
    for marker in item.iter_markers("parametrize"):
        names = marker.args[0]
        if not isinstance(names, str):
            axes[",".join(names)] = [axes.pop(name) for name in names]
    return axes


@pytest.hookimpl(trylast=True)  # after -k has made its choice
def pytest_collection_modifyitems(config, items):
    """Keeps a subset of each matrix, and no slow test, unless `./dev test --all` has set TROUPE_TEST_ALL."""
    if os.environ.get("TROUPE_TEST_ALL"):
        return

    matrices = defaultdict(list)
    for item in items:
        if item.get_closest_marker("matrix"):
            matrices[item.function].append(item)

    left_out = [item for item in items if item.get_closest_marker("slow")]
    for cases in matrices.values():
        options = cases[0].get_closest_marker("matrix").kwargs
        kept = covering_subset([axes_of(case) for case in cases], **options)
        left_out += [case for index, case in enumerate(cases) if index not in kept]
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)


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
def gpt_project(project):
    """A project whose job is the GPT-2 reference case."""
    shutil.copytree(GPT_CASE, project.folder, dirs_exist_ok=True)
    return project


@pytest.fixture
def scheduler_flags():
    """A file overrides this to start its clusters differently."""
    return []


@pytest.fixture
def cluster(project, scheduler_flags):
    cluster = Cluster(project).start_scheduler(*scheduler_flags)
    yield cluster
    for hold in cluster.faults.folder.glob("all.*"):
        hold.unlink()
    cluster.shut_down()


@pytest.fixture
def network():
    network = Network()
    yield network
    network.remove()


@pytest.fixture
def machines(network, project):
    machines = Machines(project, network)
    yield machines
    machines.shut_down()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The EXACT job on one worker."""
    return Project(tmp_path_factory.mktemp("undisturbed")).train(workers=1, device="cpu", **EXACT)


@pytest.fixture
def program(project):
    return Program(project)


@pytest.fixture(scope="session")
def undisturbed_result(tmp_path_factory):
    """What own_program.c saves after exact training on one worker."""
    program = Program(Project(tmp_path_factory.mktemp("undisturbed")))
    program.run(1, trainer__exact=True).finish()
    return program.result()
