"""Uneven inputs."""

import check
import numpy as np
import pytest
from harness import BACKENDS, JOIN_CASES, TROUPE, example


@pytest.mark.matrix(pairs=True)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("case", JOIN_CASES, ids=lambda case: case.name)
def test_reference_case(case, stage, backend):
    settings = [f"trainer.zero_stage={stage}", f"backend={backend}"]
    assert check.run_case(str(TROUPE), case, settings) <= check.UPDATE_TOLERANCE


def lanes(project, counts=(0, 9, 16)):
    """With two samples to a lane's batch, these have 0, 5 and 8 batches."""
    ends = np.cumsum(counts)
    sources = [
        project.source(f"lane-{end}-{count}-", project.x[end - count : end], project.y[end - count : end])
        for count, end in zip(counts, ends, strict=True)
    ]
    return {
        "workers": len(counts),
        "data__train": sources,
        "data__shard": "by_file",
        "schedule__name": "linear",
        "trainer__batch_size": 2 * len(counts),
    }


@pytest.mark.parametrize("stage", [1, 2])
def test_a_worker_with_no_samples_still_updates_its_shard(project, stage):
    sharded = project.train(trainer__zero_stage=stage, **lanes(project))
    assert sharded.column("samples") == [4, 4, 4, 4, 3, 2, 2, 2] * 2
    replicated = project.train(trainer__zero_stage=0, **lanes(project))
    for name, values in replicated.weights().items():
        np.testing.assert_allclose(sharded.weights()[name], values, atol=1e-6)


def test_a_window_that_is_half_filled_counts(project):
    whole, accumulated = (
        project.train(**lanes(project)),
        project.train(trainer__micro_batch_size=1, **lanes(project)),
    )
    assert accumulated.column("samples") == whole.column("samples")
    assert accumulated.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_early_termination_fails_all_at_one_step_and_names_the_rank(project, backend):
    job = lanes(project, (16, 9, 16))
    run = project.start(backend=backend, join__throw_on_early_termination=True, **job).finish(1)
    assert "step 6: rank 1 ran out of data before the others" in run.events()[-1]["error"]
    assert run.column("step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_several_joinables_at_once(project, backend):
    run = project.train(backend=backend, callbacks=[example("count_inputs")] * 3, **lanes(project))
    assert run.metric("inputs") == [(8, 25)] * 3 + [(16, 25)] * 3
    assert {rank for _, rank in run.metric("last_joiner")} == {2}


def test_lanes_keep_their_positions_when_a_worker_is_lost(project, faults):
    job = {**lanes(project), "callbacks": [example("count_inputs")]}
    faults.arm("one", "backward", 3)
    run = project.train(options=faults.options, **{**job, "workers": {"min": 2, "max": 3}})
    reference = project.train(**job)
    assert faults.have_fired() and not run.events("rollback")
    assert run.column("samples") == reference.column("samples")
    assert run.column("loss") == pytest.approx(reference.column("loss"), rel=1e-5)
    assert run.metric("inputs") == reference.metric("inputs")
