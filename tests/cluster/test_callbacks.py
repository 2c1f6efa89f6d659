"""The callback table: order, what hooks can do, and the signature guard."""

import re
import shutil
import subprocess

import pytest
from harness import BACKENDS, ROOT, probe

STEP_HOOKS = ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"]


def test_hooks_fire_in_lightnings_order_on_every_worker(project):
    def steps(epoch, numbers):
        return [f"{hook} {epoch} {step}" for step in numbers for hook in STEP_HOOKS]

    def epoch_end(epoch, step):
        batches = ["on_validation_batch_start", "on_validation_batch_end"] * 2
        validation = ["on_validation_epoch_start", *batches, "on_validation_epoch_end"]
        hooks = ["on_validation_start", *validation, "on_validation_end", "on_train_epoch_end"]
        return [f"{hook} {epoch} {step}" for hook in hooks]

    run = project.train(workers=3, callbacks=[probe(trace=True)], trainer__max_steps=5)
    for rank in range(3):  # rank 2 has no sample in step 4
        assert run.log(rank).splitlines() == [
            *["setup 0 0", "on_fit_start 0 0", "on_train_start 0 0"],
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


def compile_plugin(project, source, compiler="cc", include=ROOT / "include"):
    language = "c++" if compiler == "c++" else "c"
    command = [
        compiler,
        "-shared",
        "-fPIC",
        "-Wall",
        "-I",
        include,
        "-x",
        language,
        "-",
        "-o",
        "libreport.so",
    ]
    text = f"#include <troupe/callback.h>\n{source}\n"
    return subprocess.run(command, input=text, cwd=project.folder, capture_output=True, text=True)


def report(parameters="void *self, troupe_trainer *trainer", hook="on_train_epoch_end"):
    return (
        f'static troupe_status report({parameters}) {{ troupe_log(trainer, "here", 1); return TROUPE_OK; }}\n'
        f'TROUPE_CALLBACK("report", TROUPE_HOOK({hook}, report));'
    )


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_both_forms_of_on_train_epoch_end_are_called(project, compiler):
    for outputs in ("", ", const troupe_outputs *outputs"):
        built = compile_plugin(project, report(f"void *self, troupe_trainer *trainer{outputs}"), compiler)
        assert (built.returncode, built.stderr) == (0, "")
        assert project.train(callbacks=["./libreport.so"]).column("step", "metric") == [4, 8]


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_a_wrong_signature_or_name_does_not_compile(project, compiler):
    built = compile_plugin(project, report("void *self, troupe_trainer *trainer, int outputs"), compiler)
    assert built.returncode != 0
    assert "must be one of [troupe_status (void *, troupe_trainer *)]" in built.stderr

    built = compile_plugin(project, report(hook="on_epoch_end"), compiler)
    assert built.returncode != 0
    assert "on_epoch_end" in built.stderr


@pytest.mark.parametrize(
    ("header", "old", "new", "message"),
    [
        ("plugin.h", "ABI_MAJOR 1", "ABI_MAJOR 2", "ABI version: expected 1."),
        (
            "callback.h",
            "OUTPUTS (void *, troupe_trainer *, const",
            "OUTPUTS (void *, troupe_trainer *,",
            "hook on_train_epoch_end: expected",
        ),
    ],
)
def test_a_plugin_built_against_other_headers_is_refused_before_step_1(project, header, old, new, message):
    include = shutil.copytree(ROOT / "include", project.folder / "include")
    path = include / "troupe" / header
    path.write_text(path.read_text().replace(old, new))
    outputs = ", troupe_outputs *outputs" if header == "callback.h" else ""
    built = compile_plugin(project, report(f"void *self, troupe_trainer *trainer{outputs}"), include=include)
    assert built.returncode == 0, built.stderr
    assert f"libreport.so: {message}" in project.refusal(callbacks=["./libreport.so"])


def test_what_is_not_a_callback_is_refused(project):
    assert compile_plugin(project, "int nothing;").returncode == 0
    assert "is not a troupe plugin" in project.refusal(callbacks=["./libreport.so"])
    (project.folder / "cut.so").write_bytes((project.folder / "libreport.so").read_bytes()[:5000])
    assert "cut.so: the library is truncated" in project.refusal(callbacks=["./cut.so"])
    assert "invalid ELF header" in project.refusal(callbacks=["./x.npy"])
    assert "expected a model plugin, found a callback plugin" in project.refusal(model=probe())
