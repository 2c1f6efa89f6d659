"""What is particular to ZeRO stage 3 for native models. Other files have it among their stages."""

import json
import subprocess

import numpy as np
import pytest
from harness import BACKENDS, EXACT, GPT, ROOT, SANITIZED, assert_same_training, gated, probe, tensors
from safetensors.numpy import load_file
from test_recovery import assert_nothing_lost, start
from test_training import gated_data

STAGE = {"trainer__zero_stage": 3}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("point", ["block-forward", "block-backward"])
def test_a_kill_in_the_middle_of_a_pass_loses_no_step(project, faults, undisturbed, point, backend):
    run, pids = start(project, faults, backend=backend, **STAGE)
    faults.arm(pids[2], point)
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)


def test_its_checkpoint_resumes_at_another_stage_and_size(project, undisturbed):
    first = project.train(**EXACT, **STAGE, workers=3)
    run = project.train("--resume", first.out / "checkpoints/step-4", **EXACT, workers=2)
    assert run.model_bytes() == undisturbed.model_bytes()


def test_a_transformer_that_recomputes_gives_one_workers_bits(project):
    job = {**GPT, "model__recompute": True, "trainer__max_steps": 3}
    assert_same_training(project.train(**job, **STAGE, workers=3), project.train(**job, workers=1))


@pytest.mark.skipif(SANITIZED, reason="the sanitizers take memory of their own")
def test_a_job_trains_loses_a_worker_and_saves_in_less_memory_than_its_state(project, faults):
    """The parameters, gradients and moments take 384 MiB. The cap is polled, so the peaks are read too."""
    job = {
        "model__sizes": [4, *[1024] * 25, 3],
        "optimizer": {"name": "adamw"},
        "backend": "gloo",
        "workers": {"min": 5, "max": 6},
        "resources__memory": "300M",
        "trainer__max_steps": 3,
        "callbacks": ["epoch_stats"],
    }
    faults.hold(2)
    run = project.start(options=faults.options, **job, **STAGE)
    faults.arm(faults.await_held(run, 2)[1], "block-backward")
    faults.release(2)
    run.finish()
    assert faults.have_fired() and not run.events("rollback") and run.column("step") == [1, 2, 3]
    assert sum(each.nbytes for each in run.weights().values()) * 4 > 384 << 20
    assert 0 < max(each["value"] for each in run.events("metric") if each["name"] == "peak_memory_mib") < 300
    assert "memory" in project.start(**job, trainer__zero_stage=2, recovery__max_restarts=0).finish(1).stderr


# Models


def test_a_model_with_no_blocks_is_refused(project):
    headers = ROOT / "tests/abi/1.1"
    command = ["cc", "-shared", "-fPIC", "-I", headers, headers / "gpt2.c", "-lm", "-o", "gpt2.so"]
    subprocess.run(command, cwd=project.folder, check=True)
    assert "declares no blocks" in project.refusal(**GPT, **STAGE, model__plugin="./gpt2.so")


@pytest.mark.parametrize(
    ("mischief", "message"),
    [
        ("earlier_block", "asked for middle after a parameter of a later block"),
        ("kept_matrix", "troupe_add_bias: bias belongs to a block that the pass has left"),
    ],
)
def test_a_block_cannot_be_used_once_it_is_left_at_any_stage(project, mischief, message):
    run = project.start(model=gated(mischief=mischief), data=gated_data(project)[2], workers=1).finish(1)
    assert message in run.stderr


# Callbacks


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_callbacks_read_write_and_save_as_on_one_worker(project, precision):
    job = {**EXACT, "trainer__precision": precision, "callbacks": [tensors(action="shrink"), "best_model"]}
    alone, run = project.train(**job, workers=1), project.train(**job, **STAGE, workers=3)
    assert_same_training(run, alone)
    assert (run.out / "best.safetensors").read_bytes() == (alone.out / "best.safetensors").read_bytes()


@pytest.mark.parametrize(("action", "rollbacks"), [("nothing", 0), ("average", 1)])
def test_a_kill_while_another_worker_reads_changes_no_bit(project, faults, action, rollbacks):
    """`average` goes on after its read has failed, and so spoils its state. best_model only saves."""
    job = {"callbacks": [tensors(action=action), "best_model"]}
    calm = project.train(**EXACT, **job, workers=1)
    run, pids = start(project, faults, **job, **STAGE)
    faults.arm(pids[2], "remote-read")
    faults.release(3)
    assert_same_training(run.finish(), calm)
    assert faults.have_fired() and len(run.events("rollback")) == rollbacks
    assert (run.out / "best.safetensors").read_bytes() == (calm.out / "best.safetensors").read_bytes()


def test_a_newcomer_reads_the_parameters_in_the_hooks_that_it_fires_alone(project, faults, undisturbed):
    reader = tensors(hook="on_train_start", action="shrink", factor=1)
    run, pids = start(project, faults, workers=3, recovery__mirrors=1, callbacks=[reader], **STAGE)
    faults.arm(pids[1], "update")
    faults.release(3)
    assert_nothing_lost(run, faults, undisturbed)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (probe(hook="on_save_checkpoint", action="parameters"), "other workers hold them"),
        (tensors(action="slices", hook="on_after_backward"), "no worker has a whole parameter"),
    ],
)
def test_what_no_worker_can_answer_is_refused(project, callback, message):
    assert message in project.start(callbacks=[callback], **STAGE).finish(1).stderr


# Large results


def test_a_large_model_is_saved_as_shards_with_an_index(project):
    job = {"model__sizes": [4, 600, 500, 600, 3], "trainer__max_steps": 2, **STAGE}
    whole, run = project.train(**job), project.train(**job, trainer__max_shard_size="1MiB")
    assert not (run.out / "model.safetensors").exists()
    index = json.loads((run.out / "model.safetensors.index.json").read_text())
    files = {name: load_file(run.out / name) for name in index["weight_map"].values()}
    assert list(files) == [f"model-{number:05}-of-00005.safetensors" for number in range(1, 6)]
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in whole.weights().values())
    assert sum(map(len, files.values())) == len(whole.weights())
    for name, expected in whole.weights().items():
        np.testing.assert_array_equal(files[index["weight_map"][name]][name], expected)

    scores = [
        project.command(
            "evaluate", "job.yaml", "--set=model.sizes=[4, 600, 500, 600, 3]", "--weights", each.out
        )
        .finish()
        .stdout
        for each in (whole, run)
    ]
    assert scores[0] == scores[1] != ""
