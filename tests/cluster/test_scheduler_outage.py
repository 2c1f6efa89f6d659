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


@pytest.mark.parametrize("trouble", ["error", "frozen worker", "frozen scheduler"])
def test_survivors_go_on_after_other_troubles_too(cluster, trouble):
    cluster.add_machines("abc")
    settings = {"workers": {"min": 2, "max": 3}, "recovery__timeout": "3s"}
    job = cluster.submit(**ENDLESS, **settings, callbacks=[defective()]).trains_on("abc")
    first, second, _ = job.nodes()
    if trouble == "frozen scheduler":
        cluster.scheduler.process.send_signal(signal.SIGSTOP)
        kill(job.workers()[0])
    elif trouble == "frozen worker":
        cluster.kill_scheduler()
        os.kill(job.workers()[0], signal.SIGSTOP)
    else:
        cluster.kill_scheduler()
        cluster.set_defect(first, "device")
    await_step(cluster, second)

    if trouble == "frozen scheduler":
        cluster.scheduler.process.send_signal(signal.SIGCONT)
    else:
        cluster.start_scheduler()
    job.until(lambda: len(job.events("membership")) > 1, "the scheduler regroups")
    job.trains()
    job.stop_with_no_step_lost()


def test_survivors_go_on_if_the_scheduler_dies_in_the_middle_of_a_regroup(cluster):
    cluster.add_machines("abcd")
    settings = {"workers": {"min": 2, "max": 4}, "recovery__mirrors": 2}
    job = cluster.submit(**ENDLESS, **settings, callbacks=[defective()]).trains_on("abcd")
    pids, nodes = job.workers(), job.nodes()
    cluster.faults.arm("all", "listen")
    kill(pids[0])
    cluster.faults.await_holding(pids[1])
    kill(pids[1])
    wait_until(lambda: job.status()["restarts"] and pids[1] not in job.pids(), "that generation is aborted")
    cluster.kill_scheduler()
    cluster.faults.disarm("all", "listen")
    await_step(cluster, nodes[2])

    cluster.start_scheduler()
    job.until(lambda: pids[0] not in job.workers(), "the scheduler regroups")
    job.trains_on("abcd").stop_with_no_step_lost()


def test_a_job_that_loses_a_worker_meanwhile_ends_with_the_same_bytes(cluster, undisturbed):
    cluster.add_machines("abc")
    cluster.faults.hold(3, 12)
    job = cluster.submit(**EXACT, workers={"min": 2, "max": 3}, recovery__timeout="2s")
    lost = cluster.faults.await_held(job, 3)[0]
    cluster.kill_scheduler()
    kill(lost)
    cluster.faults.release(3)
    for name in "abc":
        wait_until(lambda n=name: n == job.nodes()[0] or 8 in outbox(cluster, n), "it reaches step 8")

    cluster.faults.release(12)
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint")[-2:] == [8, 12] and not job.events("rollback")


def outbox(cluster, name):
    """The steps of the parts that wait on that node."""
    names = (path.name.removesuffix(".sending") for path in cluster.work(name).glob("scratch/*/outbox/*"))
    return [int(name.split("-")[2]) for name in names if "." not in name]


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
    wait_until(lambda: all(8 in outbox(cluster, name) for name in "ab"), "both have taken two")
    kill(pids[1])

    cluster.faults.release(10)
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "rollback") == [8] and job.column("step", "checkpoint")[-2:] == [8, 12]


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_newest_checkpoints_wait_and_more_follow(cluster, project, is_shared):
    cluster.add_machine("a", 1)
    folder = project.folder / "shared"
    checkpoint = {"every_steps": 2, "keep": 2, **({"dir": str(folder)} if is_shared else {})}
    job = cluster.submit(trainer__max_epochs=10**9, workers=1, checkpoint=checkpoint, callbacks=[defective()])
    job.trains_on("a")
    cluster.kill_scheduler()
    await_step(cluster, "a", 100)
    assert 2 <= len(outbox(cluster, "a")) <= 5  # with one that is being sent, and one that is just added
    assert len(list(folder.glob(".*.partial"))) < 25

    cluster.start_scheduler()
    job.trains(150)
    goal = job.step()
    job.until(lambda: job.last("checkpoint")["step"] > goal and not outbox(cluster, "a"), "checkpoints go on")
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
