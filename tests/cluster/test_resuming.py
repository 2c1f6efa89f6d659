"""A job goes on from the right checkpoint, with the data that it began with and the best model so far."""

import os
import signal

import numpy as np
import pytest
from harness import EXACT, example, is_frozen, probe, wait_until

# What best_model monitors here is a rate that peaks at step 8.
PEAKING = {
    "schedule": {"name": "linear", "warmup_steps": 8},
    "trainer": {"max_steps": 16, "batch_size": 16, "micro_batch_size": 4, "exact": True},
    "callbacks": [{"plugin": "best_model", "monitor": "lr", "mode": "max"}],
}


def best(results):
    return (results.out / "best.safetensors").read_bytes()


def test_training_goes_on_from_an_earlier_job_by_its_id(cluster, project):
    cluster.add_node("a", 2)
    first = cluster.submit().finish()
    second = cluster.submit("--resume", first.id, trainer__max_epochs=3).finish()
    assert second.column("step") == [9, 10, 11, 12]
    assert second.model_bytes() == project.train(trainer__max_epochs=3, backend="gloo").model_bytes()
    assert first.checkpoints() == [4, 8]


def test_a_job_is_not_resumed_from_a_later_jobs_checkpoint(cluster):
    cluster.add_node("a", 2)
    folder = str(cluster.home / "checkpoints")
    first = cluster.submit(checkpoint__dir=folder).finish()
    second = cluster.submit("--resume", first.id, checkpoint__dir=folder, trainer__max_epochs=3).finish()
    assert (
        "is no longer its last" in cluster.troupe("submit", "job.yaml", "--resume", first.id, status=2).stderr
    )
    assert cluster.submit("--resume", second.id, trainer__max_epochs=4).finish().column("step")[0] == 13


def test_a_resume_that_failed_can_be_repeated_with_the_same_checkpoint_dir(cluster):
    cluster.add_node("a", 2)
    first = cluster.submit().finish()
    again = {"checkpoint__dir": str(cluster.home / "checkpoints"), "trainer__max_epochs": 3}
    cluster.submit("--resume", first.id, **again, trainer__seed=4).finish(1)
    assert cluster.submit("--resume", first.id, **again).finish().column("step") == [9, 10, 11, 12]


def test_a_checkpoint_in_checkpoint_dir_is_not_uploaded(cluster):
    cluster.add_node("a", 2)
    folder = cluster.home / "checkpoints"
    cluster.submit(checkpoint__dir=str(folder)).finish()
    shard = (folder / "step-8/shard-0.safetensors").read_bytes()
    job = cluster.submit("--resume", folder, checkpoint__dir=str(folder), trainer__max_epochs=3).finish()
    assert job.column("step") == [9, 10, 11, 12]
    assert not [path for path in cluster.state.rglob("*") if path.is_file() and path.read_bytes() == shard]


def test_a_change_at_the_end_of_a_large_file_is_refused_unless_it_is_meant(project):
    x = np.lib.format.open_memmap(project.folder / "x.npy", "w+", np.uint8, (96 << 10, 1024))
    np.save(project.folder / "y.npy", np.arange(len(x)) % 2)
    job = {"model__sizes": [1024, 2], "data": {"train": {"x": "x.npy", "y": "y.npy"}}}
    resume = ["--resume", project.train(**job, trainer__max_steps=2, checkpoint__every_steps=2).out]
    x[-100:] = 1
    x.flush()

    said = project.refusal(*resume, **job, trainer__max_steps=4)
    assert "data.train" in said and "set checkpoint.resume_on_other_data" in said
    run = project.train(*resume, **job, trainer__max_steps=4, checkpoint__resume_on_other_data=True)
    assert run.column("step") == [3, 4]


def test_data_that_is_written_under_a_job_fails_it_by_name(project, faults):
    faults.hold(3)
    run = project.start(options=faults.options, **EXACT)
    faults.await_held(run, 3)
    with open(project.folder / "x.npy", "r+b") as file:
        np.save(file, -project.x)
    faults.release(3)
    assert "x.npy was written while the job was reading it" in run.finish(1).stderr
    assert not list(run.out.glob("model*")) and run.checkpoints() == []


def test_the_best_model_is_in_the_results_of_a_resumed_job(project):
    first = project.train(**PEAKING)
    second = project.train("--resume", first.out, **PEAKING, trainer__max_steps=17)
    assert best(second) == best(first) != first.model_bytes()


def test_a_resume_that_monitors_another_metric_starts_its_search_afresh(project):
    first = project.train(callbacks=[{"plugin": "best_model", "monitor": "val_accuracy"}])
    second = project.train("--resume", first.out, callbacks=[{"plugin": "best_model"}], trainer__max_epochs=3)
    assert best(second) == second.model_bytes() and "starts afresh" in second.stderr


def test_a_checkpoint_whose_best_model_is_damaged_is_passed_over(project):
    first = project.train(**PEAKING)
    damaged = first.out / "checkpoints/step-16/saved-weights/best.safetensors"
    damaged.unlink()
    damaged.write_bytes(best(first)[:-8])
    second = project.train("--resume", first.out, **PEAKING)
    assert "step-16 is damaged" in second.stderr and best(second) == best(first)


@pytest.mark.parametrize("when", ["as it saves", "in the next step"])
def test_the_best_model_outlives_a_worker_that_saved_it_while_the_scheduler_was_away(cluster, project, when):
    reference = project.train(**PEAKING)
    cluster.add_nodes("ab")
    cluster.faults.hold(7)
    job = cluster.submit(**PEAKING, workers={"min": 1, "max": 2}, checkpoint__every_steps=100)
    victim = cluster.faults.await_held(job, 7)[0]
    cluster.stop_scheduler()
    cluster.faults.arm(victim, "save", 8, "kill" if when == "as it saves" else "freeze")
    cluster.faults.release(7)
    wait_until(cluster.faults.have_fired, "rank 0 saves the best model")
    if when == "in the next step":
        wait_until(lambda: is_frozen(victim), "rank 0 is frozen")
        cluster.faults.arm(victim, "step", 9)
        os.kill(victim, signal.SIGCONT)

    cluster.start_scheduler()
    assert (job.finish().model_bytes(), best(job)) == (reference.model_bytes(), best(reference))
    assert victim not in job.workers()


@pytest.mark.parametrize("callback", ["best_model", "early_stopping"])
def test_a_monitored_metric_that_is_nan_is_reported_and_never_best(project, callback):
    scorer = probe(hook="on_train_epoch_end", action="log_nan")
    run = project.train(callbacks=[scorer, {"plugin": callback, "monitor": "score", "mode": "max"}])
    assert "warning: score is NaN at step 4, which counts as no improvement" in run.stderr
    assert not (run.out / "best.safetensors").exists()


def test_a_checkpoint_from_past_the_jobs_end_is_refused(project):
    first = project.train()
    assert "is of step 8, and the job ends at step 4" in project.refusal(
        "--resume", first.out, trainer__max_epochs=1
    )
    assert project.train("--resume", first.out).model_bytes() == first.model_bytes()


def test_a_cancel_during_validation_makes_no_hook_count_twice(cluster):
    cluster.add_node("a", 2)
    cluster.faults.arm("all", "validation")
    job = cluster.submit(callbacks=[example("count_inputs")])
    job.until(lambda: job.step() == 4, "its first epoch is over")
    cluster.faults.await_holding(job.workers()[0])
    cluster.troupe("cancel", job.id)
    cluster.faults.disarm("all", "validation")

    resumed = cluster.submit("--resume", job.finish(1).id, callbacks=[example("count_inputs")]).finish()
    assert [*job.metric("inputs"), *resumed.metric("inputs")] == [(4, 50), (8, 50)]
