"""trainer.fused_kernels, over the simulation in tests/gpu/sim."""

import json
import re
import subprocess

import numpy as np
import pytest
from gpu_simulation import MODULE, counts_of, over_simulation, simulated  # noqa: F401
from harness import BUILD, GPT, GPT_CASE, as_flags, assert_same_training
from safetensors.numpy import load_file, save_file

IS_BUILT = (BUILD / "worker/device/cuda/libsdpa.a").exists()
pytestmark = pytest.mark.skipif(not IS_BUILT, reason="this build found no CUDA toolkit or no cudnn-frontend")

SLOWER = "takes a slower path"
MODEL = {**GPT["model"], "weights": str(GPT_CASE / "init.safetensors")}


def small_gpt(model=MODEL, validates=False, **trainer):
    """With 5 samples in micro-batches of 2, each step ends with a short one."""
    settings = {"max_steps": 2, "batch_size": 5, "precision": "bf16", "fused_kernels": True, **trainer}
    return {
        "model": model,
        "data": GPT["data"] if validates else {"train": GPT["data"]["train"]},
        "optimizer": {"lr": 0.3},
        "trainer": {**GPT["trainer"], **settings},
    }


def assert_follows(run, reference, start=MODEL["weights"]):
    """The error in each tensor is measured against the change that training made to it."""
    assert run.column("loss") == pytest.approx(reference.column("loss"), rel=5e-4)
    assert run.column("grad_norm") == pytest.approx(reference.column("grad_norm"), rel=1e-2)
    found, first = run.weights(), load_file(start)
    errors = {
        name: np.linalg.norm(found[name] - expected) / np.linalg.norm(expected - first[name])
        for name, expected in reference.weights().items()
    }
    assert max(errors.values()) <= 0.03, errors


@pytest.mark.parametrize(("precision", "workers", "stage"), [("bf16", 1, 0), ("fp16", 2, 3)])
def test_training_and_validation_follow_the_cpu(project, precision, workers, stage):
    job = small_gpt(precision=precision, exact=False, zero_stage=stage, validates=workers == 1)
    on_gpu = project.train(device="cuda", workers=workers, **job)
    on_cpu = project.train(device="cpu", workers=workers, **job)
    assert_follows(on_gpu, on_cpu)
    assert on_gpu.column("val_loss", "validation") == pytest.approx(
        on_cpu.column("val_loss", "validation"), rel=5e-4
    )
    assert SLOWER not in on_gpu.log(0)


def test_an_activations_gradient_that_overflows_fp16_skips_the_step_and_halves_the_scale(project):
    weights = load_file(MODEL["weights"])
    weights["transformer.wte.weight"] *= 20
    save_file(weights, project.folder / "large.safetensors")
    model = {**MODEL, "context": 1, "weights": "large.safetensors"}
    job = small_gpt(model, precision="fp16", batch_size=1, max_steps=5)
    run = project.train(device="cuda", workers=1, **job)
    scales, norms = run.column("loss_scale"), run.column("grad_norm")
    assert scales[:2] == [65536, 32768] and norms[0] is None and norms[-1] > 0
    assert all(np.isfinite(values).all() for values in run.weights().values())


def test_with_no_algorithm_the_slower_paths_follow_the_cpu_and_say_so(project):
    job = small_gpt(batch_size=2, exact=False)
    on_gpu = project.train(device="cuda", workers=1, options=over_simulation(no_algorithms=2), **job)
    assert_follows(on_gpu, project.train(device="cpu", workers=1, **job))
    assert on_gpu.log(0).count(f"attention over 19 tokens with heads of 8 {SLOWER}: cuDNN") == 1
    assert on_gpu.log(0).count(f"the product of [38, 24] and [24, 72] {SLOWER}: cuBLASLt") == 1


@pytest.mark.slow
def test_a_width_that_suits_no_library_follows_the_cpu(project):
    model = {**GPT["model"], "width": 21}
    start = project.train(device="cpu", **small_gpt(model)).out / "model.safetensors"
    job = small_gpt({**model, "weights": str(start)}, exact=False)
    on_gpu = project.train(device="cuda", workers=3, **job)
    assert_follows(on_gpu, project.train(device="cpu", workers=3, **job), start)
    assert f"heads of 7 {SLOWER}" in on_gpu.log(0)


def test_exact_mode_keeps_its_bits_through_a_kill_other_workers_and_recomputing(project, faults):
    faults.arm("one", "backward", 2)
    job = small_gpt({**MODEL, "recompute": True})
    run = project.train(options=faults.options, workers=3, device="cuda", recovery={"mirrors": 1}, **job)
    assert_same_training(run, project.train(workers=1, device="cuda", **small_gpt()))
    assert faults.have_fired()


@pytest.mark.slow
@pytest.mark.parametrize(("device", "precision"), [("cpu", "bf16"), ("cuda", "fp32")])
def test_the_key_changes_nothing_on_the_cpu_or_in_fp32(project, device, precision):
    on, off = (small_gpt(precision=precision, fused_kernels=key) for key in (True, False))
    options = over_simulation(cudnn=90000)  # which would be refused, if it were loaded
    assert_same_training(
        project.train(device=device, options=options, **on), project.train(device=device, **off)
    )


@pytest.mark.slow
def test_a_fused_job_resumes_without_the_key_and_is_evaluated(project):
    first = project.train(device="cuda", **small_gpt(validates=True))
    job = small_gpt(max_steps=4, fused_kernels=False, validates=True)
    resumed = project.train("--resume", first.out / "checkpoints/step-2", device="cuda", **job)
    assert resumed.column("loss") == pytest.approx(
        project.train(device="cpu", **job).column("loss")[2:], rel=5e-4
    )

    scores = json.loads(
        project.command("evaluate", first.out / "job.yaml", "--weights", first.out).finish().stdout
    )
    assert scores["val_loss"] == pytest.approx(first.column("val_loss", "validation")[-1], rel=5e-4)


def text_job(project, model, **trainer):
    (project.folder / "text").write_text("Some text. " * 10_000)
    return {
        "model": {"plugin": "gpt2", **model},
        "data": {"train": {"text": "text"}},
        "optimizer": {"name": "adamw"},
        "trainer": {"max_steps": 1, "batch_size": 8, "precision": "bf16", **trainer},
        "checkpoint": {"every_steps": 99},
        "workers": 1,
        "device": "cuda",
    }


def count_step(project, model, is_fused):
    """The waits, allocations and launches of the third step. Nothing is computed."""

    def counts(steps):
        job = text_job(project, model, max_steps=steps, fused_kernels=is_fused)
        run = project.train(options=over_simulation(count=1, dry=1, memory=80 << 30), **job)
        (run.out / "model.safetensors").unlink()
        return np.array([counts_of(run)[name] for name in ("waits", "allocations", "launches")])

    return (counts(3) - counts(2)).tolist()


# The first has GPT-2's layers and an odd vocabulary, and far less to save at its end.
@pytest.mark.parametrize(
    "model",
    [
        pytest.param({"width": 144, "heads": 3, "context": 128, "vocab": 1001}, id="thin"),
        pytest.param({}, id="124M", marks=pytest.mark.slow),
    ],
)
def test_a_step_of_twelve_layers_has_at_most_500_launches_and_waits_once(project, model):
    plain, fused = count_step(project, model, False), count_step(project, model, True)
    print(f"waits, allocations and launches: {plain} plain, {fused} fused")
    assert plain[:2] == fused[:2] == [1, 0]
    assert fused[2] <= 500 < plain[2]


def test_check_counts_16_bit_activations(project):
    def activations(**settings):
        job = text_job(project, {}, fused_kernels=True) | settings
        printed = project.command("check", "job.yaml", *as_flags(job)).finish().stdout
        return float(re.search(r"activations +(\S+) GiB", printed)[1]) * 2**30

    tokens, width, vocabulary = 8 * 1024, 768, 50257
    narrow, wide = (12 * 14 + 9) * width + vocabulary, (12 + 14) * width
    assert activations(device="cpu") == pytest.approx(tokens * 4 * (narrow + wide), rel=0.02)
    assert activations() == pytest.approx(tokens * (2 * narrow + 4 * wide), rel=0.02)


def test_an_old_cudnn_is_refused_before_training(project):
    refusal = project.refusal(device="auto", options=over_simulation(cudnn=90800), **small_gpt())
    assert (
        "trainer.fused_kernels: cuDNN 9.8.0 is older than 9.16.0; set trainer.fused_kernels to false"
        in refusal
    )


def test_exact_mode_takes_no_slower_path_that_another_node_might_not(project):
    job = small_gpt(exact=True, micro_batch_size=2)
    run = project.start(device="cuda", options=over_simulation(no_algorithms=1), **job).finish(1)
    assert "cuDNN has no engine" in run.stderr and "set trainer.fused_kernels to false" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"no_algorithms": 1}, "with a warning: .*" + SLOWER),
        ({"cudnn": 90800}, "not available: .*cuDNN 9.8.0"),
    ],
)
def test_doctor_says_if_the_libraries_were_not_used(project, settings, words):
    report = project.command("doctor", **over_simulation(gpus=1, **settings)).finish().stdout
    assert re.search(f"^training +fused .*{words}", report, re.M)


def test_the_real_module_loads_without_cudnn():
    needed = subprocess.check_output(["ldd", MODULE], text=True)
    assert "libcublasLt" in needed and "libcudnn" not in needed


def test_the_fallback_of_every_fused_kernel_agrees_with_the_cpu(monkeypatch):
    monkeypatch.setenv("SIM_NO_ALGORITHMS", "1")
    done = subprocess.run([BUILD / "bin/test_kernels", "fused"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "cuBLASLt has no algorithm" in done.stderr, done.stderr
