"""A worker that is stuck is evicted, with its stack. One that is only slow is not."""

import re

import pytest
from harness import ENDLESS, SANITIZED, defective, probe, wait_until

STALL = 2 if SANITIZED else 0.5  # seconds
JOB = {**ENDLESS, "workers": {"min": 2, "max": 3}, "callbacks": [defective()]}
IMPATIENT = {**JOB, "recovery__stall_timeout": f"{STALL}s"}


def logs(job):
    return "".join(job.log(rank) for rank in range(3))


def seconds_stuck(job):
    found = (re.search(r"for (\d+)s", worker.get("stuck", "")) for worker in job.status()["workers"])
    return max((int(match[1]) for match in found if match), default=0)


@pytest.mark.parametrize(
    ("defect", "reason", "function"),
    [
        ("hang", f"was stuck for {STALL}s", "wait_for_a_lock"),
        ("spin", f"kept the others waiting for {6 * STALL:g}s", "start_batch"),
    ],
)
def test_a_stuck_worker_is_evicted_with_its_stack(cluster, defect, reason, function):
    cluster.add_machines("abc")
    job = cluster.submit(**IMPATIENT).trains_on("abc")
    stuck = job.workers()[job.nodes().index("b")]
    cluster.set_defect("b", defect)
    assert reason in job.await_avoiding("b")["reason"]

    wait_until(lambda: stuck not in cluster.nodes["b"].processes(), "it is gone")
    job.until(lambda: " in troupe" in logs(job) and "main in" in logs(job), "its stack is logged")
    assert f"{function} in defect.so" in logs(job) or defect == "spin" and "take_once in" in logs(job)
    assert stuck not in job.trains_on("abc").workers() and job.column("node", "avoid") == ["b"]
    job.stop_with_no_step_lost()


def test_a_job_that_is_cancelled_while_a_worker_is_stuck_still_takes_a_checkpoint(cluster):
    cluster.add_machines("abc")
    job = cluster.submit(**JOB, recovery={"timeout": "4s", "stop_timeout": "10s"}).trains_on("abc")
    cluster.set_defect("b", "hang")
    job.until(lambda: seconds_stuck(job) >= 4, "it is stuck")
    job.stop_with_no_step_lost()
    assert job.checkpoints() == [job.step()] and job.column("node", "avoid") == ["b"]


def test_a_lone_worker_that_is_always_stuck_fails_the_job(project):
    hangs = probe(hook="on_train_batch_start", step=2, action="hang")
    recovery = {"stall_timeout": "200ms", "max_restarts": 1}
    stderr = project.start(workers=1, callbacks=[hangs], recovery=recovery).finish(1).stderr
    assert "rank 0 was stuck for 1.2s (recovery.stall_timeout); that is failure 2 in a row" in stderr
    assert " in probe.so" in stderr


def test_a_worker_that_saves_for_longer_than_a_busy_one_may_compute_stays(cluster):
    cluster.add_machines("abc")
    job = cluster.submit(**IMPATIENT).trains_on("abc")
    saver = job.nodes()[0]
    cluster.set_defect(saver, "save")
    job.until(lambda: seconds_stuck(job) > 8 * STALL, "it has saved for a long time")
    (cluster.machine(saver) / "saved").touch()
    job.trains()
    assert len(job.events("membership")) == 1
    job.stop_with_no_step_lost()


def test_a_job_starts_without_a_worker_that_hangs_as_it_opens_its_data(cluster, project):
    cluster.add_machines("ab")
    cluster.add_machine("c", env={"TROUPE_FAULTS": str(cluster.machine("c"))})
    (cluster.machine("c") / "one.prepare.any").write_text("hang")
    job = cluster.submit(**IMPATIENT)
    job.until(lambda: job.events("step"), "it trains")
    assert sorted(job.events("membership")[0]["workers"][rank]["node"] for rank in (0, 1)) == ["a", "b"]
    assert "was stuck" in job.await_avoiding("c")["reason"]
    job.trains_on("abc").stop_with_no_step_lost()


def test_a_straggler_is_replaced_only_if_a_key_asks_for_that(cluster):
    cluster.set_defect("b", "slow")
    cluster.add_machines("abc")
    job = cluster.submit(**IMPATIENT).trains_on("abc")
    job.trains(int(60 * STALL))
    assert not job.events("avoid")
    job.stop_with_no_step_lost()

    settings = {"workers": 3, "recovery__straggler_ratio": 3, "recovery__stall_timeout": "2s"}
    job = cluster.submit(**{**JOB, **settings}).trains_on("abc")
    cluster.add_machine("d")
    job.trains_on("acd")
    assert "on node b was over 3 times as slow" in job.last("membership")["reason"]
    job.stop_with_no_step_lost()
