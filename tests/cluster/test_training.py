"""The numbers: which samples make a step, and what stays the same when a job is spread differently."""

import numpy as np
import pytest
from harness import BACKENDS, gated
from safetensors.numpy import save_file


def test_spellings_of_a_rate_give_one_run(project):
    results = set()
    for spelling in ("1e-3", "1.0e-3", "0.001"):
        project.job.write_text(project.JOB.replace("0.01", spelling))
        run = project.train()
        assert set(run.column("lr")) == {0.001}
        results.add(run.model_bytes())
    assert len(results) == 1


@pytest.mark.parametrize("workers", [1, 3, 4, 12])
def test_validation_counts_every_sample_once(project, workers):
    identity = {"layers.0.weight": np.eye(2, dtype=np.float32), "layers.0.bias": np.zeros(2, np.float32)}
    save_file(identity, project.folder / "identity.safetensors")
    labels = np.arange(10) % 2
    x = np.eye(2, dtype=np.float32)[labels]
    labels[7] = 0
    source = project.source("ten-", x, labels)

    run = project.train(
        workers=workers,
        model={"plugin": "mlp", "sizes": [2, 2], "weights": "identity.safetensors"},
        data={"train": source, "val": source},
        optimizer={"lr": 0},
        trainer={"max_epochs": 1, "batch_size": 4},
    )
    (validation,) = run.events("validation")
    assert (validation["samples"], validation["val_accuracy"]) == (10, 0.9)
    assert validation["val_loss"] == pytest.approx(np.log(1 + np.e) - 0.9)


def test_a_short_accumulation_window_is_weighted_by_its_samples(project):
    sgd = {"name": "sgd", "lr": 0.1}  # which, unlike Adam, shows the gradient's scale
    whole = project.train(workers=1, optimizer=sgd)
    pieces = project.train(workers=1, optimizer=sgd, trainer__micro_batch_size=7)  # 7 + 7 + 2
    assert pieces.column("samples") == [16, 16, 16, 2] * 2
    assert pieces.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-5)
    for name, values in whole.weights().items():
        np.testing.assert_allclose(pieces.weights()[name], values, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_stage_gives_one_curve_with_a_prime_parameter_count(project, backend):
    job = {"model__sizes": [4, 131, 3], "trainer__clip_grad_norm": 0.3, "backend": backend}
    alone = project.train(workers=1, **job)
    assert sum(values.size for values in alone.weights().values()) == 1051
    assert min(alone.column("grad_norm")) > 0.3

    for stage in range(4):
        run = project.train(workers=3, trainer__zero_stage=stage, trainer__micro_batch_size=5, **job)
        assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
        assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-5)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_job_gives_the_same_bytes_again_and_on_either_backend(project, stage):
    job = {"workers": 3, "model__sizes": [4, 600, 700, 3], "resources__cpus": 2, "trainer__zero_stage": stage}
    runs = [project.train(backend=backend, **job) for backend in ("shm", "shm", "gloo")]
    assert len({run.model_bytes() for run in runs}) == 1


def samples_by_step(project, **settings):
    """A model that answers 0 to the target 2^(i/2) has the loss 2^i, so a step's loss names its samples."""
    zeros = {"layers.0.weight": np.zeros((1, 1), np.float32), "layers.0.bias": np.zeros(1, np.float32)}
    save_file(zeros, project.folder / "zeros.safetensors")
    run = project.train(
        model={"plugin": "mlp", "sizes": [1, 1], "loss": "mse", "weights": "zeros.safetensors"},
        data={"train": project.source("numbered-", np.zeros(14), np.sqrt(2.0 ** np.arange(14)))},
        optimizer={"lr": 0},
        trainer={"max_epochs": 2, "batch_size": 4},
        **settings,
    )
    masks = [round(step["loss"] * step["samples"]) for step in run.events("step")]
    return [[i for i in range(14) if mask >> i & 1] for mask in masks]


def test_each_epoch_is_a_permutation_from_the_seed_and_the_epoch_alone(project):
    steps = samples_by_step(project, workers=1)
    first, second = sum(steps[:4], []), sum(steps[4:], [])
    assert sorted(first) == sorted(second) == list(range(14))
    assert first != second != sorted(second)

    assert samples_by_step(project, workers=3, trainer__micro_batch_size=1) == steps
    assert samples_by_step(project, trainer__seed=1) != steps
    assert sum(samples_by_step(project, data__shuffle=False), []) == list(range(14)) * 2


def test_starting_weights_are_pytorchs_distribution_on_any_number_of_workers(project):
    job = {"model__sizes": [4, 400, 100, 3], "optimizer__lr": 0}
    run = project.train(workers=1, **job)
    weight = run.weights()["layers.1.weight"]
    assert 0.0499 < np.abs(weight).max() <= 0.05
    assert weight.std() == pytest.approx(0.05 / np.sqrt(3), rel=0.02)
    assert abs(weight.mean()) < 1e-3

    assert project.train(workers=3, **job).model_bytes() == run.model_bytes()
    assert project.train(trainer__seed=5, **job).model_bytes() != run.model_bytes()


def test_a_schedule_spans_the_steps_that_the_epochs_make(project):
    run = project.train(schedule={"name": "linear", "warmup_steps": 2}, trainer__max_steps=100)
    assert run.column("lr") == pytest.approx([0.01 * n / 6 for n in (0, 3, 6, 5, 4, 3, 2, 1)])


@pytest.mark.parametrize(
    ("optimizer", "moments"), [({"name": "sgd"}, 0), ({"momentum": 0.9}, 1), ({"name": "adam"}, 2)]
)
def test_optimizer_state_is_partitioned(project, optimizer, moments):
    whole = 4 * moments * (5 * 500 + 501 * 3)
    for stage in (0, 1):
        run = project.train(
            workers=4, model__sizes=[4, 500, 3], optimizer=optimizer, trainer__zero_stage=stage
        )
        sizes = [worker["optimizer_bytes"] for worker in run.events("membership")[0]["workers"]]
        assert sum(sizes) == (whole if stage else 4 * whole)
        assert max(sizes) <= (0.26 * whole if stage else whole)


def gated_data(project):
    """Three steps of six. The gate is open for nobody, for only the last sample, and for everybody."""
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2, 18, 4)).astype(np.float32)
    x[:, 0] = np.abs(x[:, 0]) * np.where(np.arange(18) < 11, -1, 1)
    return x, y, {"train": project.source("gated-", x, y), "shuffle": False}


def train_gated_with_numpy(weights, x, y, rate, decay):
    p = {name: values.astype(np.float64) for name, values in weights.items()}
    state = {name: (0, 0.0, 0.0) for name in p}
    for inputs, targets in [*zip(np.split(x, 3), np.split(y, 3), strict=True)] * 2:
        is_open = inputs[:, :1] > 0
        hidden = inputs @ p["w"].T + p["middle"]
        error = 2 * (hidden @ p["w"].T + is_open * p["gate"] - targets) / targets.size
        gradients = {"w": error.T @ hidden + (error @ p["w"]).T @ inputs, "middle": (error @ p["w"]).sum(0)}
        if is_open.any():
            gradients["gate"] = (error * is_open).sum(0)

        for name, g in gradients.items():
            t, m, v = state[name]
            t, m, v = state[name] = t + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            p[name] = p[name] * (1 - rate * decay) - rate * m / (1 - 0.9**t) / (
                np.sqrt(v / (1 - 0.999**t)) + 1e-8
            )
    return p


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_tied_and_unused_tensors_behave_as_in_pytorch(project, stage, backend):
    x, y, data = gated_data(project)
    trainer = {"max_epochs": 2, "batch_size": 6, "micro_batch_size": 1, "zero_stage": stage}
    job = {"workers": 4, "backend": backend, "model": gated(), "data": data, "trainer": trainer}
    start = project.train(optimizer={"lr": 0}, **job).weights()
    found = project.train(optimizer={"name": "adamw", "lr": 0.05, "weight_decay": 0.5}, **job).weights()

    assert found["idle"].tolist() == [2] * 4
    for name, values in train_gated_with_numpy(start, x, y, 0.05, 0.5).items():
        np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_infinite_gradient_on_one_worker_fails_all_naming_the_step(project, stage):
    run = project.start(
        workers=3,
        model=gated(mischief="infinite_gradient"),
        data=gated_data(project)[2],
        trainer={"max_epochs": 1, "batch_size": 6, "micro_batch_size": 1, "zero_stage": stage},
    ).finish(1)
    assert "step 2: the gradient is not finite" in run.stderr
    assert run.column("step") == [1]
    assert not (run.out / "model.safetensors").exists()


def test_weights_that_overflow_in_the_last_step_are_not_saved(project):
    run = project.start(optimizer={"lr": 1e39}, trainer={"max_steps": 1, "batch_size": 16}).finish(1)
    assert "after step 1, layers.0.weight is not finite" in run.stderr
    assert not list(run.out.glob("model*"))


@pytest.mark.parametrize(
    ("mischief", "message"),
    [
        ("wrong_shape", "hook forward: troupe_matmul: b is [1, 4], but must be [4, 4]"),
        ("late_gradient", "hook backward: asked for the gradient of w after troupe_gradient_done"),
        ("narrow_buffer", "hook forward: troupe_add_bias: x cannot be a narrow buffer"),
        ("wide_buffer", "hook forward: the linear layer: x must be a narrow buffer"),
        ("no_loss", "hook forward: computed no loss"),
    ],
)
def test_a_model_that_misuses_the_api_is_told_how(project, mischief, message):
    run = project.start(model=gated(mischief=mischief), data=gated_data(project)[2]).finish(1)
    assert f"model gated: {message}" in run.stderr
