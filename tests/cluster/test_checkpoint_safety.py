"""A checkpoint that is promised is taken, and one that was taken is kept."""

import json
import os
import signal

import pytest
from harness import ENDLESS, EXACT, SANITIZED, assert_same_training, mounting, slow_disk, wait_until

# Its checkpoint has 64 MB, which the slow disk writes steadily in twice the stop timeout.
STOP_SECONDS = 6 if SANITIZED else 2
LARGE = {**ENDLESS, "workers": 1, "model__sizes": [4, 2300, 2300, 3]}
LARGE["recovery__stop_timeout"] = f"{STOP_SECONDS}s"
RATE = 32_000_000 // STOP_SECONDS


def whole_ones(folder):
    """The names of all that is there, each of which must be a checkpoint with all that it lists."""
    for checkpoint in folder.iterdir():
        files = json.loads((checkpoint / "manifest.json").read_text())["files"]
        assert [(checkpoint / file["name"]).stat().st_size for file in files] == [f["bytes"] for f in files]
    return {checkpoint.name for checkpoint in folder.iterdir()}


def test_cancel_waits_for_a_last_checkpoint_that_is_progressing(cluster):
    folder = cluster.home / "checkpoints"
    cluster.add_node("a", env=slow_disk(folder, RATE))
    job = cluster.submit(**LARGE, checkpoint__dir=str(folder))
    wait_until(lambda: job.events("step"), "it trains")
    cluster.troupe("cancel", job.id)
    assert job.finish(1).status()["state"] == "cancelled"
    assert whole_ones(folder) == {f"step-{job.last('step')['step']}"}


def test_ctrl_c_waits_for_a_last_checkpoint_that_is_progressing(project, faults):
    folder = project.folder / "checkpoints"
    faults.options["env"] |= slow_disk(folder, RATE)
    run = project.start(options=faults.options, **LARGE, checkpoint__dir=str(folder))
    run.await_training()
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert whole_ones(folder) == {f"step-{run.last('step')['step']}"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_every_process_takes_a_checkpoint(project, number):
    run = project.start(**ENDLESS)
    run.await_training()
    run.signal_all(number)
    assert run.finish(130).checkpoints() == [run.last("step")["step"]]


def test_a_last_checkpoint_that_has_stalled_is_given_up(project, faults):
    faults.arm("all", "checkpoint-shard")
    run = project.start(options=faults.options, **ENDLESS, recovery__stop_timeout="500ms")
    run.await_training()
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).checkpoints() == []


def test_survivors_outlive_a_failure_during_a_slow_checkpoint(cluster, undisturbed):
    folder = cluster.home / "checkpoints"
    for name in "abc":
        cluster.add_node(name, env=slow_disk(folder, 9000))  # over 4 s for each survivor's shard
    cluster.faults.hold(9)
    job = cluster.submit(
        **EXACT,
        workers={"min": 2, "max": 3},
        checkpoint={"dir": str(folder), "every_steps": 7},
        recovery__timeout="2s",
    )
    *survivors, victim = cluster.faults.await_held(job, 9)
    wait_until(lambda: len(list(folder.glob("*/shard-*"))) == 3, "all are writing")
    os.kill(victim, signal.SIGKILL)
    cluster.faults.release(9)
    assert_same_training(job.finish(), undisturbed)
    assert job.workers()[:2] == survivors and not job.events("rollback")


@pytest.mark.parametrize("point", ["checkpoint-manifest", "checkpoint-named"])
def test_a_job_outlives_a_scheduler_that_is_killed_as_it_commits_a_checkpoint(cluster, undisturbed, point):
    cluster.add_node("a", 2)
    cluster.faults.hold(6)
    cluster.faults.arm(cluster.scheduler.process.pid, point)
    job = cluster.submit(**EXACT)
    wait_until(cluster.scheduler.process.poll, "the scheduler is killed")
    cluster.start_scheduler()
    wait_until(lambda: job.events("checkpoint"), "the checkpoint is announced")
    cluster.faults.release(6)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12] and not job.events("rollback")
    assert whole_ones(job.out / "checkpoints") == {"step-4", "step-8", "step-12"}


def test_unfinished_checkpoints_do_not_pile_up(project, faults):
    run = project.start(options=faults.options, **{**ENDLESS, "checkpoint__every_steps": 20})
    run.await_training()
    for count in 2, 3, 4:
        faults.arm(run.workers()[1], "checkpoint-shard")
        wait_until(lambda count=count: len(run.events("membership")) == count, "the worker is replaced")

    def drafts():
        generations = run.column("generation", "membership")[:-1]
        return [path for number in generations for path in run.out.glob(f"checkpoints/.*-{number}.partial")]

    wait_until(lambda: not drafts(), "what the dead left is removed")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_a_newcomer_that_lacks_checkpoint_dir_costs_no_checkpoint(cluster, project, undisturbed):
    folder = cluster.home / "mount/checkpoints"
    folder.parent.mkdir()
    lacking = mounting(folder.parent)
    cluster.add_node("a")
    cluster.faults.hold(3)
    job = cluster.submit(
        **EXACT, workers={"min": 1, "max": 2}, checkpoint={"dir": str(folder), "every_steps": 1, "keep": 2}
    )
    cluster.faults.await_held(job, 3)
    cluster.add_node("b", prefix=lacking)
    job.await_workers(2)
    cluster.faults.release(job.await_generation(2, 3))
    job.finish()
    assert whole_ones(folder) == {"step-11", "step-12"}
    assert project.train("--resume", folder / "step-11", **EXACT).model_bytes() == undisturbed.model_bytes()


def test_a_checkpoint_dir_that_is_in_use_is_refused(cluster, project):
    folder = cluster.home / "checkpoints"
    cluster.add_node("a", 2)
    cluster.faults.hold(2)
    first = cluster.submit(checkpoint__dir=str(folder))
    cluster.faults.await_held(first, 2)
    second = cluster.troupe("submit", "job.yaml", f"--set=checkpoint.dir={folder}", status=2)
    assert f"{folder} is in use by another job" in second.stderr
    assert f"{folder} is in use by another job" in project.start(checkpoint__dir=str(folder)).finish(2).stderr
    cluster.faults.release(2)
    first.finish()
    assert whole_ones(folder) == {"step-4", "step-8"}


def test_the_checkpoints_of_a_live_run_are_no_other_runs_checkpoint_dir(project, faults):
    faults.hold(6)
    first = project.start(options=faults.options)
    wait_until(first.checkpoints, "it has a checkpoint")
    second = project.start("--resume", first.out, checkpoint__dir=str(first.out / "checkpoints"))
    assert "is in use by another job" in second.finish(2).stderr
    faults.release(6)
    assert first.finish().checkpoints() == [4, 8]


def test_checkpoints_in_a_folder_that_is_open_to_all_are_private(project):
    folder = project.folder / "scratch"
    folder.mkdir(mode=0o777)
    project.train(checkpoint__dir=str(folder))
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {
        "step-4": 0o700,
        "step-8": 0o700,
    }


def test_a_fetch_brings_whole_checkpoints_of_a_job_that_prunes_them_meanwhile(cluster):
    cluster.add_node("a", 2)
    job = cluster.submit(**{**ENDLESS, "checkpoint__every_steps": 5}, checkpoint__keep=1)
    wait_until(job.checkpoints, "it has a checkpoint")
    assert whole_ones(job.fetch() / "checkpoints")
    cluster.troupe("cancel", job.id)
    job.finish(1)


def test_a_power_cut_that_empties_the_bookkeeping_does_not_send_a_job_back_to_its_start(cluster, undisturbed):
    node = cluster.add_node("a", 2)
    cluster.faults.hold(7)
    job = cluster.submit(**EXACT)
    cluster.faults.await_held(job, 7)
    wait_until(lambda: job.events("checkpoint"), "the checkpoint is whole")
    cluster.kill_scheduler()
    node.kill_all()
    for path in [*job.out.iterdir(), *job.out.glob(".troupe/**/*")]:
        if path.is_file() and path.name not in ("events.jsonl", "format.json", "job.yaml"):
            path.write_bytes(b"")

    cluster.faults.release(7)
    cluster.start_scheduler().add_node("a", 2)
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "rollback") == [4]


HUNDRED_MILLION = {
    "model__sizes": [4, 7100, 7100, 7100, 3],
    "trainer": {"max_steps": 12, "batch_size": 16, "micro_batch_size": 6, "exact": True},
    "checkpoint": {"every_steps": 3, "keep": 1},
}


@pytest.mark.slow
def test_100m_parameters_survive_a_kill_during_a_checkpoint_and_then_a_cancel(cluster, project):
    cluster.add_machines("abc")
    cluster.faults.arm("one", "checkpoint-shard")
    cluster.faults.hold(8)
    job = cluster.submit(**HUNDRED_MILLION, workers={"min": 2, "max": 3})
    cluster.faults.await_held(job, 8)
    cluster.troupe("cancel", job.id)
    cluster.faults.release(8)
    last = job.finish(1).step()
    assert cluster.faults.have_fired() and job.status()["restarts"] == 1 and not job.events("rollback")
    assert job.column("step") == list(range(1, last + 1)) and job.checkpoints() == [last]

    resumed = cluster.submit("--resume", job.id, **HUNDRED_MILLION, workers=2).finish()
    assert resumed.column("step") == list(range(last + 1, 13)) and resumed.status()["restarts"] == 0
    assert sum(tensor.size for tensor in resumed.weights().values()) > 100e6
    assert resumed.model_bytes() == project.train(**HUNDRED_MILLION, workers=1).model_bytes()
