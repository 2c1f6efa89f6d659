"""Workers die at every point, on one machine, and the bytes come out the same."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from harness import BACKENDS, EXACT, assert_same_training, example, probe, wait_until

STEP_POINTS = ["data", "forward", "backward", "reduce", "mirror", "vote", "update", "gather", "callbacks"]
OTHER_POINTS = ["validation", "checkpoint", "checkpoint-shard", "checkpoint-state"]
REGROUP_POINTS = [
    "listen",
    "regroup",
    "regroup-tally",
    "regroup-course",
    "regroup-open",
    "regroup-move",
    "regroup-whole",
    "regroup-commit",
]


def start(project, faults, step=3, **settings):
    """Returns the run and its workers, which wait at that step."""
    faults.hold(step)
    run = project.start(options=faults.options, **{**EXACT, "workers": {"min": 2, "max": 4}, **settings})
    return run, faults.await_held(run, step)


def assert_nothing_lost(run, faults, undisturbed):
    assert_same_training(run.finish(), undisturbed)
    assert faults.have_fired()
    assert not run.events("rollback")


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("workers", range(2, 8))
def test_any_number_of_workers_gives_the_same_bytes(project, undisturbed, workers, stage, backend):
    assert_same_training(
        project.train(workers=workers, backend=backend, **EXACT, trainer__zero_stage=stage), undisturbed
    )


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("backend", "rank", "stage"), [("shm", 0, 1), ("gloo", 2, 2), ("shm", 3, 0), ("gloo", 1, 3)]
)
@pytest.mark.parametrize("point", STEP_POINTS + OTHER_POINTS)
def test_a_kill_at_any_point_loses_no_step(project, faults, undisturbed, point, backend, rank, stage):
    run, pids = start(project, faults, backend=backend, trainer__zero_stage=stage)
    faults.arm(pids[rank], point)
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)
    assert set(pids) - {pids[rank]} <= set(run.workers())
    assert f"rank {rank} (pid {pids[rank]}) was killed" in run.events("membership")[1]["reason"]


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("point", REGROUP_POINTS)
def test_a_second_kill_during_the_recovery_from_the_first(
    project, faults, undisturbed, point, stage, backend
):
    job = {"workers": {"min": 2, "max": 5}, "recovery__mirrors": 2, "trainer__zero_stage": stage}
    run, pids = start(project, faults, **job, backend=backend)
    faults.arm(pids[1], "update")
    faults.arm(pids[0], point)
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)


def test_a_kill_while_the_model_is_being_saved(project, faults, undisturbed):
    run, pids = start(project, faults)
    faults.arm(pids[0], "save")
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)
    assert not list(run.out.glob("*.partial"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_job_of_fixed_size_replaces_the_worker(project, faults, undisturbed, backend):
    run, pids = start(project, faults, workers=3, recovery__mirrors=1, backend=backend)
    faults.arm(pids[0], "gather")
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)
    assert set(run.column("world_size")) == {3}


@pytest.mark.parametrize(("step", "back_to"), [(3, 0), (7, 4)])
@pytest.mark.parametrize("victims", [(1, 2), (0, 1, 2, 3)])
def test_with_every_copy_of_a_shard_gone_it_rolls_back_and_says_so(
    project, faults, undisturbed, step, back_to, victims
):
    run, pids = start(project, faults, step)
    wait_until(lambda: len(run.checkpoints()) == step // 4, "the checkpoint is whole")
    for rank in victims:
        os.kill(pids[rank], signal.SIGKILL)
    faults.release(step)
    assert_same_training(run.finish(), undisturbed)
    assert run.column("step", "rollback") == [back_to]
    assert f"rolling back to step {back_to}" in run.stderr


@pytest.mark.parametrize("point", ["forward", "callbacks", "vote", "gather", "validation"])
def test_callbacks_state_carries_over_to_a_newcomer(project, faults, undisturbed, point):
    callbacks = [example("count_inputs"), example("good_enough", loss=0), probe(trace=True), "csv_logger"]
    job = {"workers": 3, "recovery__mirrors": 1, "callbacks": callbacks}
    run, pids = start(project, faults, **job, trainer__log_every=1)
    faults.arm(pids[0], point)
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)

    reference = project.train(**EXACT, **job, trainer__log_every=1)
    assert run.metric("inputs") == [(4, 50), (8, 50), (12, 50)]
    assert run.metric("epoch_loss") == reference.metric("epoch_loss")
    assert (run.out / "metrics.csv").read_text() == (reference.out / "metrics.csv").read_text()
    assert run.log(1).count("on_membership_change") == 2
    assert run.log(1).count("on_train_epoch_end") == 3
    assert re.search(
        r"setup.*\non_fit_start.*\non_train_start.*\non_train_epoch_start 0 [234]\n"
        r"(on_validation.*\n)*on_load_checkpoint",
        run.log(0),
    )


def test_a_hook_that_is_cut_short_sets_the_others_back_even_after_a_resume(project, faults, undisturbed):
    job = {**EXACT, "workers": 3, "callbacks": [example("count_inputs")]}
    checkpoint = project.train(**job).out / "checkpoints/step-4"
    faults.arm("one", "together", 7, action="miss")
    run = project.train("--resume", checkpoint, options=faults.options, **job)
    assert faults.have_fired() and len(run.events("membership")) == 2
    assert run.metric("inputs") == [(8, 50), (12, 50)]
    assert run.model_bytes() == undisturbed.model_bytes()


def test_callbacks_are_told_of_a_group_that_breaks_as_soon_as_it_has_formed(project, faults, undisturbed):
    run, pids = start(project, faults, workers=4, recovery__mirrors=1, callbacks=[probe(trace=True)])
    faults.arm(pids[3], "mirror")
    faults.arm("all", "regroup-commit")
    faults.arm(pids[0], "regroup-whole", action="pass")
    faults.release(3)
    wait_until((faults.folder / f"{pids[0]}.regroup-whole.any.fired").exists, "rank 0 has its new shards")
    faults.await_holding(pids[0])
    faults.arm(pids[0], "abort", action="pass")
    os.kill(pids[2], signal.SIGKILL)
    wait_until((faults.folder / f"{pids[0]}.abort.any.fired").exists, "rank 0 has been told of that")
    faults.disarm("all", "regroup-commit")
    assert_nothing_lost(run, faults, undisturbed)
    assert run.log(0).count("on_membership_change") == len(run.events("membership")) == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_worker_is_replaced(project, faults, undisturbed, backend):
    run, pids = start(project, faults, backend=backend, recovery__timeout="2s")
    faults.arm(pids[0], "update", action="freeze")
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)
    assert "rank 0 was silent for 2s" in run.stderr


@pytest.mark.parametrize("point", ["abort", "vote"])
def test_a_worker_whose_abort_never_returns_is_replaced(project, faults, undisturbed, point):
    run, pids = start(project, faults, recovery={"timeout": "2s", "mirrors": 2})
    faults.arm(pids[1], point, action="hang")
    faults.arm(pids[0], "vote")
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)
    assert pids[1] not in run.workers()


def test_a_slow_transfer_evicts_nobody(project, faults, undisturbed):
    run, pids = start(project, faults, recovery__timeout="2s")
    faults.arm("all", "regroup-move")
    faults.arm(pids[0], "vote")
    faults.release(3)
    wait_until(lambda: "in the phase regroup" in run.stderr, "the transfer is slow")
    began = time.monotonic()
    wait_until(lambda: time.monotonic() - began > 5, "it has taken three times the timeout")
    (faults.folder / "all.regroup-move.any").unlink()
    assert_nothing_lost(run, faults, undisturbed)
    assert set(pids[1:]) <= set(run.workers())


def test_twenty_kills_leave_no_segment(project, faults):
    job = {**EXACT, "trainer__max_epochs": 16, "checkpoint__every_steps": 1000}
    for step in range(3, 63, 3):
        faults.arm("one", "reduce", step)
    before = set(os.listdir("/dev/shm"))
    faults.hold(64)
    run = project.start(options=faults.options, workers=3, recovery__mirrors=1, **job)
    for pid in faults.await_held(run, 64):
        assert Path(f"/proc/{pid}/maps").read_text().count("memfd:") < 20
    faults.release(64)
    assert_nothing_lost(run, faults, project.train(workers=1, **job))
    assert not {name for name in set(os.listdir("/dev/shm")) - before if "troupe" in name}
