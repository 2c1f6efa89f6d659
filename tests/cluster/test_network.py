"""Nodes in network namespaces of their own, which see no folder of the client's or the scheduler's."""

import shutil

import check
import pytest
from clusters import Cluster
from harness import CASES, ENDLESS, EXACT, JOIN_CASES, assert_same_training, defective, wait_until

PACED = {**ENDLESS, "callbacks": [defective()], "recovery__timeout": "2s"}


@pytest.fixture
def cluster(network, project):
    cluster = Cluster(project)
    cluster.prefix = network.add_host("head")
    yield cluster.start_scheduler("--listen", "0.0.0.0:0")
    cluster.shut_down()


def add_host(cluster, network, name, *flags, cpus=1):
    home = cluster.home / name
    home.mkdir()
    shutil.copy(cluster.file, home)
    hidden = [cluster.state, cluster.project.folder]
    script = "".join(f"mount -t tmpfs none {folder} && " for folder in hidden) + f'cd {home} && exec "$@"'
    prefix = [
        *(network.prefix if name in network.names else network.add_host)(name),
        "sh",
        "-c",
        script,
        "sh",
    ]
    return cluster.add_node(name, cpus, "--cluster", home / "cluster.yaml", *flags, prefix=prefix)


def test_reference_cases_across_three_nodes(cluster, network, project):
    for name in "abc":
        add_host(cluster, network, name, cpus=2)
    for index, case in enumerate([*CASES, *JOIN_CASES]):
        shutil.copytree(case, project.folder / case.name)
        workers = {} if case in JOIN_CASES else {"workers": 3}
        job = cluster.submit(
            job=f"{case.name}/job.yaml", placement="spread", trainer__zero_stage=index % 4, **workers
        )
        out = project.folder / f"{case.name}/out"
        cluster.troupe("fetch", job.finish().id, "--out", out)
        assert {worker["node"] for worker in job.events("membership")[0]["workers"]} == set("abc")
        check.compare_events(out, case / "expected")
        assert check.compare_weights(out, case) <= check.UPDATE_TOLERANCE


def test_only_one_half_of_a_partition_counts(cluster, network, undisturbed):
    cut = add_host(cluster, network, "a")
    for name in "bc":
        add_host(cluster, network, name)
    cluster.faults.hold(3, 11)
    job = cluster.submit(**EXACT, workers={"min": 1, "max": 3}, recovery__timeout="2s")
    evicted = cluster.faults.await_held(job, 3)[0]
    network.set_cable("a", False)
    cluster.faults.release(3)
    cluster.faults.await_held(job, 11)

    network.set_cable("a", True)
    wait_until(lambda: evicted not in cut.processes(), "the evicted worker is gone")
    cluster.faults.release(11)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12] and not job.events("rollback")


def test_a_whole_group_that_is_cut_off_trains_on_and_counts_for_nothing(cluster, network, undisturbed):
    cut = add_host(cluster, network, "a", cpus=2)
    cluster.faults.hold(3, 11)
    job = cluster.submit(**EXACT, recovery__timeout="2s")
    evicted = cluster.faults.await_held(job, 3)
    network.set_cable("a", False)
    cluster.faults.release(3)
    add_host(cluster, network, "b", cpus=2)
    wait_until(lambda: job.events("rollback"), "it starts again elsewhere")
    cluster.faults.await_held(job, 11)

    network.set_cable("a", True)
    wait_until(lambda: not set(evicted) & set(cut.processes()), "the evicted workers are gone")
    cluster.faults.release(11)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "rollback") == [0] and job.column("step", "checkpoint") == [4, 8, 12]


@pytest.mark.parametrize("address", ["127.0.0.1", "10.77.0.99"])
def test_an_address_that_peers_cannot_reach_is_named(cluster, network, address):
    add_host(cluster, network, "a", "--advertise", "127.0.0.1")
    add_host(cluster, network, "b", "--advertise", address)
    error = cluster.submit(recovery__timeout="2s").finish(1).status()["error"]
    assert all(part in error for part in ["rank 0", f"rank 1 at {address}", "--advertise"])


@pytest.mark.parametrize(("drops", "cut_off"), [({"a": "bc"}, "a"), ({"a": "c", "b": "c"}, "c")])
def test_a_node_that_loses_its_peers_one_way_is_evicted(cluster, network, drops, cut_off):
    for name in "abc":
        add_host(cluster, network, name)
    job = cluster.submit(**PACED, workers={"min": 2, "max": 3}).trains_on("abc")
    for source, targets in drops.items():
        network.drop(source, targets)
    job.trains_on("abc".replace(cut_off, ""))
    assert f"on node {cut_off} could not connect with node" in job.last("membership")["reason"]
    assert job.column("node", "avoid") == [cut_off]
    job.stop_with_no_step_lost()


def test_a_large_newcomer_that_its_peers_cannot_reach_does_not_push_them_out(cluster, network):
    add_host(cluster, network, "a", cpus=2)
    job = cluster.submit(**PACED, workers={"min": 2, "max": 5}, recovery__max_restarts=0).trains_on("aa")
    pids = job.workers()
    network.add_host("b")
    network.drop("a", "b")
    add_host(cluster, network, "b", cpus=3)
    job.await_avoiding("b")
    job.trains()
    assert job.workers() == pids
    job.stop_with_no_step_lost()


def test_a_job_that_needs_both_sides_outlasts_a_short_partition(cluster, network):
    for name in "ab":
        add_host(cluster, network, name)
    job = cluster.submit(**PACED, recovery__max_restarts=100).trains_on("ab")
    network.drop("a", "b")
    job.until(lambda: job.status()["restarts"] >= 2, "the group has broken, and cannot connect")
    network.mend("a")
    job.trains()
    job.stop_with_no_step_lost()
