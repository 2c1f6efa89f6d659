"""Failures on GPUs, over a simulation in which NCCL delivers rubbish and any CUDA call may block."""

import itertools
import os
import signal

import numpy as np
import pytest
from gpu_simulation import counts_of, needs_toolkit, over_simulation
from harness import ENDLESS, assert_same_training, defective, probe
from test_scheduler_outage import await_step

pytestmark = needs_toolkit

JOB = {
    "workers": 3,
    "device": "cuda",
    "recovery__mirrors": 1,
    "trainer__max_steps": 3,
    "trainer__micro_batch_size": 3,
}
EXACT = {"trainer__exact": True}

# With a fixed number of workers, the simulation's sums are the same every time, even outside exact mode.
KINDS = {
    "stage 0": {"trainer__zero_stage": 0},
    "stage 1": {"trainer__zero_stage": 1},
    "stage 2": {"trainer__zero_stage": 2},
    "stage 3": {"trainer__zero_stage": 3},
    "bf16": {"trainer__zero_stage": 1, "trainer__precision": "bf16"},
    "exact": {"trainer__zero_stage": 2, **EXACT},
    "exact stage 0": {"trainer__zero_stage": 0, **EXACT},
    "a hook reads the parameters": {"callbacks": [probe(hook="on_train_batch_end", action="parameters")]},
    "a hook reads the gradient": {"callbacks": [probe(hook="on_after_backward", action="tensors")]},
}


@pytest.fixture
def token(project):
    """For SIM_ONCE. It is gone once a fault has struck."""
    return project.folder / "token"


def with_faults(faults, **settings):
    return {**faults.options, "env": faults.options["env"] | over_simulation(**settings)["env"]}


def assert_cost(run, calm, lost_workers=1):
    """No bit, no step and no other worker."""
    assert_same_training(run, calm)
    assert not run.events("rollback")
    for name in {event["name"] for event in calm.events("metric")}:
        assert run.metric(name) == calm.metric(name)

    memberships = run.events("membership")
    pids = {worker["pid"] for membership in memberships for worker in membership["workers"]}
    assert len(pids) <= len(memberships[0]["workers"]) + lost_workers


def kill_in_launches(project, token, job, launches, ranks, **settings):
    """Returns how many of the kills struck."""
    calm = project.train(options=over_simulation(), **job)
    struck = 0
    for launch in launches:
        for rank in ranks(launch):
            token.touch()
            options = over_simulation(kill=f"{rank},{launch}", once=token, **settings)
            run = project.train(options=options, **job)
            if token.exists():
                return struck
            assert_cost(run, calm)
            struck += 1
    return struck


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"silent": 1, "queue": 1}, {"silent": 1, "nccl_errors": 1}],
    ids=["rubbish comes first", "peers block in every launch", "NCCL tells"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_inside_every_collective(project, token, kind, settings):
    job = JOB | KINDS[kind]
    launches = counts_of(project.train(options=over_simulation(count=1), **job))["nccl"]
    struck = kill_in_launches(project, token, job, itertools.count(1), lambda _: range(3), **settings)
    print(f"{struck} kills")
    assert struck == 3 * launches


# At stage 1, launch 1 gathers the first weights. A step has three reduces, the mirrors' and three gathers.
@pytest.mark.parametrize(
    ("kind", "launches", "settings"),
    [
        ("stage 1", [1, 9, 12, 14, 22], {}),
        ("stage 3", [6, 7], {}),
        ("bf16", [22], {}),
        ("exact", [4], {"silent": 1, "nccl_errors": 1}),
        ("stage 1", [6], {"silent": 1, "queue": 1}),
        ("a hook reads the parameters", [6], {}),
        ("a hook reads the gradient", [4], {}),
    ],
)
def test_a_kill_inside_a_collective(project, token, kind, launches, settings):
    struck = kill_in_launches(project, token, JOB | KINDS[kind], launches, lambda at: [at % 3], **settings)
    assert struck == len(launches)


def test_a_hook_is_never_given_spoilt_parameters(project):
    settings = {"recovery__max_restarts": 0, "callbacks": [probe(hook="teardown", action="parameters")]}
    run = project.start(options=over_simulation(kill="1,6"), **JOB | settings).finish(1)
    assert "the parameters cannot be read, since a failure cut their gathering short" in run.log(0)


# Launch 1 moves the shards, and launch 2 gathers the parameters. With two mirrors no shard can be lost.
@pytest.mark.matrix
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("launch", [1, 2])
def test_a_kill_inside_a_regroup(project, faults, token, launch, rank):
    job = JOB | EXACT | {"workers": 4, "recovery__mirrors": 2}
    faults.hold(2)
    run = project.start(options=with_faults(faults, kill=f"{rank},{launch}", once=token), **job)
    victim = faults.await_held(run, 2)[1]
    token.touch()
    faults.arm(victim, "backward", 2)
    faults.release(2)
    assert_cost(run.finish(), project.train(options=over_simulation(), **job), lost_workers=2)
    assert faults.have_fired() and not token.exists()


# Device faults


def fault_at_calls(project, token, calls, **settings):
    job = JOB | EXACT | settings
    calm = project.train(options=over_simulation(), **job)
    runs = []
    for call in calls:
        token.touch()
        run = project.train(options=over_simulation(fault=call, once=token), **job)
        if token.exists():
            break
        assert_cost(run, calm)
        runs.append(run)
    return runs


@pytest.mark.parametrize("workers", [3, {"min": 2, "max": 3}], ids=["fixed", "elastic"])
def test_a_device_fault_costs_one_worker(project, token, workers):
    (run,) = fault_at_calls(project, token, [500], workers=workers)
    assert "uncorrectable ECC error encountered" in run.column("reason", "membership")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"backend": "nccl"}, {"backend": "gloo"}, {"workers": {"min": 2, "max": 3}}],
    ids=["nccl", "gloo", "elastic"],
)
def test_a_device_fault_anywhere_costs_one_worker(project, token, settings):
    runs = fault_at_calls(project, token, itertools.count(1, 7), **settings)
    print(f"{len(runs)} faults")
    assert len(runs) > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words"),
    [(260, "recovery.stall_timeout"), (500, "a collective did not return when it was aborted")],
    ids=["in its own kernels", "in a collective"],
)
def test_a_gpu_that_hangs_is_told_from_those_that_wait_for_it(project, token, call, words):
    """The others are blocked in a launch, in the middle of their own passes."""
    job = JOB | EXACT | {"recovery__stall_timeout": "2s"}
    token.touch()
    run = project.train(
        options=over_simulation(fault=call, hang=1, queue=1, once=token, abort_waits=1), **job
    )
    assert_cost(run, project.train(options=over_simulation(), **job))
    assert words in run.stderr


@pytest.mark.slow
def test_survivors_go_on_without_the_scheduler_though_their_abort_waits_for_a_frozen_peer(cluster):
    cluster.add_machine("a", 3, env=over_simulation(abort_waits=1)["env"])
    job = cluster.submit(
        **ENDLESS,
        workers={"min": 2, "max": 3},
        device="cuda",
        recovery__timeout="3s",
        callbacks=[defective()],
    ).trains_on("aaa")
    frozen = job.workers()[1]
    cluster.kill_scheduler()
    os.kill(frozen, signal.SIGSTOP)
    await_step(cluster, "a")
    cluster.start_scheduler()
    job.until(lambda: frozen not in job.workers(), "the frozen worker is replaced")
    job.trains_on("aaa").stop_with_no_step_lost()


def test_a_fault_that_follows_the_work_ends_the_job(project):
    run = project.start(options=over_simulation(fault=40), **JOB, recovery__max_restarts=1).finish(1)
    assert "uncorrectable ECC error encountered" in run.stderr and "1 restart is allowed" in run.stderr


# Memory


def large_job(project, **settings):
    """Its state, of 6 MiB an array, outweighs the workspaces. One sample keeps its products quick."""
    rng = np.random.default_rng(0)
    source = project.source("large-", rng.normal(size=(3, 1250)), rng.integers(0, 3, 3))
    job = {"model__sizes": [1250, 1250, 3], "data": {"train": source}, "trainer__batch_size": 1}
    return JOB | job | {"trainer__micro_batch_size": 1, "trainer__zero_stage": 1, **settings}


WORKSPACES = 35 << 20  # cuBLAS's, and the staging of uploads
NCCL_BYTES = 2 << 20


# At 1.4 times training's memory, the old and the new shards fit, but NCCL's buffers then do not.
@pytest.mark.parametrize(("room", "parks"), [(1.05, True), (1.4, True), (100, False)])
def test_a_regroup_needs_little_more_memory_than_training(project, faults, room, parks):
    job = large_job(project)
    calm = project.train(options=over_simulation(count=1), **job)
    memory = WORKSPACES + NCCL_BYTES + int(room * (counts_of(calm)["peak"] - WORKSPACES))
    faults.arm("one", "backward", 2)
    run = project.train(options=with_faults(faults, count=1, memory=memory, nccl_memory=NCCL_BYTES), **job)
    assert_cost(run, calm)
    assert faults.have_fired()
    assert any(counts_of(run, rank)["parked"] for rank in range(3)) == parks


# NCCL's calls


@pytest.mark.parametrize("stage", [1, 2])
def test_a_step_makes_two_nccl_launches_for_each_bucket_and_one_for_the_mirrors(project, stage):
    def launches(steps):
        job = JOB | {
            "trainer__max_steps": steps,
            "trainer__micro_batch_size": 6,
            "trainer__zero_stage": stage,
        }
        return counts_of(project.train(options=over_simulation(count=1), **job))["nccl"]

    assert launches(2) - launches(1) == 2 * 3 + 1


def test_a_regroup_makes_two_nccl_launches(project, faults):
    faults.arm("one", "validation")
    calm = project.train(options=over_simulation(count=1), **JOB)
    run = project.train(options=with_faults(faults, count=1), **JOB)
    assert max(counts_of(run, rank)["nccl"] for rank in range(3)) == counts_of(calm)["nccl"] + 2
