"""Checkpoints, and resuming from them."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from harness import EXACT, ROOT, assert_same_training, probe, wait_until

EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 99}}


def test_they_are_taken_at_exactly_those_steps_and_pruned(project):
    run = project.train(checkpoint={"every_steps": 3, "keep": 2}, trainer__max_epochs=3)
    assert run.column("step", "checkpoint") == [3, 6, 9, 12]
    assert sorted(path.name for path in (run.out / "checkpoints").iterdir()) == ["step-12", "step-9"]


@pytest.mark.matrix
@pytest.mark.parametrize(("workers", "stage"), [(1, 1), (3, 2), (6, 0), (5, 3)])
@pytest.mark.parametrize("step", [6, 8])
def test_saved_on_four_workers_it_resumes_on_any_number(project, undisturbed, workers, stage, step):
    first = project.train(workers=4, **EXACT, **EVERY_STEP)
    checkpoint = first.out / f"checkpoints/step-{step}"
    run = project.train(
        "--resume",
        checkpoint,
        workers=workers,
        **EXACT,
        trainer__zero_stage=stage,
        callbacks=[probe(trace=True)],
    )
    assert run.model_bytes() == undisturbed.model_bytes()
    assert run.column("step") == list(range(step + 1, 13))
    assert run.column("lr") == undisturbed.column("lr")[step:]
    assert run.column("step", "validation") == [end for end in (8, 12) if end > step]
    assert run.log(0).count("on_train_epoch_end") == (2 if step == 6 else 1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shard-1.safetensors", lambda path: os.truncate(path, 100)),
        ("shard-0.safetensors", os.unlink),
        ("shard-0.safetensors", flip_a_bit),
        ("state.pb", flip_a_bit),
        ("manifest.json", os.unlink),
    ],
)
def test_a_damaged_one_is_named_and_the_newest_whole_one_loads(project, undisturbed, name, damage):
    first = project.train(**EXACT)
    damage(first.out / "checkpoints/step-12" / name)
    run = project.train("--resume", first.out, **EXACT)
    assert "step-12 is damaged" in run.stderr and name in run.stderr
    assert run.column("step") == [9, 10, 11, 12]
    assert run.model_bytes() == undisturbed.model_bytes()
    assert name in project.refusal("--resume", first.out / "checkpoints/step-12", **EXACT)


def test_another_model_or_other_data_is_refused_by_name(project):
    resume = ["--resume", project.train().out]
    assert "model.sizes is [4, 8, 3] here, but [4, 9, 3]" in project.refusal(*resume, model__sizes=[4, 8, 3])
    assert "trainer.batch_size is 8 here, but 16" in project.refusal(*resume, trainer__batch_size=8)
    assert "optimizer.name is sgd here, but adamw" in project.refusal(*resume, optimizer__name="sgd")
    np.save(project.folder / "y.npy", project.y[::-1])
    assert "data.train is 50 samples with the digest" in project.refusal(*resume)
    assert "holds no checkpoint" in project.refusal("--resume", project.folder)


def test_a_later_format_is_refused(project):
    checkpoint = project.train().out / "checkpoints/step-8"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    (checkpoint / "manifest.json").write_text(json.dumps({**manifest, "format": 3}))
    assert "has the format 3, and this troupe reads up to 2" in project.refusal("--resume", checkpoint)


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/stored").glob("checkpoint-*")), ids=lambda path: path.name
)
def test_each_released_format_loads(project, stored):
    case = ROOT / "tests/reference/cases/mlp-adamw"
    out = project.folder / "resumed"
    run = project.command("run", case / "job.yaml", "--resume", stored, "--out", out, out=out).finish()
    expected = [json.loads(line) for line in (case / "expected/events.jsonl").read_text().splitlines()]
    losses = [event["loss"] for event in expected if event["event"] == "step"]
    assert run.column("loss") == pytest.approx(losses[10:], rel=1e-4)


def test_an_interrupt_leaves_one_of_the_last_step(project):
    job = {**EXACT, "schedule": {}, "trainer__max_epochs": 10**6, "checkpoint__every_steps": 10**6}
    run = project.start(**job)
    run.await_training()
    run.process.send_signal(signal.SIGINT)
    last = run.finish(130).column("step")[-1]
    assert run.checkpoints() == [last]
    job["trainer__max_steps"] = last + 3
    assert project.train("--resume", run.out, **job).model_bytes() == project.train(**job).model_bytes()


@pytest.mark.parametrize("point", ["checkpoint", "checkpoint-shard", "checkpoint-state"])
def test_a_kill_during_a_save_rolls_back_to_the_one_before(project, faults, undisturbed, point):
    faults.hold(6)
    run = project.start(options=faults.options, **EXACT)
    victim = faults.await_held(run, 6)[0]
    wait_until(run.checkpoints, "the first checkpoint is whole")
    faults.arm(victim, point)
    faults.release(6)
    assert_same_training(run.finish(), undisturbed)
    assert run.column("step", "rollback") == [4]
    assert sorted(path.name for path in (run.out / "checkpoints").iterdir()) == [
        "step-12",
        "step-4",
        "step-8",
    ]


def test_a_rollback_passes_over_a_damaged_one(project, faults, undisturbed):
    faults.hold(10)
    run = project.start(options=faults.options, **EXACT)
    victim = faults.await_held(run, 10)[1]
    wait_until(lambda: 8 in run.checkpoints(), "the checkpoint is whole")
    flip_a_bit(run.out / "checkpoints/step-8/shard-1.safetensors")
    faults.arm(victim, "forward")
    faults.release(10)
    assert_same_training(run.finish(), undisturbed)
    assert run.column("step", "rollback") == [4]
    assert "step-8 is damaged" in run.log(0)


def test_checkpoint_dir_is_never_overwritten(project):
    project.train(checkpoint__dir="saved")
    assert "holds an earlier run's checkpoints" in project.refusal(checkpoint__dir="saved")
    run = project.train("--resume", "saved", checkpoint__dir="saved", trainer__max_epochs=4)
    assert run.column("step") == list(range(9, 17))
    assert sorted(path.name for path in (project.folder / "saved").iterdir()) == [
        "step-12",
        "step-16",
        "step-8",
    ]


def test_one_that_cannot_be_written_names_the_path_and_spares_the_last(project, faults):
    faults.hold(6)
    run = project.start(options=faults.options)
    faults.await_held(run, 6)
    wait_until(lambda: run.checkpoints() == [4], "the first checkpoint is whole")
    shutil.copy(project.job, run.out / "checkpoints/.8-65536.partial")  # where its folder must go
    faults.release(6)
    assert f"{run.out}/checkpoints/.8-65536.partial" in run.finish(1).stderr
    assert project.train("--resume", run.out).column("step") == [5, 6, 7, 8]
