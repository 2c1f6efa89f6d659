"""The stock callbacks."""

import csv

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def overfitting(project):
    """The validation labels are wrong, so val_loss soon rises."""
    val = project.source("wrong-", project.x, (project.y + 1) % 3)
    return {"data__val": val, "trainer__max_epochs": 50}


def test_early_stopping_and_best_model(project):
    job = overfitting(project)
    run = project.train(callbacks=[{"plugin": "early_stopping", "patience": 2}, "best_model"], **job)
    losses = run.column("val_loss", "validation")
    best = losses.index(min(losses))
    assert len(losses) == best + 3
    stopped_there = project.train(**{**job, "trainer__max_epochs": best + 1})
    assert (run.out / "best.safetensors").read_bytes() == stopped_there.model_bytes()
    assert load_file(run.out / "best.safetensors").keys() == run.weights().keys()


def test_early_stopping_keeps_its_count_when_the_job_resumes(project):
    job = {"callbacks": [{"plugin": "early_stopping", "patience": 4}], **overfitting(project)}
    last = project.train(**job).column("step")[-1]
    first = project.train(trainer__max_steps=last - 8, **job)
    assert project.train("--resume", first.out, **job).column("step") == list(range(last - 7, last + 1))


def test_a_metric_that_does_not_exist_is_named(project):
    run = project.start(callbacks=[{"plugin": "early_stopping", "monitor": "val_los", "mode": "min"}]).finish(
        1
    )
    assert "there is no metric 'val_los'" in run.stderr


def test_a_metrics_name_tells_which_way_is_better_or_a_mode_is_asked_for(project):
    ways = {
        b"least": ["val_loss", "accumulated_loss", "diceLoss", "val/RMSE", "top5_error"],
        b"greatest": [
            "val_f1",
            "valAcc",
            "val_accuracy",
            "mAP@50",
            "val_BinaryAUROC",
            "lossless_top1-acc",
            "score",
        ],
    }
    names = [name for way in ways.values() for name in way]
    callbacks = [{"plugin": "early_stopping", "monitor": name} for name in names]
    run = project.start(callbacks=callbacks, checkpoint__every_steps=1).finish(1)  # nothing logs most of them
    state = (run.out / "checkpoints/step-1/state.pb").read_bytes()
    assert [
        name for way in ways for name in ways[way] if b"the %s %s" % (way, name.encode()) not in state
    ] == []

    for name in "brier_score", "neg_loss", "accelerator_seconds", "1-acc", "acc_std":
        assert "callbacks.0.mode: the metric's name does not tell" in project.refusal(
            callbacks=[{"plugin": "best_model", "monitor": name}]
        )


def test_csv_logger(project):
    run = project.train(callbacks=["csv_logger", "epoch_stats"], trainer__log_every=2)
    rows = list(csv.DictReader((run.out / "metrics.csv").open()))
    losses = {int(row["step"]): float(row["loss"]) for row in rows if row["loss"]}
    assert losses == {step["step"]: step["loss"] for step in run.events("step")[1::2]}
    assert [float(row["val_loss"]) for row in rows if row["val_loss"]] == run.column("val_loss", "validation")
    assert sum(bool(row["epoch_time_s"]) for row in rows) == 2


def test_tensorboard_reads_the_files(project):
    run = project.train(callbacks=["tensorboard"], trainer__log_every=1)
    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("loss")] == run.column("step")
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(run.column("loss"))
    accuracies = [point.value for point in board.Scalars("val_accuracy")]
    assert accuracies == pytest.approx(run.column("val_accuracy", "validation"))
