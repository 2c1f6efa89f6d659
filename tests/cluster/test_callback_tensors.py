"""What callbacks do with tensors: writing parameters, tensor state, gradient norms, and state of any size."""

import os

import numpy as np
import pytest
from gpu_simulation import needs_toolkit, over_simulation
from harness import BACKENDS, EXACT, PATIENCE, SANITIZED, assert_same_training, probe, tensors, wait_until
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_checkpoint_safety import HUNDRED_MILLION
from test_split_votes import start, train_calmly

EMA = {"plugin": "ema", "decay": 0.9}
MIRRORED = {"workers": 3, "recovery__mirrors": 1}
EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 100}}


def stored_weights(run, step):
    """Of a checkpoint that one worker wrote."""
    parts = load_file(run.out / f"checkpoints/step-{step}/shard-0.safetensors")
    return {
        name.removeprefix("weights/").removesuffix("@0"): each
        for name, each in parts.items()
        if name.startswith("weights/")
    }


def average_bytes(run):
    return (run.out / "ema.safetensors").read_bytes()


# ema


def test_ema_averages_each_steps_weights_and_leaves_training_alone(project):
    run = project.train(callbacks=[EMA], workers=1, **EVERY_STEP)
    expected = stored_weights(run, 1)
    for step in range(2, 9):
        expected = {
            name: 0.9 * expected[name] + 0.1 * each for name, each in stored_weights(run, step).items()
        }

    found = load_file(run.out / "ema.safetensors")
    assert found.keys() == expected.keys()
    for name, each in found.items():
        np.testing.assert_allclose(each.ravel(), expected[name], rtol=1e-5, atol=1e-7)
    assert run.model_bytes() == project.train(workers=1).model_bytes()

    again = project.train(model__weights=str(run.out / "ema.safetensors"), optimizer__lr=0, workers=1)
    assert run.column("val_loss", "validation")[-1] == again.column("val_loss", "validation")[0]


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "mirrors"), [(0, 0), (1, 0), (1, 1), (2, 1), (3, 1)])
def test_ema_and_grad_norms_give_one_workers_bits(project, backend, precision, stage, mirrors):
    job = {**EXACT, "trainer__precision": precision}
    alone = project.train(callbacks=[EMA, "grad_norms"], workers=1, **job)
    shared = {"workers": 3, "backend": backend, "trainer__zero_stage": stage, "recovery__mirrors": mirrors}
    run = project.train(callbacks=[EMA, "grad_norms"], **job, **shared)
    assert_same_training(run, alone)
    assert average_bytes(run) == average_bytes(alone)
    assert run.column("value", "metric") == alone.column("value", "metric")
    assert run.model_bytes() == project.train(workers=1, **job).model_bytes()


def test_a_job_that_resumes_may_add_or_drop_ema(project):
    first = project.train(trainer__max_epochs=1)
    added = project.train("--resume", first.out, callbacks=[EMA], workers=3)
    assert load_file(added.out / "ema.safetensors").keys() == added.weights().keys()
    dropped = project.train("--resume", added.out, trainer__max_epochs=3)
    assert dropped.column("step") == [9, 10, 11, 12]


def test_best_model_keeps_the_weights_that_were_validated(project):
    for callbacks in [EMA, "best_model"], ["best_model", EMA]:
        run = project.train(callbacks=callbacks)
        assert (run.out / "best.safetensors").read_bytes() == average_bytes(run) != run.model_bytes()


def test_two_averages_leave_each_other_alone_and_the_last_is_validated(project):
    slow = {"plugin": "ema", "decay": 0.99, "file": "slow.safetensors"}
    keys = {**MIRRORED, **EXACT, "trainer__max_epochs": 3}
    first, second = (project.train(callbacks=[each], **keys) for each in (EMA, slow))
    run = project.train(callbacks=[EMA, slow], **keys)
    assert run.model_bytes() == first.model_bytes() and average_bytes(run) == average_bytes(first)
    assert (run.out / slow["file"]).read_bytes() == (second.out / slow["file"]).read_bytes()
    assert run.column("val_loss", "validation") == second.column("val_loss", "validation")


def test_check_counts_tensor_state(project):
    assert "callbacks' state" in project.command("check", "job.yaml", "--set=callbacks=[ema]").finish().stdout


@pytest.mark.slow
def test_ema_of_100m_parameters_goes_through_a_kill_and_a_resume_on_another_size(project, faults):
    job = {**HUNDRED_MILLION, "callbacks": [EMA]}
    calm = project.train(workers=1, **job)
    assert sum(each.size for each in calm.weights().values()) > 100e6

    faults.arm("one", "reduce", step=3)
    first = project.train(options=faults.options, **job, **MIRRORED, trainer__max_steps=6)
    assert faults.have_fired() and not first.events("rollback")
    run = project.train("--resume", first.out, workers=2, **job)
    assert run.model_bytes() == calm.model_bytes() and average_bytes(run) == average_bytes(calm)

    again = project.train(
        **HUNDRED_MILLION,
        model__weights=str(run.out / "ema.safetensors"),
        optimizer__lr=0,
        trainer__max_steps=1,
    )
    assert run.column("val_loss", "validation")[-1] == again.column("val_loss", "validation")[0]


# grad_norms


def test_grad_norms_agree_with_the_gradient(project):
    reader = probe(hook="on_after_backward", action="tensors")
    run = project.train(
        callbacks=["grad_norms", reader], workers=3, trainer__zero_stage=2, trainer__precision="fp16"
    )
    totals = [value for _, value in run.metric("total_grad_norm")]
    assert totals == pytest.approx(run.column("grad_norm"), rel=1e-6)
    assert np.square(totals) == pytest.approx([value for _, value in run.metric("squares")], rel=1e-6)
    each = [[value for _, value in run.metric(f"grad_norm/{name}")] for name in run.weights()]
    assert np.linalg.norm(each, axis=0) == pytest.approx(totals, rel=1e-6)


def test_grad_norms_takes_a_glob_and_a_period(project):
    run = project.train(callbacks=[{"plugin": "grad_norms", "match": "*.bias", "every_steps": 4}])
    biases = {f"grad_norm/{name}" for name in run.weights() if name.endswith("bias")}
    assert set(run.column("name", "metric")) == {"total_grad_norm", *biases}
    assert set(run.column("step", "metric")) == {4, 8}
    assert (
        "fits no parameter"
        in project.start(callbacks=[{"plugin": "grad_norms", "match": "bias"}]).finish(1).stderr
    )


def test_a_metrics_name_may_be_long(project):
    run = project.train(
        callbacks=[tensors(action="long_name"), "tensorboard", "csv_logger"], trainer__log_every=1
    )
    assert run.metric("n" * 300) == [(step, 0.5) for step in range(1, 9)]
    assert len(EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("n" * 300)) == 8
    assert "n" * 300 in (run.out / "metrics.csv").read_text()


# On the device


@pytest.mark.parametrize(("stage", "copies"), [(0, 3), (2, 1)])
def test_slices_show_parameters_and_gradients_where_they_lie(project, stage, copies):
    run = project.train(
        callbacks=[tensors(action="slices", hook="on_after_backward")], workers=3, trainer__zero_stage=stage
    )
    assert run.metric("copies")[0] == (1, copies) and run.metric("has_gpu")[0] == (1, 0)


def test_tensor_state_starts_as_zeros_and_can_be_read_whole(project, faults):
    faults.arm("one", "update", step=3)
    run = project.train(options=faults.options, callbacks=[tensors(action="sum")], **MIRRORED)
    weights = np.float32([value for _, value in run.metric("weight")])
    assert [value for _, value in run.metric("sum")] == list(np.cumsum(weights)) and faults.have_fired()


@needs_toolkit
@pytest.mark.matrix
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("callback", [EMA, tensors(action="average")], ids=["ema", "written"])
def test_on_gpus_a_kill_changes_no_bit(project, faults, callback, precision):
    job = {
        "callbacks": [callback, "grad_norms"],
        "device": "cuda",
        "trainer__precision": precision,
        "trainer__exact": True,
    }
    job |= {"trainer__micro_batch_size": 4, "trainer__max_steps": 5}
    calm = project.train(options=over_simulation(), workers=1, **job)
    faults.arm("one", "forward", step=3)
    options = {**faults.options, "env": faults.options["env"] | over_simulation()["env"]}
    run = project.train(options=options, **job, **MIRRORED)
    assert_same_training(run, calm)
    assert run.column("value", "metric") == calm.column("value", "metric") and faults.have_fired()

    on_cpu = project.train(**job | {"device": "cpu"})
    assert run.column("val_loss", "validation") == pytest.approx(
        on_cpu.column("val_loss", "validation"), rel=1e-2
    )
    assert run.column("value", "metric") == pytest.approx(on_cpu.column("value", "metric"), rel=5e-2)


# Writing parameters


@pytest.mark.parametrize("mirrors", [0, 1])
def test_an_average_that_is_read_written_and_saved_is_emas(project, mirrors):
    job = {**EXACT, "workers": 3, "recovery__mirrors": mirrors}
    assert_same_training(
        project.train(callbacks=[tensors(action="average")], **job), project.train(callbacks=[EMA], **job)
    )


@pytest.mark.parametrize(
    ("hook", "times"),
    [
        *(("on_train_start", 1), ("on_train_epoch_start", 2), ("on_train_batch_start", 8)),
        *(("on_after_backward", 8), ("on_before_optimizer_step", 8), ("on_train_batch_end", 8)),
        *(("on_validation_start", 2), ("on_train_epoch_end", 2), ("on_train_end", 1)),
    ],
)
def test_each_write_is_made_once_even_in_a_job_that_resumes(project, hook, times):
    job = {"optimizer__lr": 0, **EVERY_STEP}
    first = project.train(workers=1, **job).weights()
    job["callbacks"] = [tensors(action="shrink", hook=hook)]
    run = project.train(workers=3, **job)
    for name, found in run.weights().items():
        np.testing.assert_allclose(found, first[name] * 0.9**times, rtol=1e-6)
    assert project.train("--resume", run.out / "checkpoints/step-6", **job).model_bytes() == run.model_bytes()


def test_a_write_comes_before_the_pass_or_the_update_that_follows_it(project):
    def train(hook):
        return project.train(callbacks=[tensors(action="shrink", hook=hook)], trainer__max_steps=1)

    plain = project.train(trainer__max_steps=1)
    assert (
        train("on_train_batch_start").column("loss")
        == train("on_train_start").column("loss")
        != plain.column("loss")
    )
    before, after = train("on_before_optimizer_step"), train("on_train_batch_end")
    assert before.column("loss") == plain.column("loss") and before.model_bytes() != after.model_bytes()


def test_a_write_reaches_the_master_weights(project):
    job = {"optimizer__lr": 0, "trainer__precision": "bf16", **MIRRORED}
    first = project.train(**job).weights()
    for name, found in (
        project.train(callbacks=[tensors(action="shrink", hook="on_train_start")], **job).weights().items()
    ):
        np.testing.assert_allclose(found, first[name] * 0.9, rtol=2**-8)
        assert (found.view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_writing_back_what_was_read_changes_no_master_weight(project, precision):
    job = {"trainer__precision": precision, **MIRRORED}
    run = project.train(callbacks=[tensors(action="shrink", factor=1)], **job)
    assert run.model_bytes() == project.train(**job).model_bytes()


def test_no_checkpoint_has_what_an_end_hook_wrote(project):
    job = {"callbacks": [tensors(action="shrink", hook="on_train_end")], "checkpoint__every_steps": 5}
    run = project.train(**job)
    assert project.train("--resume", run.out, **job).model_bytes() == run.model_bytes()


@pytest.mark.parametrize("order", [1, -1])
def test_a_write_to_another_callbacks_average_is_refused(project, order):
    run = project.start(callbacks=[EMA, tensors(action="average")][::order]).finish(1)
    assert "another callback has swapped its tensor state in for this validation" in run.stderr


CHANGERS = {
    "ema": [EMA, "best_model"],
    "average": [tensors(action="average")],
    "step": [tensors(action="shrink", hook=each) for each in ("on_train_batch_start", "on_after_backward")],
    "ends": [
        tensors(action="shrink", hook=each)
        for each in ("on_train_batch_end", "on_train_batch_end", "on_train_end")
    ],
}


@pytest.mark.parametrize("callbacks", CHANGERS)
def test_changes_survive_a_loss_at_any_vote(project, faults, callbacks):
    job = {**EXACT, "workers": 4, "recovery__mirrors": 1, "callbacks": CHANGERS[callbacks], "backend": "shm"}
    job["trainer__max_steps"] = 5
    calm, numbers = train_calmly(project, faults, job)
    for number in numbers[2 : -1 : 1 if os.environ.get("TROUPE_TEST_ALL") else 9]:
        run, pids = start(project, faults, job)
        faults.arm(pids[number % 2], f"tally-{number}", action="miss")
        faults.arm(pids[3], f"tally-{number}")
        faults.release(1)
        assert_same_training(run.finish(), calm)
        assert len(run.events("membership")) > 1 and not run.events("rollback"), number
        for path in calm.out.glob("*.safetensors"):
            assert (run.out / path.name).read_bytes() == path.read_bytes(), number


@pytest.mark.matrix
@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.parametrize("callbacks", ["step", "ends"])
def test_a_hook_that_fires_again_does_not_write_twice(project, faults, callbacks, step):
    job = {**EXACT, "workers": 4, "recovery__mirrors": 1, "callbacks": CHANGERS[callbacks], "backend": "shm"}
    run, pids = start(project, faults, job)
    faults.arm(pids[step % 2], "together", step, "miss")
    faults.arm(pids[3], "together", step)
    faults.release(1)
    assert_same_training(run.finish(), project.train(**job))
    assert faults.have_fired()


def test_a_cancel_in_a_validation_stores_the_trained_weights(project, faults):
    job = {**EXACT, "callbacks": [EMA]}
    faults.arm("all", "validation", 4)
    run = project.start(options=faults.options, **job)
    for pid in run.await_training():
        faults.await_holding(pid)
    run.process.terminate()
    wait_until(lambda: "waiting for the last checkpoint" in run.stderr, "the job is stopping")
    faults.disarm("all", "validation", 4)
    assert run.process.wait(PATIENCE) in (0, 130)

    resumed, calm = project.train("--resume", run.out, **job), project.train(**job)
    assert resumed.model_bytes() == calm.model_bytes() and average_bytes(resumed) == average_bytes(calm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"action": "differ"},
            "hook on_train_batch_end: ranks 0 and 1 changed the weights in different ways",
        ),
        ({"action": "alone"}, "troupe_write_parameter of callback tensors, hook on_train_batch_end"),
        ({"action": "shrink", "hook": "on_validation_batch_start"}, "may not call troupe_write_parameter"),
        ({"action": "shrink", "hook": "on_after_optimizer_step"}, "they are not gathered yet"),
        ({"action": "slices"}, "may not call troupe_gradient_slice"),
        ({"action": "swap_and_read"}, "has yet to take effect; read them in a later hook"),
        ({"action": "parts"}, "troupe_state_parts is for on_after_optimizer_step"),
    ],
)
def test_a_misuse_is_named(project, options, message):
    assert message in project.start(callbacks=[tensors(**options)]).finish(1).stderr


# Large state


def test_a_large_state_reaches_newcomers_and_checkpoints_and_is_not_held_twice(project, faults):
    job = {
        "callbacks": [tensors(ballast_mib=128)],
        "workers": 2,
        "recovery__mirrors": 1,
        "checkpoint__keep": 1,
    }
    faults.hold(6)
    run = project.start(options=faults.options, **job)
    faults.arm(faults.await_held(run, 6)[1], "forward")
    faults.release(6)
    run.finish()
    assert "loaded" in run.log(1) and "loaded" not in run.log(0) and not run.events("rollback")

    ((_, peak),) = run.metric("peak_mib")
    assert SANITIZED or 128 < peak < 128 + 64
    assert "loaded" in project.train("--resume", run.out, **job, trainer__max_steps=8).log(0)


def test_a_large_state_goes_through_a_cluster(cluster, project):
    cluster.add_nodes("ab")
    job = {"callbacks": [tensors(ballast_mib=20)]}
    first = cluster.submit(**job, trainer__max_epochs=1).finish()
    assert "loaded" in cluster.submit("--resume", first.id, **job).finish().log(1)
