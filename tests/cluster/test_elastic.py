"""Jobs that change size on a cluster."""

import os
import signal

import pytest
from harness import ENDLESS, EXACT, PATIENCE, assert_same_training, defective, probe, wait_until

ELASTIC = {**EXACT, "workers": {"min": 1, "max": 3}}


def sizes(job):
    return [len(workers) for workers in job.column("workers", "membership")]


def await_leaver(job):
    wait_until(lambda: any(w["state"] == "leaving" for w in job.status()["workers"]), "a worker is leaving")


def test_drain_grow_and_kill(cluster, undisturbed):
    cluster.add_nodes("abc")
    cluster.faults.hold(3)
    job = cluster.submit(**ELASTIC)
    cluster.faults.await_held(job, 3)
    drain = cluster.start("drain", "a")
    await_leaver(job)
    step = job.await_generation(2, 3)
    drain.finish()
    assert [node["state"] for node in cluster.json("nodes")] == ["drained", "up", "up"]

    cluster.add_node("d")
    job.await_workers(3)
    step = job.await_generation(3, step)
    cluster.nodes["b"].kill_all()
    cluster.faults.release(step)
    assert_same_training(job.finish(), undisturbed)
    assert sizes(job) == [3, 2, 3, 2]
    assert not job.events("rollback")


@pytest.mark.matrix(pairs=False)
@pytest.mark.parametrize("rank", [2, 1], ids=["a node's leader", "another"])
@pytest.mark.parametrize(("point", "stage"), [("reduce", 1), ("block-backward", 3)])
def test_a_kill_on_nodes_of_several_workers(cluster, undisturbed, rank, point, stage):
    cluster.add_nodes("ab", 2)
    cluster.faults.hold(3)
    job = cluster.submit(**{**EXACT, "workers": {"min": 3, "max": 4}}, trainer__zero_stage=stage)
    cluster.faults.arm(cluster.faults.await_held(job, 3)[rank], point)
    cluster.faults.release(3)
    assert_same_training(job.finish(), undisturbed)
    assert sizes(job)[0] == 4 and cluster.faults.have_fired() and not job.events("rollback")


@pytest.mark.parametrize("how", ["scale", "SIGTERM"])
def test_leavers_hand_over_even_with_no_mirrors(cluster, undisturbed, how):
    cluster.add_nodes("ab", 2)
    cluster.faults.hold(3)
    job = cluster.submit(**ELASTIC, recovery__mirrors=0)
    cluster.faults.await_held(job, 3)
    if how == "scale":
        assert "is outside that" in cluster.troupe("scale", job.id, 4, status=1).stderr
        cluster.troupe("scale", job.id, 1)
    else:
        cluster.nodes["a"].process.terminate()
        wait_until(lambda: len(job.status()["workers"]) == 4, "a replacement has started")
        wait_until(lambda: "starting" not in str(job.status()), "it is ready")
    await_leaver(job)
    cluster.faults.release(job.await_generation(2, 3))
    assert_same_training(job.finish(), undisturbed)
    assert sizes(job) == [3, 1 if how == "scale" else 2]
    assert not job.events("rollback")
    if how == "SIGTERM":
        cluster.nodes["a"].finish()


def test_below_min_it_waits_with_its_state_and_says_so(cluster, undisturbed):
    cluster.add_nodes("ab")
    cluster.faults.hold(3)
    job = cluster.submit(**EXACT, workers={"min": 2, "max": 3})
    survivor = cluster.faults.await_held(job, 3)[0]
    cluster.nodes["b"].kill_all()
    cluster.faults.release(3)
    wait_until(lambda: "waiting for workers" in job.status().get("reason", ""), "it waits")
    cluster.add_node("c")
    assert_same_training(job.finish(), undisturbed)
    assert survivor in job.workers() and not job.events("rollback")


def test_a_higher_priority_shrinks_then_checkpoints_and_requeues(cluster, project):
    endless = {**ELASTIC, "schedule": {}, "trainer__max_epochs": 10**6, "checkpoint__every_steps": 10**6}
    cluster.add_node("a", 3)
    job = cluster.submit(**endless)
    wait_until(lambda: job.events("step"), "it trains")
    cluster.submit_script(2, "true", priority=1).finish()
    wait_until(lambda: sizes(job)[-1] == 3, "it has grown again")
    assert sizes(job)[1] == 1 and not job.checkpoints()

    cluster.submit_script(3, "true", priority=1).finish()
    wait_until(lambda: "preempted" in job.events("membership")[-1]["reason"], "it is back")
    resumed = job.events("membership")[-1]["step"]
    wait_until(lambda: job.column("step")[-1] > resumed, "it trains again")
    cluster.troupe("cancel", job.id)
    steps = job.finish(1).column("step")
    assert steps == list(range(1, len(steps) + 1)) and job.checkpoints() == [resumed, steps[-1]]
    assert job.column("loss") == project.train(
        **{**endless, "workers": 1}, trainer__max_steps=len(steps)
    ).column("loss")


def test_a_rollback_fetches_its_checkpoint_from_the_scheduler(cluster, undisturbed):
    cluster.add_nodes("ab")
    cluster.faults.hold(7)
    job = cluster.submit(**EXACT)
    pids = cluster.faults.await_held(job, 7)
    wait_until(job.checkpoints, "the checkpoint is whole")
    os.kill(pids[1], signal.SIGKILL)
    cluster.faults.release(7)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "rollback") == [4]


def test_submit_resumes_from_a_local_run(cluster, project, undisturbed):
    cluster.add_nodes("ab")
    job = cluster.submit("--resume", project.train(**EXACT).out / "checkpoints/step-4", **EXACT).finish()
    assert job.column("step") == list(range(5, 13))
    assert job.model_bytes() == undisturbed.model_bytes()


def test_a_worker_that_dies_while_the_scheduler_is_away(cluster, undisturbed):
    cluster.add_nodes("abc")
    cluster.faults.hold(3)
    job = cluster.submit(**ELASTIC)
    pids = cluster.faults.await_held(job, 3)
    cluster.kill_scheduler()
    cluster.faults.arm(pids[0], "update", 6)
    cluster.faults.release(3)
    wait_until(cluster.faults.have_fired, "rank 0 has died")
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert not job.events("rollback")


def test_a_node_that_is_stopped_while_the_scheduler_is_away(cluster):
    *_, stopped = cluster.add_nodes("abc")
    job = cluster.submit(**ENDLESS, workers={"min": 2, "max": 3})
    wait_until(lambda: job.events("step"), "it trains")
    cluster.kill_scheduler()
    wait_until(lambda: "lost the scheduler" in stopped.stderr, "the node has no one to hand over to")
    cluster.faults.arm("one", "checkpoint-state", action="pass")
    stopped.process.terminate()
    wait_until(cluster.faults.have_fired, "all have stopped, and take a checkpoint")

    cluster.start_scheduler()
    wait_until(lambda: sizes(job)[-1] == 2, "the others have regrouped")
    wait_until(lambda: job.last("step")["world_size"] == 2, "they train on")
    assert not job.events("rollback")


def test_a_scheduler_that_dies_in_the_middle_of_a_checkpoint(cluster, undisturbed):
    cluster.add_nodes("ab")
    cluster.faults.arm(cluster.scheduler.process.pid, "checkpoint-manifest")
    job = cluster.submit(**EXACT)
    cluster.scheduler.process.wait(PATIENCE)
    assert not job.checkpoints()
    cluster.start_scheduler()
    assert_same_training(job.finish(), undisturbed)
    assert job.checkpoints()[-1] == 12


def test_a_frozen_node_is_fenced_when_it_wakes(cluster, undisturbed):
    frozen, *_ = cluster.add_nodes("abc")
    cluster.faults.hold(3, 11)
    job = cluster.submit(**ELASTIC, recovery__timeout="2s")
    evicted = cluster.faults.await_held(job, 3)[0]
    frozen.signal_all(signal.SIGSTOP)
    cluster.faults.release(3)
    cluster.faults.await_held(job, 11)

    frozen.signal_all(signal.SIGCONT)
    wait_until(lambda: evicted not in frozen.processes(), "the evicted worker is gone")
    cluster.faults.release(11)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12]
    assert job.column("world_size")[2:10] == [2] * 8


def test_a_stuck_worker_is_named_with_its_phase(cluster):
    cluster.add_node("a", 3)
    stuck = probe(hook="on_after_backward", step=2, rank=1, action="hang")
    job = cluster.submit(workers=3, callbacks=[stuck], recovery__timeout="2s")
    wait_until(lambda: "is stuck" in job.log(1), "the log names it")
    assert "rank 1 is stuck in the phase callbacks of step 2" in job.log(1)
    found = [worker.get("stuck", "") for worker in job.status()["workers"]]
    assert found[0] == found[2] == "" and "callback probe: hook on_after_backward" in found[1]
    cluster.nodes["a"].kill_all()


def test_an_elastic_command_restarts_at_its_new_size(cluster):
    cluster.add_node("a")
    job = cluster.submit_script("1:2", 'echo "size $WORLD_SIZE"; [ $WORLD_SIZE = 2 ] || exec sleep 600')
    wait_until(lambda: job.log(0), "it runs")
    cluster.add_node("b")
    assert job.finish().log(0) == "size 1\nsize 2\n"


def test_a_cancel_during_a_regroup_still_takes_a_checkpoint(cluster):
    cluster.add_node("a", 3)
    job = cluster.submit(**ENDLESS, workers={"min": 2, "max": 3}, callbacks=[defective()]).trains_on("aaa")
    lost, survivor, _ = job.workers()
    cluster.faults.arm("all", "listen")
    os.kill(lost, signal.SIGKILL)
    cluster.faults.await_holding(survivor)
    cluster.troupe("cancel", job.id)
    cluster.kill_scheduler()
    cluster.start_scheduler()

    cluster.faults.disarm("all", "listen")
    assert job.finish(1).checkpoints() == [job.step()] and job.status()["state"] == "cancelled"
