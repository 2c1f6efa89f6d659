"""A worker dies just after a vote, which one survivor has passed and another has missed."""

import os

import pytest
from harness import EXACT, assert_same_training, example, probe

STRIDE = 1 if os.environ.get("TROUPE_TEST_ALL") else 7
REGROUP_HOOKS = ("on_membership_change", "on_save_checkpoint")

# With no callbacks, most stages have no vote, so the survivors are also several stages apart.
CALLBACKS = {
    "none": [],
    "every hook": [probe(trace=True), example("count_inputs"), "csv_logger"],
    "rates": [probe(hook="on_after_backward", rank=0, action="rate")],
}


def hooks_of(run, rank):
    return [line for line in run.log(rank).splitlines() if not line.startswith(REGROUP_HOOKS)]


def start(project, faults, job):
    for path in faults.folder.iterdir():
        path.unlink()
    faults.hold(1)
    run = project.start(options=faults.options, **job)
    return run, faults.await_held(run, 1)


def train_calmly(project, faults, job):
    """Returns the run, and the numbers of its votes from the first step on."""
    run, pids = start(project, faults, job)
    for number in range(200):
        faults.arm(pids[0], f"tally-{number}", action="pass")
    faults.release(1)
    run.finish()

    numbers = [n for n in range(200) if (faults.folder / f"{pids[0]}.tally-{n}.any.fired").exists()]
    assert 12 < len(numbers) < 190
    return run, numbers


@pytest.mark.parametrize("workers", [4, {"min": 2, "max": 4}], ids=["fixed", "elastic"])
@pytest.mark.parametrize("callbacks", CALLBACKS)
def test_no_step_is_lost_and_no_hook_fires_twice(project, faults, callbacks, workers):
    job = {**EXACT, "workers": workers, "recovery__mirrors": 1, "callbacks": CALLBACKS[callbacks]}
    job |= {"trainer__max_epochs": 2, "trainer__log_every": 1, "backend": "shm"}
    calm, numbers = train_calmly(project, faults, job)

    # After the last vote the job is over for those who have passed it.
    for number in numbers[isinstance(workers, int) : -1 : STRIDE]:
        run, pids = start(project, faults, job)
        faults.arm(pids[number % 2], f"tally-{number}", action="miss")
        faults.arm(pids[3], f"tally-{number}")
        faults.release(1)

        assert_same_training(run.finish(), calm)
        assert len(run.events("membership")) > 1 and not run.events("rollback"), number
        assert run.column("value", "metric") == calm.column("value", "metric"), number
        assert run.checkpoints()[-1] == calm.checkpoints()[-1], number
        assert hooks_of(run, 0) == hooks_of(run, 1) == hooks_of(calm, 0), number
