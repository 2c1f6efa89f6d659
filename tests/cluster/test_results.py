"""Results last until their owner has fetched or removed them."""

import contextlib
import signal
import sqlite3

from clusters import Cluster
from harness import BUILD, contents, mounting, slow_disk, until_exists, wait_until

HISTORY = 10_000  # ended jobs that are kept though they have been fetched


def test_a_fetch_while_the_job_runs_can_be_repeated(cluster):
    cluster.add_node("a")
    gate = cluster.home / "gate"
    job = cluster.submit_script(
        1, f"echo 1 | tee same changed; {until_exists(gate)}; echo 2 | tee changed new"
    )
    job.await_file("same")
    job.await_file("changed")
    out = cluster.home / "out"
    assert "these are its results so far" in cluster.troupe("fetch", job.id, "--out", out).stderr
    assert contents(out / "files") == {"same": "1\n", "changed": "1\n"}
    untouched = (out / "files/same").stat().st_ino

    gate.touch()
    assert cluster.troupe("fetch", job.finish().id, "--out", out).stderr == ""
    assert contents(out / "files") == {"same": "1\n", "changed": "2\n", "new": "2\n"}
    assert (out / "files/same").stat().st_ino == untouched


def test_a_repeated_fetch_keeps_and_names_what_the_job_has_since_removed(cluster):
    cluster.add_node("a")
    gate = cluster.home / "gate"
    job = cluster.submit_script(1, f"touch old draft; {until_exists(gate)}; rm old; mv draft final")
    job.await_file("old")
    job.await_file("draft")
    out = job.fetch()
    assert contents(out / "files") == {"old": "", "draft": ""}
    gate.touch()
    assert contents(job.finish().out / "files") == {"final": ""}
    assert "keeps 2 files from an earlier fetch" in cluster.troupe("fetch", job.id, "--out", out).stderr
    assert contents(out / "files") == {"old": "", "draft": "", "final": ""}


def test_a_repeated_fetch_spares_what_its_owner_has_changed(cluster):
    cluster.add_node("a")
    job = cluster.submit_script(1, "echo theirs >notes").finish()
    (job.fetch() / "files/notes").write_text("mine\n")
    assert contents(job.fetch() / "files") == {"notes": "theirs\n", "notes.local-1": "mine\n"}


def test_a_fetch_that_was_interrupted_can_be_repeated(cluster):
    cluster.add_node("a")
    job, out = cluster.submit_script(1, "yes | head -c 8M >model.pt").finish(), cluster.home / "out"
    cluster.faults.arm("all", "large-write")
    fetch = cluster.start("fetch", job.id, "--out", out, env=slow_disk(out))
    cluster.faults.await_holding(fetch.process.pid)
    fetch.process.send_signal(signal.SIGINT)
    fetch.finish(130)
    assert not (out / "files/model.pt").exists()

    cluster.troupe("fetch", job.id, "--out", out)
    assert [(path.name, path.stat().st_size) for path in out.rglob("model.pt*")] == [("model.pt", 8 << 20)]


def test_remove_deletes_a_job_once_it_has_ended(cluster):
    cluster.add_node("a")
    gate = cluster.home / "gate"
    job = cluster.submit_script(1, f"touch result; {until_exists(gate)}")
    job.await_file("result")
    assert "has not ended; `troupe cancel` stops it" in cluster.troupe("remove", job.id, status=1).stderr
    gate.touch()
    assert (job.finish().out / "files/result").exists()

    cluster.troupe("remove", job.id)
    assert not job.out.exists() and cluster.json("jobs") == []
    assert f"there is no job {job.id}" in cluster.troupe("remove", job.id, status=1).stderr
    assert cluster.submit_script(1, "true").id != job.id


def test_a_scheduler_that_is_short_of_room_says_so(project):
    cluster = Cluster(project)
    (cluster.state / "jobs").mkdir(parents=True)
    cluster.start_scheduler(prefix=mounting(cluster.state / "jobs", "512m"))
    said = cluster.troupe("submit", "-n", 1, "--", "true").stderr
    assert "the scheduler is short of room" in said and "`troupe remove JOB`" in said
    cluster.shut_down()


def fill_history(cluster):
    """Starts the scheduler again, which sweeps, as if the last job had been repeated until the history is
    full."""
    cluster.stop_scheduler()
    with contextlib.closing(sqlite3.connect(cluster.state / "troupe.db")) as database, database:
        last, *rest = database.execute("SELECT * FROM history ORDER BY id DESC").fetchone()
        database.executemany(
            "INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(last + 1 + i, *rest) for i in range(HISTORY)],
        )
    cluster.start_scheduler()


def test_a_sweep_removes_only_results_that_have_been_fetched(cluster):
    cluster.add_node("a", 2)
    trained = cluster.submit().finish()
    model = trained.model_bytes()
    fetched = cluster.submit_script(1, "true").finish()
    fetched.fetch()
    fill_history(cluster)
    wait_until(lambda: not fetched.out.exists(), "the job that was fetched is swept")
    assert (trained.fetch() / "model.safetensors").read_bytes() == model


def test_the_history_keeps_the_job_that_ended_last(cluster):
    cluster.add_node("a")
    long = cluster.submit_script(1, "echo precious >result", labels={"pool": "late"})
    short = cluster.submit_script(1, "true").finish()
    cluster.add_node("b", 1, "--label", "pool=late")
    for job in long, short:
        job.finish().fetch()
    fill_history(cluster)
    wait_until(lambda: not short.out.exists(), "the job that ended first is swept")
    assert long.status()["state"] == "succeeded" and contents(long.out / "files") == {"result": "precious\n"}


def test_actors_that_come_and_go_push_no_job_out_of_the_history(cluster):
    cluster.add_node("a", 2)
    trained = cluster.submit().finish()
    trained.fetch()
    cluster.troupe("order", BUILD / "tests/plugins/toy.so", program=BUILD / "tests/actor_stories")
    cluster.start("wait", int(trained.id) + 1).process.wait()
    fill_history(cluster)
    wait_until(
        lambda: cluster.start("status", int(trained.id) + 1).process.wait(), "the first actor is swept"
    )
    assert trained.status()["state"] == "succeeded" and trained.model_bytes()


def test_a_lost_database_is_not_taken_for_a_new_cluster(cluster):
    cluster.add_node("a")
    job = cluster.submit_script(1, "echo precious >result").finish()
    cluster.shut_down()
    for path in cluster.state.glob("troupe.db*"):
        path.unlink()
    said = cluster.troupe("scheduler", "--state", cluster.state, status=2).stderr
    assert "troupe.db is missing or empty" in said and "has the results of 1 job;" in said
    assert contents(job.out / "files") == {"result": "precious\n"}


def test_a_submit_that_loses_its_scheduler_says_that_the_job_may_be_queued(cluster):
    cluster.stop_scheduler()
    cluster.start_scheduler(env=slow_disk(cluster.state / "jobs"))
    cluster.faults.arm(cluster.scheduler.process.pid, "write")
    submit = cluster.troupe("submit", "-n", 1, "--", "true", status=1)
    assert submit.stdout == "" and "the job may have been queued, so see `troupe jobs`" in submit.stderr
    cluster.scheduler.process.wait()
    assert [job["state"] for job in cluster.start_scheduler().json("jobs")] == ["queued"]
