"""A cluster's commands, its trust and its durability."""

import hashlib
import json
import os
import resource
import shutil
import signal
import socket
import sqlite3
import ssl
import stat
from pathlib import Path

import pytest
import yaml
from clusters import Cluster, Job
from harness import BUILD, EXACT, ROOT, SANITIZED, assert_same_training, until_exists, wait_until

STUBBORN = "(trap '' TERM; exec setsid sleep 600) & echo up; trap '' TERM; exec sleep 600"


def sleepers(node):
    return [pid for pid, command in node.processes().items() if command[0] == "sleep"]


def test_a_job_travels_with_its_files_and_comes_back(cluster, project):
    cluster.add_nodes("ab")
    shutil.copy(BUILD / "tests/plugins/probe.so", project.folder)
    flags = ["--set", "callbacks=[{plugin: ./probe.so, trace: true}, csv_logger]"]
    submitted = cluster.troupe("submit", "job.yaml", "--wait", *flags)
    id = submitted.stdout.removesuffix("\n")
    assert "step 8/8" in submitted.stderr

    local, out = project.train(*flags, backend="gloo"), project.folder / "fetched"
    fetched = cluster.troupe("fetch", id, "--out", out, out=out)
    assert {p.relative_to(out) for p in out.rglob("*") if ".troupe" not in p.parts} == {
        p.relative_to(local.out) for p in local.out.rglob("*")
    }
    assert fetched.model_bytes() == local.model_bytes()
    assert [worker["node"] for worker in fetched.events("membership")[0]["workers"]] == ["a", "b"]
    assert cluster.troupe("events", id).stdout == (out / "events.jsonl").read_text()
    assert cluster.troupe("logs", id, "--rank", 1).stdout == local.log(1)
    assert "[rank 0] teardown 1 8\n" in cluster.troupe("logs", id, "--follow").stdout
    assert [(job["id"], job["state"]) for job in cluster.json("jobs")] == [(id, "succeeded")]
    assert "already holds" in cluster.troupe("fetch", id, "--out", local.out, status=2).stderr


def digest_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_uploads_are_kept_by_content_and_swept_when_old(cluster, project):
    cluster.add_node("a", 2, "--work", cluster.home / "work")
    cluster.submit().finish()
    uploads = {
        path: path.stat().st_ino
        for folder in ("state/uploads", "work/cache")
        for path in (cluster.home / folder).iterdir()
    }
    cluster.submit(data__val=project.source("same-", project.x, project.y)).finish()
    assert {path: path.stat().st_ino for path in uploads} == uploads and len(uploads) == 8
    assert len(list((cluster.state / "uploads").iterdir())) == 4

    old, needed = (cluster.state / "uploads" / digest_of(project.folder / n) for n in ("val-x.npy", "x.npy"))
    cluster.troupe("remove", 1)  # the second job can still be run again
    for upload in old, needed:
        os.utime(upload, (0, 0))
    cluster.kill_scheduler()
    cluster.start_scheduler()
    wait_until(lambda: not old.exists(), "the old upload is gone")
    assert len(list((cluster.state / "uploads").iterdir())) == 3 and needed.exists()


def test_a_path_above_the_jobs_folder_stays_inside_it_on_the_node(cluster, project):
    cluster.add_node("a", 2, "--work", cluster.home / "work")
    (project.folder / "inner").mkdir()
    (project.folder / "inner/job.yaml").write_text(
        project.JOB.replace("x: ", "x: ../").replace("y: ", "y: ../")
    )
    cluster.submit(job="inner/job.yaml").finish()
    assert not list((cluster.home / "work").rglob("*.npy"))


def test_what_is_wrong_with_a_job_is_found_before_it_is_queued_or_else_on_the_node(cluster):
    cluster.add_node("a", 2)
    assert (
        "callbacks.0.plugin"
        in cluster.troupe("submit", "job.yaml", "--set=callbacks=[./x.npy]", status=2).stderr
    )
    assert cluster.json("jobs") == []
    job = cluster.submit(data__train__x="/only/on/nodes.npy").finish(1)
    assert "data.train.x: /only/on/nodes.npy" in job.status()["error"]
    assert "there is no job 77" in cluster.troupe("status", 77, status=1).stderr


def test_status_says_why_a_job_waits(cluster):
    cluster.add_node("a", 2, "--label", "zone=x")
    job = cluster.submit(labels={"zone": "y"})
    assert job.status()["state"] == "queued"
    assert "the labels zone=y, and even with nothing running" in cluster.troupe("status", job.id).stdout
    cluster.add_node("b", 2, "--label", "zone=y")
    assert {worker["node"] for worker in job.finish().events("membership")[0]["workers"]} == {"b"}


def test_a_command_gets_torchruns_environment(cluster):
    cluster.add_nodes("ab", 2)
    job = cluster.submit_script(3, "env", env={"GREETING": "a b"}).finish()
    found = [
        dict(line.split("=", 1) for line in job.log(rank).splitlines() if "=" in line) for rank in range(3)
    ]
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"]
    assert ["".join(env[name] for name in names) for env in found] == ["00023", "11023", "20113"]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"], env["TORCHELASTIC_RUN_ID"]) for env in found}) == 1
    assert (found[2]["GREETING"], found[2]["TORCHELASTIC_USE_AGENT_STORE"]) == ("a b", "False")
    assert yaml.safe_load(cluster.file.read_text())["token"] not in job.log(0)
    assert job.status()["exit_code"] == 0


@pytest.mark.parametrize("gpus", ["2,0", "GPU-aa,GPU-bb", "MIG-aa,MIG-bb"])
def test_jobs_get_gpus_of_their_own(cluster, gpus):
    cluster.add_node("a", 3, "--gpus", gpus)
    script = 'echo "[$CUDA_VISIBLE_DEVICES]"; exec sleep 600'
    jobs = [cluster.submit_script(1, script, resources__gpus=count) for count in (1, 0, 1)]
    first, second = gpus.split(",")
    assert [wait_until(lambda job=job: job.log(0), "it runs") for job in jobs] == [
        f"[{first}]\n",
        "[]\n",
        f"[{second}]\n",
    ]


def test_a_commands_folder_goes_with_it_and_what_it_writes_comes_back(cluster, project):
    cluster.add_nodes("ab")
    script = project.folder / "tools/go.sh"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\nls -A; mkdir made; wc -c <x.npy >made/$RANK; echo changed >job.yaml")
    script.chmod(0o755)
    shutil.copy(cluster.file, project.folder / "lab.yaml")
    job = cluster.submit_script(2, "tools/go.sh").finish()
    assert "x.npy" in job.log(1) and "lab.yaml" not in job.log(1)
    assert {path.name for path in (job.out / "files").rglob("*")} == {"made", "0", "1", "job.yaml"}
    assert int((job.out / "files/made/1").read_text()) == (project.folder / "x.npy").stat().st_size
    assert cluster.submit_script(1, "cat job.yaml").finish().log(0) == project.JOB


def test_one_ranks_failure_stops_the_gang_and_is_the_cause(cluster):
    cluster.add_nodes("ab")
    status = cluster.submit_script(2, "[ $RANK = 0 ] && exec sleep 600; exit 7").finish(1).status()
    assert (status["exit_code"], status["restarts"]) == (7, 0)
    assert status["error"].startswith("rank 1 (pid")

    script = "[ $TORCHELASTIC_RESTART_COUNT = 2 ]"
    job = cluster.submit_script(1, script, recovery__max_restarts=2).finish()
    assert job.status()["restarts"] == 2


def test_run_passes_a_commands_output_through(project):
    run = project.command(
        "run", "-n", 2, "--", "sh", "-c", "echo out $RANK; echo err $RANK >&2; ls x.npy"
    ).finish()
    assert sorted(run.stdout.splitlines()) == ["out 0", "out 1", "x.npy", "x.npy"]
    assert sorted(run.stderr.splitlines()) == ["err 0", "err 1"]
    assert "start no-such: No such file" in project.command("run", "-n", 1, "--", "no-such").finish(1).stderr


@pytest.mark.parametrize("how", ["cancel", "kill the worker", "kill the agent"])
def test_a_child_that_ignores_sigterm_is_gone_before_its_slot_is_reused(cluster, how):
    node = cluster.add_node("a")
    job = cluster.submit_script(1, STUBBORN, recovery__stop_timeout="1s")
    pids = wait_until(lambda: len(found := sleepers(node)) == 2 and found, "both sleep")
    after = cluster.submit_script(1, " && ".join(f"[ ! -e /proc/{pid}/cwd ]" for pid in pids))
    if how == "cancel":
        cluster.troupe("cancel", job.id)
    elif how == "kill the worker":
        os.kill(job.status()["workers"][0]["pid"], signal.SIGKILL)
    else:
        node.process.kill()
        wait_until(lambda: not node.processes(), "every process is gone")
        cluster.add_node("a")
    after.finish()
    assert job.finish(1).status()["state"] == ("cancelled" if how == "cancel" else "failed")


def test_a_second_node_of_one_name_is_refused(cluster):
    cluster.add_node("no-such-host.invalid", 2)
    refusal = cluster.troupe("node", "--name", "no-such-host.invalid", status=1).stderr
    assert "already has a node named 'no-such-host.invalid'" in refusal
    cluster.submit(backend="gloo").finish()
    assert (
        "in use by another scheduler"
        in cluster.troupe("scheduler", "--state", cluster.state, status=2).stderr
    )


def test_eight_jobs_at_once_on_one_node_never_mix(cluster, project):
    jobs = [cluster.submit(trainer__seed=seed % 4, backend=["shm", "gloo"][seed // 4]) for seed in range(8)]
    cluster.add_node("a", 16)
    expected = [project.train(trainer__seed=seed).model_bytes() for seed in range(4)]
    assert [job.finish().model_bytes() for job in jobs] == expected * 2


def test_jobs_go_on_while_the_scheduler_is_dead(cluster, undisturbed):
    cluster.add_node("a", 3)
    ended = cluster.submit_script(1, "true").finish()
    cluster.faults.hold(3, 11)
    gate = cluster.home / "gate"
    training = cluster.submit(**EXACT)
    command = cluster.submit_script(1, f"echo before; {until_exists(gate)}; echo meanwhile; exit 3")
    queued = cluster.submit_script(3, "true")
    pids = cluster.faults.await_held(training, 3)
    subscriber = cluster.start("events", training.id, "--follow")
    wait_until(lambda: subscriber.stdout and command.log(0), "it follows")
    rank = command.status()["workers"][0]["pid"]
    before = cluster.file.read_text()

    cluster.kill_scheduler()
    assert "cannot reach the scheduler" in cluster.troupe("jobs", status=1).stderr
    gate.touch()
    cluster.faults.release(3)
    wait_until(lambda: not Path(f"/proc/{rank}").exists(), "the command has ended")
    cluster.start_scheduler()
    assert cluster.file.read_text() == before
    assert cluster.faults.await_held(training, 11) == pids
    cluster.faults.release(11)

    assert_same_training(training.finish(), undisturbed)
    assert len(training.events("membership")) == 1
    assert subscriber.finish().stdout == (training.out / "events.jsonl").read_text()
    assert command.finish(1).status()["exit_code"] == 3 and command.log(0) == "before\nmeanwhile\n"
    assert queued.finish().status()["state"] == ended.status()["state"] == "succeeded"


def test_what_cannot_be_stored_is_not_acknowledged(project):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    cluster = Cluster(project).start_scheduler(preexec_fn=limit)
    acknowledged = []
    while (run := cluster.start("submit", "job.yaml")).process.wait() == 0:
        acknowledged.append(run.stdout.strip())
    assert f"{cluster.state}/troupe.db" in run.finish(1).stderr and run.stdout == ""
    cluster.kill_scheduler()
    assert [job["id"] for job in cluster.start_scheduler().json("jobs")] == acknowledged != []
    cluster.shut_down()


def test_a_later_schema_is_refused(cluster):
    cluster.kill_scheduler()
    with sqlite3.connect(cluster.state / "troupe.db") as database:
        database.execute("PRAGMA user_version = 3")
    assert "schema version 3" in cluster.troupe("scheduler", "--state", cluster.state, status=2).stderr


def test_every_call_needs_the_token_and_the_certificate(cluster, project):
    node = cluster.add_node("a", 2)
    contact = yaml.safe_load(cluster.file.read_text())
    assert {
        stat.S_IMODE(path.stat().st_mode) for path in [cluster.file, *cluster.state.glob("troupe.db*")]
    } == {0o600}

    other = cluster.start("scheduler", "--state", cluster.home / "other")
    wait_until(lambda: "listens" in other.stderr, "another listens")
    strange = yaml.safe_load((cluster.home / "other/cluster.yaml").read_text())
    for key, why in [
        ("token", "the token is missing or wrong"),
        ("certificate", "does not have the certificate"),
    ]:
        (cluster.home / "wrong.yaml").write_text(yaml.safe_dump({**contact, key: strange[key]}))
        for command in (
            ["jobs"],
            ["submit", "job.yaml"],
            ["cancel", 1],
            ["fetch", 1, "--out", "x"],
            ["node"],
        ):
            assert why in cluster.troupe(*command, "--cluster", cluster.home / "wrong.yaml", status=1).stderr

    host, port = contact["address"].split(":")
    context = ssl.create_default_context(cadata=contact["certificate"])
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname="troupe") as connection:
        assert connection.version() in ("TLSv1.2", "TLSv1.3")

    cluster.faults.hold(2)
    job = cluster.submit()
    cluster.faults.await_held(job, 2)
    assert contact["token"] not in json.dumps(node.processes())
    cluster.faults.release(2)
    said = [path.read_bytes() for path in job.finish().out.rglob("*") if path.is_file()]
    assert not any(
        contact["token"].encode() in text
        for text in [*said, (node.stderr + cluster.scheduler.stderr).encode()]
    )


@pytest.mark.skipif(SANITIZED, reason="sanitizers multiply time and memory")
@pytest.mark.slow
def test_fifty_nodes_and_a_thousand_short_jobs(cluster, project):
    (project.folder / "short.yaml").write_text(
        "command: [sh, -c, echo $TORCHELASTIC_RUN_ID]\nfiles: [short.yaml]\n"
    )
    cluster.add_nodes(f"n{index}" for index in range(50))
    ids = []
    for _ in range(100):
        batch = [cluster.start("submit", "short.yaml") for _ in range(10)]
        assert [run.process.wait() for run in batch] == [0] * 10
        ids += [run.stdout.strip() for run in batch]
    wait_until(lambda: all(job["state"] == "succeeded" for job in cluster.json("jobs")), "all have succeeded")
    assert len(set(ids)) == len(cluster.json("jobs")) == 1000
    assert all(Job(cluster, id).log(0) == f"{id}\n" for id in ids)


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/stored").glob("state-*.sql")), ids=lambda path: path.name
)
def test_each_released_schema_opens(project, stored):
    cluster = Cluster(project)
    cluster.state.mkdir()
    with sqlite3.connect(cluster.state / "troupe.db") as database:
        database.executescript(stored.read_text())
    cluster.start_scheduler()
    assert [job["state"] for job in cluster.json("jobs", "--owner", "admin")] == [
        "cancelled",
        "queued",
        "queued",
    ]
    assert cluster.node_info("gone")["cpus"] == 0
    assert [job["id"] for job in cluster.json("jobs", "--state", "cancelled", "--name", "tr*")] == ["1"]
    assert cluster.add_owner("ann").json("jobs") == []
    cluster.add_node("a", 2, "--gpus", "5,6")
    assert Job(cluster, "2").finish().log(1) == "stored 1\n" and Job(cluster, "3").finish().log(0) == "5,6\n"
    assert "an earlier release submitted it" in cluster.troupe("rerun", 2, status=1).stderr
    assert cluster.submit_script(1, "true").finish().id == "4"
    cluster.shut_down()
