"""The scheduler goes on deciding and answering while one of its I/O threads is held at a fault point."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import EXACT, SANITIZED, assert_same_training, contents, slow_disk, wait_until

TIMEOUT = "6s" if SANITIZED else "2s"


def hold(cluster, point):
    cluster.faults.arm("all", point)


def await_held(cluster):
    cluster.faults.await_holding(cluster.scheduler.process.pid)


def release(cluster, point):
    cluster.faults.disarm("all", point)


def restart_with_slow_disk(cluster, folder):
    cluster.stop_scheduler()
    cluster.start_scheduler(env=slow_disk(cluster.state / folder))


def outlast_the_timeout(cluster):
    """Returns once the scheduler has evicted another job's worker for a silence of TIMEOUT."""
    recovery = {"timeout": TIMEOUT, "max_restarts": 0}
    job = cluster.submit(
        workers=1, recovery=recovery, trainer__max_epochs=10**9, checkpoint__every_steps=10**9
    )
    wait_until(lambda: job.events("membership"), "the other job trains")
    os.kill(job.workers()[0], signal.SIGSTOP)
    assert "was silent" in job.finish(1).status()["error"]


def resident_bytes(cluster):
    status = Path(f"/proc/{cluster.scheduler.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) << 10


def test_a_held_checkpoint_delays_only_the_reports_behind_it(cluster, undisturbed):
    cluster.add_node("a", 3)
    hold(cluster, "checkpoint-manifest")
    job = cluster.submit(**EXACT, recovery__timeout=TIMEOUT)
    await_held(cluster)
    events = job.events()

    other = cluster.submit_script(1, "echo small >file").finish()
    assert contents(other.fetch() / "files") == {"file": "small\n"}
    outlast_the_timeout(cluster)
    assert job.status()["state"] == "running" and job.events() == events and not job.checkpoints()

    release(cluster, "checkpoint-manifest")
    assert_same_training(job.finish(), undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12] and len(job.events("membership")) == 1


def test_a_last_checkpoint_does_not_stall_by_waiting_for_the_scheduler(cluster):
    cluster.add_node("a", 2)
    recovery = {"stop_timeout": TIMEOUT}
    job = cluster.submit(
        workers=1, recovery=recovery, trainer__max_epochs=10**9, checkpoint__every_steps=10**9
    )
    wait_until(lambda: job.events("step"), "it trains")
    hold(cluster, "checkpoint-manifest")
    cluster.troupe("cancel", job.id)
    await_held(cluster)

    outlast_the_timeout(cluster)
    assert [worker["state"] for worker in job.status()["workers"]] == ["stopping"]
    release(cluster, "checkpoint-manifest")
    assert job.finish(1).checkpoints() == job.column("step")[-1:]


def test_a_job_ends_behind_its_writes_but_frees_its_resources_at_once(cluster):
    cluster.add_node("a")
    hold(cluster, "checkpoint-manifest")
    job = cluster.submit(**EXACT, workers=1, recovery__max_restarts=0)
    await_held(cluster)
    os.kill(job.workers()[0], signal.SIGKILL)

    cluster.submit_script(1, "true").finish()
    assert job.status()["state"] == "running" and not job.events("end")
    assert [each["state"] for each in cluster.json("jobs")] == ["running", "succeeded"]

    release(cluster, "checkpoint-manifest")
    assert job.finish(1).checkpoints() and job.events()[-1]["event"] == "end"


@pytest.mark.parametrize("is_stopped", [False, True])
def test_what_an_ended_job_had_sent_is_kept_and_counted(cluster, is_stopped):
    cluster.add_node("a", 2)
    hold(cluster, "checkpoint-manifest")
    cluster.faults.hold(11)
    job = cluster.submit(**EXACT, workers=1, recovery__max_restarts=0)
    await_held(cluster)
    (worker,) = job.workers()
    cluster.faults.await_holding(worker)
    outlast_the_timeout(cluster)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not job.status()["workers"], "the scheduler knows")
    if is_stopped:
        cluster.scheduler.process.terminate()
    release(cluster, "checkpoint-manifest")
    if is_stopped:
        cluster.scheduler.finish()
        cluster.start_scheduler()

    assert job.finish(1).checkpoints() == [4, 8]
    assert job.status()["step"] == job.column("step")[-1] == 10


def test_a_write_that_fails_after_the_jobs_end_is_in_its_error(cluster):
    cluster.add_node("a")
    job = cluster.submit(workers=1, trainer__max_epochs=10**9, checkpoint__every_steps=10**9)
    wait_until(lambda: job.events("step"), "it trains")
    hold(cluster, "checkpoint-manifest")
    cluster.troupe("cancel", job.id)
    await_held(cluster)
    os.kill(job.workers()[0], signal.SIGKILL)
    wait_until(lambda: not job.status()["workers"], "the scheduler knows")
    for draft in (job.out / "checkpoints").iterdir():
        shutil.rmtree(draft)

    release(cluster, "checkpoint-manifest")
    assert re.match(r"cancelled by .*; write .*: No such file", job.finish(1).status()["error"])


def test_a_job_whose_end_is_not_stored_yet_ends_after_a_restart(cluster):
    cluster.add_node("a")
    hold(cluster, "finalize")
    job = cluster.submit_script(1, f"echo ran | tee -a {cluster.home}/runs >file; exit 3")
    await_held(cluster)
    cluster.kill_scheduler()
    release(cluster, "finalize")

    cluster.start_scheduler()
    assert job.finish(1).status()["exit_code"] == 3 and job.column("state", "end") == ["failed"]
    assert contents(job.out / "files") == {"file": "ran\n"} and (cluster.home / "runs").read_text() == "ran\n"


def test_the_receipt_for_cancelling_a_queued_job_follows_its_end(cluster):
    job = cluster.submit_script(1, "true")
    hold(cluster, "finalize")
    cancel = cluster.start("cancel", job.id)
    await_held(cluster)
    assert job.status()["state"] == "queued" and cancel.process.poll() is None

    release(cluster, "finalize")
    cancel.finish()
    assert job.status()["state"] == "cancelled"


def test_a_held_upload_does_not_hold_up_a_small_one(cluster, project):
    restart_with_slow_disk(cluster, "uploads")
    cluster.add_node("a")
    hold(cluster, "large-write")
    large = project.folder / "large"
    large.write_bytes(os.urandom(8 << 20))
    submit = cluster.start("submit", "-n", 1, "--", "wc", "-c", "large")
    await_held(cluster)

    aside = large.rename(cluster.home / "large")
    assert cluster.submit_script(1, "head -n 1 job.yaml").finish().log(0) == "name: small\n"
    assert submit.process.poll() is None
    aside.rename(large)

    release(cluster, "large-write")
    id = submit.finish().stdout.strip()
    cluster.troupe("wait", id)
    assert f"{8 << 20} large" in cluster.troupe("logs", id).stdout


def test_a_job_that_inherits_files_is_overtaken_by_a_later_one(cluster):
    cluster.add_node("a", 2)
    first = cluster.submit().finish()
    restart_with_slow_disk(cluster, "jobs/2")
    hold(cluster, "write")
    submit = cluster.start("submit", "job.yaml", "--resume", first.id, "--set=trainer.max_epochs=3")
    await_held(cluster)

    assert cluster.submit_script(1, "true").finish().id == "3"
    release(cluster, "write")
    assert submit.finish().stdout == "2\n"
    cluster.troupe("wait", "2")


@pytest.mark.skipif(SANITIZED, reason="a sanitizer keeps freed memory")
def test_a_workers_backlog_does_not_fill_the_schedulers_memory(cluster):
    """The worker sends a 64 MB checkpoint all at once, as it was written while the scheduler was away."""
    cluster.add_node("a", 2)
    cluster.faults.hold(2)
    job = cluster.submit(
        workers=1, model__sizes=[4, 2300, 2300, 3], trainer__max_steps=4, recovery__timeout=TIMEOUT
    )
    (worker,) = cluster.faults.await_held(job, 2)
    usual = resident_bytes(cluster)
    cluster.kill_scheduler()
    hold(cluster, "checkpoint-state")
    (cluster.faults.folder / f"{worker}.held").unlink()  # so that the next one is of the next point
    cluster.faults.release(2)
    cluster.faults.await_holding(worker)

    hold(cluster, "large-write")
    cluster.start_scheduler(env=slow_disk(job.out / "checkpoints"))
    release(cluster, "checkpoint-state")
    await_held(cluster)
    outlast_the_timeout(cluster)
    assert resident_bytes(cluster) < usual + (48 << 20)

    release(cluster, "large-write")
    assert job.finish().checkpoints() == [4] and job.workers() == [worker]


@pytest.mark.skipif(SANITIZED, reason="it moves too much for a sanitizer")
def test_the_scheduler_stops_while_its_workers_streams_are_paused(cluster):
    cluster.add_node("a", 3)
    cluster.faults.hold(2)
    job = cluster.submit(workers=2, model__sizes=[4, 2600, 2600, 3], trainer__max_steps=4)
    workers = cluster.faults.await_held(job, 2)
    cluster.kill_scheduler()
    for worker in workers:
        cluster.faults.arm(worker, "checkpoint-state", action="pass")
    cluster.faults.release(2)
    wait_until(cluster.faults.have_fired, "each has a checkpoint of 40 MB to send")

    hold(cluster, "large-write")
    cluster.start_scheduler(env=slow_disk(job.out / "checkpoints", 20e6))
    await_held(cluster)
    outlast_the_timeout(cluster)
    cluster.scheduler.process.terminate()
    release(cluster, "large-write")
    cluster.scheduler.finish()

    cluster.start_scheduler()
    job.finish()
