"""Callbacks: the order of hooks, and what they can do."""

import re

import pytest
from harness import BACKENDS, probe

STEP_HOOKS = ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]


def test_hooks_fire_in_lightnings_order_on_every_worker(project):
    def steps(epoch, numbers):
        return [f"{hook} {epoch} {step}" for step in numbers for hook in STEP_HOOKS]

    def epoch_end(epoch, step):
        batches = ["on_validation_batch_start", "on_validation_batch_end"] * 2
        validation = ["on_validation_epoch_start", *batches, "on_validation_epoch_end"]
        hooks = [
            "on_validation_start",
            *validation,
            "on_validation_end",
            "on_train_epoch_end",
            "on_save_checkpoint",
        ]
        return [f"{hook} {epoch} {step}" for hook in hooks]

    run = project.train(workers=3, callbacks=[probe(trace=True)], trainer__max_steps=5)
    for rank in range(3):  # rank 2 has no sample in step 4
        assert run.log(rank).splitlines() == [
            *["setup 0 0", "on_membership_change 0 0", "on_fit_start 0 0", "on_train_start 0 0"],
            *["on_train_epoch_start 0 0", *steps(0, [1, 2, 3, 4]), *epoch_end(0, 4)],
            *["on_train_epoch_start 1 4", *steps(1, [5]), *epoch_end(1, 5)],
            *["on_train_end 1 5", "on_fit_end 1 5", "teardown 1 5"],
        ]
    assert "[rank 2] teardown 1 5" in run.stderr


@pytest.mark.parametrize(
    ("hook", "step", "steps", "validations"),
    [
        ("setup", 0, 0, []),
        ("on_train_epoch_start", 4, 4, [4]),
        ("on_train_batch_start", 2, 2, [2]),
        ("on_train_batch_end", 6, 6, [4, 6]),
        ("on_validation_end", 0, 4, [4]),
        ("on_train_epoch_end", 0, 4, [4]),
    ],
)
def test_a_stop_on_one_rank_stops_all(project, hook, step, steps, validations):
    run = project.train(workers=3, callbacks=[probe(trace=True, hook=hook, step=step, rank=1, action="stop")])
    assert run.column("step") == list(range(1, steps + 1))
    assert run.column("step", "validation") == validations
    assert run.log(0) == run.log(1) == run.log(2)
    assert run.log(0).count("on_train_end") == 1
    assert len(run.weights()) == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_metric_is_the_mean_over_the_workers_that_log_it(project, backend):
    run = project.train(
        workers=4, backend=backend, callbacks=[probe(hook="on_train_batch_end", action="log")]
    )
    expected = [
        (step["step"], name, pytest.approx(value))
        for step in run.events("step")
        for name, value in [("rank", 1.5), ("loss", step["loss"]), ('only "last"', 7)]
    ]
    assert [(metric["step"], metric["name"], metric["value"]) for metric in run.events("metric")] == expected


def test_only_metrics_of_every_step_are_thinned_on_stderr(project):
    stop, log = (probe(hook="on_train_batch_end", action=a, step=s) for a, s in [("stop", 7), ("log", 0)])
    shown = project.train(callbacks=[stop, log, "epoch_stats"], trainer__log_every=3).stderr
    assert re.findall(r"step (\d)  rank", shown) == ["1", "3", "6"]
    assert re.findall(r"step (\d)  epoch_time_s", shown) == ["4", "7"]


def test_a_metric_that_is_not_a_number_is_null(project):
    run = project.train(callbacks=[probe(hook="setup", action="log")])
    assert run.column("value", "metric") == [0.5, None, 7]


def test_epoch_stats(project):
    run = project.train(callbacks=["epoch_stats"])
    metrics = run.events("metric")
    names = ["epoch_time_s", "peak_memory_mib"]
    assert [(metric["step"], metric["name"]) for metric in metrics] == [(s, n) for s in (4, 8) for n in names]
    assert 0 < metrics[0]["value"] + metrics[2]["value"] < run.events()[-1]["time"] - run.events()[0]["time"]
    assert 1 < metrics[1]["value"] <= metrics[3]["value"] < 4096


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failing_hook_is_the_cause_that_is_reported(project, backend):
    callback = probe(trace=True, hook="on_after_backward", step=3, rank=2, action="fail")
    run = project.start(workers=3, backend=backend, callbacks=[callback]).finish(1)
    cause = "rank 2: callback probe: hook on_after_backward: as asked, at step 3"
    assert run.stderr.endswith(f"troupe: {cause}\n")
    assert (run.events()[-1]["state"], run.events()[-1]["error"]) == ("failed", cause)
    assert run.log(2).endswith(f"because {cause.removeprefix('rank 2: ')}\non_exception 0 3\nteardown 0 3\n")
    assert "on_before_optimizer_step 0 3" not in run.log(0)


def test_a_failure_in_the_last_hooks_keeps_the_model(project):
    run = project.start(callbacks=[probe(hook="on_train_end", rank=1, action="fail")]).finish(1)
    assert run.model_bytes() == project.train().model_bytes()


def test_wrong_and_unknown_options_are_refused(project):
    refusal = project.refusal(callbacks=[{"plugin": "epoch_stats", "every": 2}, probe(stpe=1, rank="x")])
    assert "callbacks.0.every: unknown option (options: none)" in refusal
    assert "callbacks.1.stpe: unknown option; did you mean 'step'?" in refusal
    assert "callbacks.1.rank: expected a whole number from -1 to 1024, found 'x'" in refusal


@pytest.mark.parametrize("backend", BACKENDS)
def test_hooks_can_reduce_and_broadcast(project, backend):
    run = project.train(workers=3, backend=backend, callbacks=[probe(hook="on_train_end", action="together")])
    found = {metric["name"]: metric["value"] for metric in run.events("metric")}
    assert found == {"sum": 6, "mean": 2, "min": 1, "max": 3, "broadcast": 2}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_hooks_can_read_whole_tensors(project, stage):
    callback = probe(hook="on_before_optimizer_step", action="tensors")
    run = project.train(workers=3, trainer__zero_stage=stage, callbacks=[callback])
    assert [value**0.5 for _, value in run.metric("squares")] == pytest.approx(run.column("grad_norm"))
    assert (
        run.metric("layers.1.bias")[-1][1]
        == project.train(workers=3, trainer__max_steps=7).weights()["layers.1.bias"][0]
    )


def test_a_rate_that_one_worker_sets_holds_for_all_from_the_next_update(project):
    callback = probe(hook="on_train_batch_start", step=3, rank=1, action="rate")
    assert project.train(callbacks=[callback]).column("lr") == [0.01] * 2 + [1.5] * 6


def test_a_checkpoint_that_one_worker_asks_for(project):
    callback = probe(hook="on_after_backward", step=2, rank=1, action="checkpoint")
    assert project.train(callbacks=[callback]).column("step", "checkpoint") == [2, 4, 8]


@pytest.mark.parametrize(
    ("hook", "action", "cause"),
    [
        ("on_train_batch_end", "rate", "rank 0 set 0.5, but rank 1 set 1.5"),
        ("on_save_checkpoint", "barrier", "hook on_save_checkpoint: this hook may not call troupe_barrier"),
        ("on_train_end", "tensors", "this hook may not call troupe_read_gradient"),
        ("setup", "escape", "'../escaped' is not a path"),
    ],
)
def test_a_misused_call_fails_the_job_by_name(project, hook, action, cause):
    assert cause in project.start(callbacks=[probe(hook=hook, action=action)]).finish(1).stderr


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "hook",
    ["setup", "on_train_batch_start", "on_after_backward", "on_train_batch_end", "on_validation_batch_end"],
)
def test_a_collective_that_others_skip_names_the_ranks(project, backend, hook):
    run = project.start(workers=3, backend=backend, callbacks=[probe(hook=hook, rank=2, action="barrier")])
    error = run.finish(1).events()[-1]["error"]
    assert re.search(
        f"rank [01] is in .*, but rank 2 is in troupe_barrier of callback probe, hook {hook}", error
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hook_that_fails_while_others_enter_a_collective_is_the_cause(project, backend):
    callbacks = [
        probe(hook="on_train_epoch_end", rank=2, action="fail"),
        probe(hook="on_train_epoch_end", action="barrier"),
    ]
    run = project.start(workers=3, backend=backend, callbacks=callbacks, recovery__timeout="1h").finish(1)
    assert run.events()[-1]["error"] == "rank 2: callback probe: hook on_train_epoch_end: as asked, at step 4"


def test_a_crash_that_repeats_names_plugin_hook_rank_and_signal(project):
    run = project.start(callbacks=[probe(hook="on_after_backward", step=3, rank=1, action="crash")]).finish(1)
    assert re.fullmatch(
        r"rank 1 \(pid \d+\) was killed by signal 6 \(SIGABRT\) in callback probe: hook on_after_backward; "
        "that is failure 4 in a row, and 3 restarts are allowed",
        run.events()[-1]["error"],
    )
