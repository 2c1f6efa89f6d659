"""`time_limit`, `resources.memory` and fractions of a GPU."""

import contextlib
import signal
import sqlite3
import sys
import time

from calls import message
from harness import ENDLESS, until_exists, wait_until

# Forked children share the pages of the first 100 MiB.
HOG = """
import os, sys, time
shared = bytearray(b"x") * (100 << 20)
children = [os.fork() or (time.sleep(0.6), os._exit(0)) for _ in range(3)]
[os.waitpid(child, 0) for child in children]
print("within", flush=True)
more = bytearray(b"x") * (200 << 20)
time.sleep(600)
"""


def add_running_time(cluster, seconds):
    """As if its one job had run for so long before its present start."""
    with contextlib.closing(sqlite3.connect(cluster.state / "troupe.db")) as database, database:
        progress = message("StoredJob").FromString(
            database.execute("SELECT progress FROM progress").fetchone()[0]
        )
        progress.ran_for += seconds
        database.execute("UPDATE progress SET progress = ?", [progress.SerializeToString()])


def test_a_time_limit_ends_in_a_checkpoint_that_a_rerun_goes_on_from(cluster):
    cluster.add_node("a", 2)
    job = cluster.submit(time_limit="1h", **ENDLESS)
    job.trains()
    cluster.kill_scheduler()
    add_running_time(cluster, 3600)
    cluster.start_scheduler()
    status = job.finish(1).status()
    assert (status["state"], status["error"]) == ("cancelled", "it reached its time_limit of 1h")
    assert job.checkpoints() == [job.step()]

    rest = cluster.rerun(job.id, "--resume", job.id, trainer__max_steps=job.step() + 2)
    assert rest.finish().column("step") == [job.step() + 1, job.step() + 2]


def test_a_job_that_finished_while_the_scheduler_was_away_has_succeeded(cluster):
    node, go = cluster.add_node("a"), cluster.home / "go"
    job = cluster.submit_script(1, f"echo up; {until_exists(go)}", time_limit="1h")
    job.await_log("up")
    cluster.kill_scheduler()
    go.touch()
    wait_until(lambda: len(node.processes()) == 1, "it has finished")
    add_running_time(cluster, 3600)
    node.process.send_signal(signal.SIGSTOP)
    cluster.start_scheduler()
    wait_until(lambda: job.status()["workers"] and time.time() > job.status()["started"] + 1, "it has ticked")
    node.process.send_signal(signal.SIGCONT)
    job.finish()


def test_a_job_cannot_stay_by_ignoring_the_signal(cluster):
    ann, stubborn = cluster.add_owner("ann"), "trap '' TERM; echo up; exec sleep 600"
    cluster.add_node("a", 1, "--no-isolation")
    job = ann.submit_script(1, stubborn, recovery__stop_timeout="24h")
    job.await_log("up")
    cluster.troupe("cancel", job.id)
    cluster.troupe("cancel", job.id, "--force")
    job.finish(1)
    assert "such as 500ms" in cluster.troupe("owner", "ann", "time_limit=90", status=2).stderr
    cluster.troupe("owner", "ann", "time_limit=90m")
    assert "stop_timeout: may be at most 10m" in ann.troupe("rerun", job.id, status=2).stderr


def test_the_time_in_the_queue_does_not_count_and_an_owner_has_a_default(cluster):
    ann = cluster.add_owner("ann")
    cluster.troupe("owner", "ann", "time_limit=200ms")
    jobs = [ann.submit_script(1, "exec sleep 600") for _ in range(2)]
    cluster.add_node("a", 1, "--no-isolation")
    for status in (job.finish(1).status() for job in jobs):
        assert status["error"] == "it reached its time_limit of 0.2s"
        assert status["ended"] - status["started"] >= 0.2


def test_memory_is_reserved_and_a_worker_that_is_over_it_is_killed(cluster):
    cluster.add_node("a", 2, "--memory", "300M")
    job = cluster.submit_command(1, [sys.executable, "-c", HOG], resources__memory="200M")
    waiting = cluster.submit_script(1, "true", resources__memory="101MiB")
    status = job.finish(1).status()
    assert "over its resources.memory of 200.0 MiB" in status["error"] and job.log(0) == "within\n"
    assert waiting.finish().status()["started"] > status["failure"]["time"]
    forgotten_unit = cluster.troupe("submit", "job.yaml", "--set=resources.memory=16", status=2)
    assert "resources.memory: expected a size from 1M" in forgotten_unit.stderr


def test_jobs_share_a_gpu_by_fractions(cluster):
    cluster.add_node("a", 8, "--gpus", "4,7")
    script = "echo $CUDA_VISIBLE_DEVICES; exec sleep 600"
    jobs = [cluster.submit_script(1, script, resources__gpus=share) for share in (0.5, 1, 0.25, 0.5)]
    logs = [wait_until(lambda job=job: job.log(0), "it runs") for job in jobs[:3]]
    assert logs == ["4\n", "7\n", "4\n"] and "0.5 of a GPU" in jobs[3].status()["reason"]
    assert cluster.node_info("a")["free_gpu_share"] == 0.25
    said = cluster.troupe("submit", "-n", 1, "--set=resources.gpus=1.5", "--", "true", status=2).stderr
    assert "or a fraction such as 0.25, found '1.5'" in said
