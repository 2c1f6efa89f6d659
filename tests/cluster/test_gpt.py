"""The gpt2 model, and the 16-bit precisions."""

import json

import pytest
from harness import BACKENDS, GPT, SANITIZED, Project, assert_same_training

TEXT = "/usr/share/common-licenses/GPL-3"


def test_recomputing_changes_no_bit_and_saves_memory(gpt_project):
    assert gpt_project.train(model__recompute=True).model_bytes() == gpt_project.train().model_bytes()

    def activations(recompute):
        flags = ["--set=model={plugin: gpt2, context: 19}", f"--set=model.recompute={recompute}"]
        return float(
            gpt_project.command("check", "job.yaml", *flags)
            .finish()
            .stdout.split("activations")[1]
            .split()[0]
        )

    assert activations(True) < 0.5 * activations(False)


def test_evaluate_agrees_with_validation(gpt_project):
    run = gpt_project.train(workers=2)
    score = json.loads(gpt_project.command("evaluate", "job.yaml", "--weights", run.out).finish().stdout)
    assert score == pytest.approx({key: run.last("validation")[key] for key in score}, rel=1e-6)
    assert list(score) == ["val_loss", "val_accuracy", "samples"]


def test_a_model_that_has_learnt_a_text_continues_it(project):
    (project.folder / "song.txt").write_text("row, row, row your boat; " * 40)
    model = {"plugin": "gpt2", "layers": 1, "heads": 2, "width": 32, "context": 16, "vocab": 256}
    run = project.train(model=model, data={"train": {"text": "song.txt"}}, trainer__max_epochs=50)

    def predict(*flags, status=0):
        done = project.command("predict", run.out / "job.yaml", "--weights", run.out, *flags).finish(status)
        return done.stderr if status else done.stdout

    assert predict("--prompt", "your b", "--length", 30) == "your boat; row, row, row your boat; \n"
    assert predict("--tokens", "121,111", "--length", 2) == "121,111,117,114\n"
    wild = ["--prompt", "your", "--temperature", 1.5, "--length", 40]
    draws = [
        project.command(
            "predict", run.out / "job.yaml", "--weights", run.out, *wild, f"--set=trainer.seed={seed}"
        )
        for seed in (1, 1, 2)
    ]
    first, again, other = (draw.finish().stdout for draw in draws)
    assert first == again != other
    assert "either --prompt or --tokens" in predict(status=2)
    assert "--tokens: expected a whole number from 0 to 255" in predict("--tokens", 256, status=2)


@pytest.fixture(scope="module", params=["fp32", "bf16", "fp16"])
def alone(request, tmp_path_factory):
    """The job's settings, and its run on one worker."""
    job = {**GPT, "trainer__precision": request.param}
    return job, Project(tmp_path_factory.mktemp("alone")).train(workers=1, device="cpu", **job)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("workers", "stage", "backend"), [(2, 0, "gloo"), (3, 1, "shm"), (5, 2, "gloo"), (4, 3, "shm")]
)
def test_exact_mode_holds(project, alone, workers, stage, backend):
    job, reference = alone
    assert_same_training(
        project.train(workers=workers, backend=backend, **job, trainer__zero_stage=stage), reference
    )


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("point", "mirrors"), [("backward", 1), ("update", 1), ("gather", 1), ("save", 1), ("vote", 0)]
)
def test_a_kill_changes_no_bit(project, faults, alone, point, mirrors):
    job, reference = alone
    faults.arm("one", point, "any" if point == "save" else 6)
    run = project.train(
        options=faults.options,
        workers=4,
        recovery={"mirrors": mirrors},
        checkpoint__every_steps=3,
        **job,
        trainer__zero_stage=2,
    )
    assert_same_training(run, reference)
    assert faults.have_fired() and len(run.events("rollback")) == 1 - mirrors


@pytest.mark.matrix(pairs=True)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-3), ("fp16", 3e-4)])
def test_sixteen_bit_traffic_follows_fp32(gpt_project, precision, tolerance, stage, backend):
    run = gpt_project.train(
        workers=3, backend=backend, trainer__precision=precision, trainer__zero_stage=stage
    )
    full = gpt_project.train()
    assert run.column("loss") == pytest.approx(full.column("loss"), rel=tolerance)
    assert run.column("loss") != pytest.approx(full.column("loss"), rel=1e-6)
    masters = run.weights()["transformer.wte.weight"]
    assert (masters.view("u4") & 0x1FFF).any(), "the result has more than 16 bits"


@pytest.mark.skipif(SANITIZED, reason="sanitizers multiply time")
def test_after_200_steps_each_precision_is_within_two_percent(project):
    model = {"plugin": "gpt2", "layers": 2, "heads": 2, "width": 64, "context": 64, "vocab": 256}
    job = {"model": model, "data": {"train": {"text": TEXT}}, "optimizer__lr": 1e-3}
    runs = [
        project.train(**job, trainer={"max_steps": 200, "batch_size": 16, "precision": name})
        for name in ("fp32", "bf16", "fp16")
    ]
    full, *narrow = (run.column("loss")[-1] for run in runs)
    assert full < 3 and narrow == pytest.approx([full] * 2, rel=0.02)


def overflowing(project):
    """Only rank 1 has a sample whose gradient is beyond fp16, in each epoch's first step."""
    x = project.x.copy()
    x[12] *= 1e3
    data = {"train": project.source("huge-", x, (project.y + 1) % 3), "shuffle": False}
    return {
        "data": data,
        "optimizer": {"lr": 1e-6},
        "trainer": {"max_epochs": 12, "batch_size": 16, "precision": "fp16"},
    }


def test_an_overflow_on_one_worker_makes_all_skip(project):
    job = overflowing(project)
    steps = project.train(**job).events("step")
    skipped = [step["step"] for step in steps if step["grad_norm"] is None]
    assert skipped[:3] == [1, 5, 9] and skipped[-1] < 45
    assert [step["loss_scale"] for step in steps] == [
        2**16 / 2 ** sum(at < step["step"] for at in skipped) for step in steps
    ]

    job["optimizer"], job["trainer"]["max_steps"] = {"name": "adamw", "lr": 1}, 1
    after_skip = project.train(**job).model_bytes()
    job["optimizer"]["lr"] = 0
    assert after_skip == project.train(**job).model_bytes()


def test_the_loss_scale_survives_a_regroup_and_a_checkpoint(project, faults):
    job = overflowing(project)
    reference = project.train(**job, checkpoint__keep=20)
    faults.arm("one", "backward", 7)
    killed = project.train(options=faults.options, recovery={"mirrors": 1}, **job)
    resumed = project.train("--resume", reference.out / "checkpoints/step-8", **job)
    assert killed.column("loss_scale")[:9] == reference.column("loss_scale")[:9] and faults.have_fired()
    assert resumed.column("loss_scale") == reference.column("loss_scale")[8:]
    assert resumed.model_bytes() == reference.model_bytes()


def test_a_job_that_no_scale_helps_fails(project):
    data = {"train": project.source("vast-", project.x * 1e30, project.y)}
    run = project.start(data=data, trainer={"max_steps": 99, "batch_size": 16, "precision": "fp16"}).finish(1)
    assert "the gradient is not finite" in run.stderr and run.column("loss_scale")[-1] <= 2**-23
