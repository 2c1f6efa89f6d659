"""Workers that are lost, and checkpoints that are taken, while the scheduler is down."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import BACKENDS, ENDLESS, EXACT, SANITIZED, assert_same_training, defective, wait_until


def await_step(cluster, machines, steps=5):
    """Until rank 0 has gone that much further, as its machine shows."""

    def step():
        paths = [cluster.machine(name) / "step" for name in machines]
        return max((int(path.read_text() or 0) for path in paths if path.exists()), default=0)

    goal = step() + steps
    wait_until(lambda: step() >= goal, "training goes on without the scheduler")


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "it is gone")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("victims", [(0, 1), (3, 1)])
@pytest.mark.matrix
def test_survivors_go_on_by_themselves(cluster, backend, victims):
    cluster.add_machine("a", 4)
    settings = {"workers": {"min": 2, "max": 4}, "backend": backend, "recovery__timeout": "2s"}
    job = cluster.submit(**ENDLESS, **settings, callbacks=[defective()]).trains_on("aaaa")
    pids = job.workers()
    cluster.kill_scheduler()
    for rank in victims:
        kill(pids[rank])
        await_step(cluster, "a")

    cluster.start_scheduler()
    job.until(lambda: not {pids[rank] for rank in victims} & set(job.workers()), "the scheduler regroups")
    job.trains_on("aaaa").stop_with_no_step_lost()
    assert {3, 2} <= set(job.column("world_size"))


def test_a_job_that_loses_a_worker_meanwhile_ends_with_the_same_bytes(cluster, undisturbed):
    cluster.add_machines("abc")
    cluster.faults.hold(3, 12)
    job = cluster.submit(**EXACT, workers={"min": 2, "max": 3}, recovery__timeout="2s")
    lost = cluster.faults.await_held(job, 3)[0]
    cluster.kill_scheduler()
    kill(lost)
    cluster.faults.release(3)
    for name in "abc":
        wait_until(lambda n=name: n == job.nodes()[0] or len(outbox(cluster, n)) == 2, "it reaches step 8")

    cluster.faults.release(12)
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12] and not job.events("rollback")


def outbox(cluster, name):
    return list(cluster.work(name).glob("scratch/*/outbox/*[0-9]"))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_rollback_finds_the_checkpoint_that_the_lost_worker_took_meanwhile(
    cluster, project, undisturbed, is_shared
):
    cluster.add_machines("ab")
    cluster.faults.hold(3, 10)
    shared = {"checkpoint__dir": str(project.folder / "shared")} if is_shared else {}
    job = cluster.submit(**EXACT, **shared)
    pids = cluster.faults.await_held(job, 3)
    cluster.kill_scheduler()
    cluster.faults.release(3)
    wait_until(lambda: [len(outbox(cluster, name)) for name in "ab"] == [2, 2], "both have taken two")
    kill(pids[1])

    cluster.faults.release(10)
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "rollback") == [8] and job.column("step", "checkpoint") == [4, 8, 12]


def test_only_the_newest_checkpoints_wait_on_the_node(cluster):
    cluster.add_machine("a", 1)
    settings = {**ENDLESS, "checkpoint__every_steps": 2, "checkpoint__keep": 2}
    job = cluster.submit(**settings, workers=1, callbacks=[defective()]).trains_on("a")
    cluster.kill_scheduler()
    await_step(cluster, "a", 20)
    assert 2 <= len(outbox(cluster, "a")) <= 3  # one is added before another goes

    cluster.start_scheduler()
    job.trains(30)
    job.stop_with_no_step_lost()


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's memory is its own")
def test_events_that_wait_for_the_scheduler_take_bounded_memory_and_none_is_lost(cluster):
    cluster.add_machine("a")
    job = cluster.submit(**ENDLESS, workers=1, callbacks=[defective(pace_us=0, metrics=100)])
    wait_until(lambda: job.status()["step"] > 0, "it trains")
    pid = job.status()["workers"][0]["pid"]
    cluster.kill_scheduler()

    def sleeps():
        step = (cluster.machine("a") / "step").read_text()
        steps.append(step)
        return steps[-50:] == [step] * 50

    steps = []
    wait_until(sleeps, "it waits for the scheduler")
    assert int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) < 256 << 10

    cluster.start_scheduler()
    job.await_log("waiting for the scheduler, so this worker waits too")
    job.stop_with_no_step_lost()
    assert len(job.events("metric")) >= 100 * job.step()
