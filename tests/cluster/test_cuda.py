"""The CUDA module's own source, over the simulation in tests/gpu/sim, and the real module without a GPU."""

import json
import re
from pathlib import Path

import check
import numpy as np
import pytest
from gpu_simulation import SIMULATION, counts_of, needs_toolkit, simulated  # noqa: F401
from harness import (
    BUILD,
    CASES,
    EXACT,
    GPT,
    GPT_CASE,
    JOIN_CASES,
    TROUPE,
    Project,
    assert_same_training,
    gated,
    probe,
)

pytestmark = needs_toolkit
without_driver = pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")


def devices_of(run):
    return [worker["device"] for worker in run.events("membership")[0]["workers"]]


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("backend", "workers"), [("nccl", 1), ("nccl", 2), ("nccl", 3), ("gloo", 3)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_case(case, backend, workers, stage):
    settings = ["device=cuda", f"backend={backend}", f"workers={workers}", f"trainer.zero_stage={stage}"]
    assert check.run_case(str(TROUPE), case, settings) <= check.UPDATE_TOLERANCE


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_gpt_reference_case(workers, stage, monkeypatch):
    monkeypatch.setenv("SIM_GPUS", "5")
    settings = ["device=cuda", f"workers={workers}", f"trainer.zero_stage={stage}"]
    assert check.run_case(str(TROUPE), GPT_CASE, settings) <= check.UPDATE_TOLERANCE


def short_gpt(**trainer):
    job = {**GPT, "model__layers": 1, "data__val": None}
    return {**job, "trainer": {**GPT["trainer"], "max_steps": 3, "batch_size": 4, **trainer}}


@pytest.mark.parametrize(
    ("precision", "backend", "stage"),
    [("bf16", "nccl", 2), ("fp16", "nccl", 0), ("bf16", "gloo", 1), ("bf16", "nccl", 3)],
)
def test_sixteen_bits_follow_the_cpu(project, precision, backend, stage):
    job = short_gpt(precision=precision, exact=False, zero_stage=stage)
    on_gpu, on_cpu = project.train(device="cuda", backend=backend, **job), project.train(device="cpu", **job)
    assert on_gpu.column("loss") == pytest.approx(on_cpu.column("loss"), rel=2e-3)
    assert on_gpu.column("grad_norm") == pytest.approx(on_cpu.column("grad_norm"), rel=2e-2)

    scores = [
        project.command("evaluate", run.out / "job.yaml", "--weights", on_gpu.out).finish().stdout
        for run in (on_gpu, on_cpu)
    ]
    assert json.loads(scores[0]) == pytest.approx(json.loads(scores[1]), rel=1e-5)


def test_a_kill_changes_no_bit_of_a_transformer_in_bf16(project, faults):
    job = short_gpt(precision="bf16")
    faults.arm("one", "backward", 2)
    run = project.train(options=faults.options, workers=3, device="cuda", recovery={"mirrors": 1}, **job)
    assert_same_training(run, project.train(workers=1, device="cuda", **job))
    assert faults.have_fired()


def wide_job(project):
    """Its batches are large enough to travel on the upload stream."""
    rng = np.random.default_rng(3)
    source = project.source("wide-", rng.normal(size=(96, 1100)), rng.integers(0, 3, 96))
    trainer = {"max_steps": 4, "batch_size": 32, "micro_batch_size": 8, "zero_stage": 2}
    return {
        "model__sizes": [1100, 6, 3],
        "data": {"train": source},
        "optimizer": {"lr": 0.01},
        "trainer": trainer,
    }


@pytest.mark.parametrize("backend", ["nccl", "shm"])
def test_prefetched_batches_give_the_cpus_result(project, backend):
    job = wide_job(project)
    on_gpu, on_cpu = project.train(device="cuda", backend=backend, **job), project.train(device="cpu", **job)
    assert on_gpu.column("loss") == pytest.approx(on_cpu.column("loss"), rel=1e-5)
    for name, values in on_cpu.weights().items():
        np.testing.assert_allclose(on_gpu.weights()[name], values, atol=1e-6)


# Streams: 0 computes, 1 uploads, 2 is NCCL's. These are all the waits that the module has.
@pytest.mark.parametrize("wait", ["0,1", "0,2", "2,0"])
def test_without_any_one_stream_wait_the_result_is_wrong(project, wait):
    job = wide_job(project)
    right = project.train(**job).column("loss")
    run = project.start(
        options={"env": {"SIM_FORGET": wait}}, recovery={"timeout": "1h", "max_restarts": 0}, **job
    )
    run.process.wait(120)
    assert run.process.returncode != 0 or run.column("loss") != pytest.approx(right, rel=1e-3)


@pytest.mark.parametrize(
    ("mischief", "message"),
    [("host_pointer", "a kernel's argument is not in device memory"), ("none", "SEGV")],
    ids=["a host pointer given to a kernel", "device memory read by the host"],
)
def test_mixing_up_host_and_device_memory_fails(project, mischief, message):
    source = project.source("four-", project.x, project.x)
    run = project.start(model=gated(mischief=mischief), data={"train": source})
    assert run.process.wait(120) == 1
    assert message in run.stderr


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_step_waits_once_and_allocates_nothing(project, stage):
    def counts(steps):
        job = wide_job(project)
        job["trainer"] |= {"max_steps": steps, "zero_stage": stage}
        job["checkpoint"] = {"every_steps": 99}
        counted = counts_of(project.train(options={"env": {"SIM_COUNT": "1"}}, **job))
        return np.array([counted["waits"], counted["allocations"]])

    assert (counts(3) - counts(1)).tolist() == [2, 0]


def test_metrics_stops_and_peak_memory_work_over_nccl(project):
    callbacks = [
        "epoch_stats",
        probe(hook="on_train_epoch_end", action="log"),
        probe(hook="on_train_batch_end", step=3, rank=1, action="stop"),
    ]
    run = project.train(workers=3, callbacks=callbacks)
    metrics = {metric["name"]: metric["value"] for metric in run.events("metric")}
    assert run.column("step") == [1, 2, 3]
    assert metrics["rank"] == 1
    assert 33 < metrics["peak_memory_mib"] < 36  # cuBLAS's workspace, the inbox, and little else


@pytest.mark.parametrize(
    ("visible", "entries"),
    [
        (None, ["0", "1"]),
        ("2,0", ["2", "0"]),
        ("3, 1,-1,0", ["3", "1"]),
        ("GPU-1badcafe,GPU-0bad", ["GPU-1badcafe", "GPU-0bad"]),
        ("MIG-0badcafe,MIG-1badcafe", ["MIG-0badcafe", "MIG-1badcafe"]),
    ],
)
def test_each_worker_gets_its_own_entry(project, monkeypatch, visible, entries):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = project.train(trainer__max_steps=1)
    assert devices_of(run) == [f"cuda:{entry}" for entry in entries]
    assert run.events("membership")[0]["backend"] == ("shm" if "MIG" in entries[0] else "nccl")
    listed = re.findall(
        r"^device +cuda:(\S+) +Simulated GPU", project.command("doctor", "--list").finish().stdout, re.M
    )
    assert listed == (entries if visible else ["0", "1", "2", "3"])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, {}),
        ({"CUDA_VISIBLE_DEVICES": "1,7,0"}, {}),
        ({"SIM_DRIVER": "11080"}, {}),
        ({}, {"resources__gpus": 0}),
        ({}, {"device": "cpu", "resources__gpus": 1}),
    ],
)
def test_the_cpu_is_used_when_gpus_are_too_few_or_unwanted(project, env, settings):
    run = project.train(options={"env": env}, **settings)
    assert devices_of(run) == ["cpu", "cpu"]
    assert ("warning: device: auto is the CPU" in run.stderr) == any(env.values())


def test_ranks_can_share_a_gpu_for_tests(project):
    run = project.train(
        workers=3, options={"env": {"SIM_GPUS": "1", "TROUPE_GPU_SHARING": "3"}}, trainer__max_steps=1
    )
    assert devices_of(run) == ["cuda:0"] * 3

    words = "run", "-n3", "--set=resources.gpus=1", "--", "printenv", "CUDA_VISIBLE_DEVICES"
    listed = project.command(*words, env={"SIM_GPUS": "1", "TROUPE_GPU_SHARING": "3"}).finish().stdout
    assert re.findall(r"(\S+)$", listed, re.M)[:3] == ["0"] * 3


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SIM_DRIVER": "0"}, "no NVIDIA driver is installed"),
        ({"SIM_DRIVER": "11080"}, "the NVIDIA driver is too old: it supports CUDA 11.8"),
        ({"SIM_GPUS": "0"}, "but no GPU"),
        ({"SIM_MAJOR": "7"}, "has compute capability 7.0, and this build needs 8.0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "no GPU is visible, with CUDA_VISIBLE_DEVICES=''"),
        ({"SIM_GPUS": "1"}, "workers: 2 workers need a GPU each, and only 1 is visible"),
        ({"TROUPE_CUDA_MODULE": str(BUILD / "absent.so")}, "this build has no CUDA module"),
        ({"TROUPE_CUDA_MODULE": probe()["plugin"]}, "is not the CUDA module of troupe"),
    ],
)
def test_a_missing_gpu_is_explained(project, env, message):
    assert message in project.refusal(device="cuda", options={"env": env})


def test_running_out_of_memory_says_how_much_and_what_helps(project):
    run = project.start(
        model__sizes=[4, 3000, 3000, 3], options={"env": {"SIM_MEMORY": str(80 << 20)}}
    ).finish(1)
    assert re.search(
        r"the optimizer's state: cuda:\d is out of memory: 18\d{6} bytes .* wanted, and \d+ .* free",
        run.stderr,
    )
    assert run.stderr.endswith("more workers with trainer.zero_stage: 1 or 2 would help\n")


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("case", JOIN_CASES, ids=lambda case: case.name)
def test_join_reference_case(case, stage):
    settings = ["device=cuda", "backend=nccl", f"trainer.zero_stage={stage}"]
    assert check.run_case(str(TROUPE), case, settings) <= check.UPDATE_TOLERANCE


def test_a_collective_that_others_skip_names_the_ranks(project):
    run = project.start(callbacks=[probe(hook="on_after_backward", rank=1, action="barrier")]).finish(1)
    assert re.search(
        "rank 0 is in the vote .*, but rank 1 is in troupe_barrier of callback probe", run.stderr
    )


SMALL = {**EXACT, "model__sizes": [4, 9, 3], "trainer__max_epochs": 2}


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory):
    options = {"env": {"TROUPE_CUDA_MODULE": str(SIMULATION), "CUDA_VISIBLE_DEVICES": "0"}}
    return Project(tmp_path_factory.mktemp("one-gpu")).train(
        workers=1, device="cuda", options=options, **SMALL
    )


@pytest.mark.parametrize(
    ("point", "backend", "stage", "mirrors"),
    [
        *[(point, "nccl", 1, 1) for point in ["backward", "mirror", "vote", "update", "validation"]],
        ("reduce", "nccl", 2, 1),
        ("block-backward", "nccl", 3, 1),
        ("gather", "gloo", 2, 1),
        ("vote", "nccl", 1, 0),
    ],
)
def test_a_kill_changes_no_bit(project, faults, on_one_gpu, point, backend, stage, mirrors):
    faults.arm("one", point, 4)
    recovery = {"mirrors": mirrors}
    run = project.train(
        options=faults.options,
        workers=3,
        backend=backend,
        recovery=recovery,
        **SMALL,
        trainer__zero_stage=stage,
    )
    assert_same_training(run, on_one_gpu)
    assert faults.have_fired() and len(run.events("rollback")) == 1 - mirrors


def test_leavers_hand_over_and_the_result_resumes_on_other_gpus(cluster, project, on_one_gpu):
    cluster.add_node("a", 3)
    cluster.faults.hold(2)
    job = cluster.submit(device="cuda", workers={"min": 1, "max": 3}, recovery__mirrors=0, **SMALL)
    cluster.faults.await_held(job, 2)
    cluster.troupe("scale", job.id, 2)
    cluster.faults.release(job.await_generation(2, 2))
    assert_same_training(job.finish(), on_one_gpu)
    assert job.column("backend", "membership") == ["nccl"] * 2 and not job.events("rollback")
    resumed = project.train("--resume", job.out / "checkpoints/step-4", workers=4, **SMALL)
    assert resumed.model_bytes() == on_one_gpu.model_bytes()


def doctor(project, status=0, **env):
    """The verdict on each kind of training."""
    env["TMPDIR"] = str(project.folder)
    report = project.command("doctor", env=env).finish(status).stdout
    assert not list(project.folder.glob("troupe-*"))
    return dict(re.findall(r"^training +(\S+) +(.*)", report, re.M))


def test_doctor_trains_on_a_gpu_and_over_nccl(project):
    verdicts = doctor(project, SIM_GPUS="2")
    assert list(verdicts) == ["fp32", "bf16", "fused", "nccl"]
    if verdicts["fused"].startswith("not available"):  # in a build without cuDNN
        assert "trainer.fused_kernels" in verdicts.pop("fused")
    assert all(verdict.endswith("gives the CPU's result") for verdict in verdicts.values())


@pytest.mark.slow
def test_doctor_names_what_does_not_work(project):
    verdicts = doctor(project, 1, SIM_GPUS="1", SIM_FAULT="50")
    assert "nccl" not in verdicts
    assert re.match("NOT WORKING: rank 0: cuda:0: .*uncorrectable ECC error", verdicts["fp32"])

    verdicts = doctor(project, 1, SIM_GPUS="2", SIM_FORGET="0,2")
    assert "NOT WORKING" in verdicts["nccl"] and "NOT WORKING" not in verdicts["fp32"]


@without_driver
def test_the_real_module_loads_and_finds_no_driver(project, monkeypatch):
    monkeypatch.delenv("TROUPE_CUDA_MODULE")
    assert "no NVIDIA driver is installed" in project.refusal(device="cuda")
    assert devices_of(project.train()) == ["cpu", "cpu"]
