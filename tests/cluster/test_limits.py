"""troupe keeps within the limits of its cgroup, as in a container."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest
from harness import TROUPE, after, mounting, wait_until


def own_cgroups():
    """The path of each controller, and under "" that of version 2."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}


@pytest.fixture
def one_cpu():
    """A prefix for a command that runs in a new cgroup, with a quota of one CPU."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this machine has only one CPU")
    paths = own_cgroups()
    is_old = "cpu" in paths
    parent = Path("/sys/fs/cgroup", *(["cpu", paths["cpu"]] if is_old else [paths[""]]))
    group = parent / f"troupe-{uuid.uuid4().hex[:8]}"
    try:
        group.mkdir()
        (group / ("cpu.cfs_quota_us" if is_old else "cpu.max")).write_text("100000")
    except OSError as problem:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip(f"this machine gives no cgroup with a quota: {problem}")
    yield after(f"echo $$ >{group}/cgroup.procs")
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup is empty")
    group.rmdir()


def test_a_node_offers_no_more_cpus_than_its_cgroup_allows(one_cpu, cluster):
    node = cluster.nodes["a"] = cluster.start("node", "--name", "a", prefix=one_cpu)
    wait_until(lambda: "has joined" in node.stderr, "the node joins")
    assert [each["cpus"] for each in cluster.json("nodes")] == [1]


def test_a_model_that_exceeds_its_cgroups_memory_is_refused(project):
    """The cgroup's files are stand-ins, which only this run sees."""
    paths, limit = own_cgroups(), 64 << 20
    if "memory" in paths:
        group = f"/sys/fs/cgroup/memory/{paths['memory']}"
        files = {"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit}
    else:
        group, files = f"/sys/fs/cgroup/{paths['']}", {"memory.max": limit, "memory.swap.max": 0}
    writes = " && ".join(f"echo {value} >{group}/{name}" for name, value in files.items())
    program = [*mounting("/sys/fs/cgroup"), *after(f"mkdir -p {group} && {writes}"), TROUPE]
    assert "64.0 MiB" in project.refusal(options={"program": program}, model__sizes=[4, 3000, 3000, 3])
