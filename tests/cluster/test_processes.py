"""However a run ends, it says why and leaves nothing. Run.finish checks that no process is left, and
tests/bench/train.py measures how long the endings take."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import harness
import pytest
from harness import BACKENDS, parent_of, probe, wait_until

ENDLESS = {**harness.ENDLESS, "model__sizes": [4, 300, 300, 3], "recovery__max_restarts": 0}


def assert_ended(run, state, cause):
    assert cause in run.stderr
    end = run.events()[-1]
    assert (end["event"], end["state"]) == ("end", state)
    assert cause in end["error"]
    assert not list(run.out.glob("model*"))


def test_workers_are_processes_of_the_node_agent(project):
    run = project.start(workers=3, **ENDLESS)
    workers = run.await_training()
    scheduler, node = run.pid_of("_scheduler"), run.pid_of("_node")
    supervisors = {parent_of(pid) for pid in workers}
    assert run.processes().keys() == {run.process.pid, scheduler, node, *supervisors, *workers}
    assert {parent_of(pid) for pid in supervisors} == {node}
    assert parent_of(scheduler) == parent_of(node) == run.process.pid


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGTERM)])
def test_a_killed_worker_is_named(project, backend, rank, number):
    run = project.start(workers=3, backend=backend, **ENDLESS)
    pid = run.await_training()[rank]
    os.kill(pid, number)
    assert_ended(
        run.finish(1), "failed", f"rank {rank} (pid {pid}) was killed by signal {number:d} ({number.name})"
    )


@pytest.mark.parametrize(("action", "cause"), [("crash", "(SIGABRT)"), ("exit", "exited with status 0")])
def test_a_worker_that_ends_itself_is_named(project, action, cause):
    run = project.start(
        callbacks=[probe(hook="on_train_batch_end", rank=1, action=action)], **ENDLESS
    ).finish(1)
    assert_ended(run, "failed", cause)
    assert "troupe: rank 1 " in run.stderr


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_job(project, backend, number):
    run = project.start(backend=backend, **ENDLESS)
    run.await_training()
    os.killpg(run.process.pid, number)  # as a terminal does
    assert_ended(run.finish(130), "cancelled", number.name)


def test_an_interrupt_waits_only_so_long_for_a_stuck_worker(project):
    stuck = probe(hook="on_train_batch_end", rank=1, action="hang")
    run = project.start(callbacks=[stuck], recovery__stop_timeout="1s")
    wait_until(lambda: "hanging" in run.log(1), "rank 1 hangs")
    run.process.send_signal(signal.SIGINT)
    assert "Ctrl-C" in run.finish(130).stderr


@pytest.mark.parametrize("role", ["_scheduler", "_node"])
def test_an_interrupt_does_not_wait_for_a_frozen_cluster(project, role):
    run = project.start(recovery__timeout="1h", **ENDLESS)
    run.await_training()
    os.kill(run.pid_of(role), signal.SIGSTOP)
    run.process.send_signal(signal.SIGINT)
    assert "Ctrl-C" in run.finish(130).stderr


def test_an_interrupt_does_not_wait_for_a_reader_of_stderr(project):
    run = project.start(**{**ENDLESS, "trainer__log_every": 1}, options={"stderr": subprocess.PIPE})
    wait_until(lambda: len(run.events("step")) > 3000, "more has been said than a pipe holds")
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).events()[-1]["state"] == "cancelled"


def test_a_plugins_children_have_ordinary_signals(project):
    run = project.train(callbacks=[probe(hook="setup", action="terminate")])
    assert run.log(0) == run.log(1) == "signal 15\n"


def start_with_children(project, **settings):
    run = project.start(callbacks=[probe(hook="setup", action="spawn")], **ENDLESS, **settings)
    workers = run.await_training()
    wait_until(
        lambda: sum(command[0] == "sleep" for command in run.processes().values()) == 4, "children run"
    )
    return run, workers


@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_outlives_a_killed_run(project, backend):
    scratch = project.folder / "tmp"
    scratch.mkdir()
    run, workers = start_with_children(project, backend=backend, options={"env": {"TMPDIR": str(scratch)}})
    environment = Path(f"/proc/{workers[0]}/environ").read_text()
    socket = "@" + environment.split("TROUPE_CONTACT=unix-abstract:")[1].split()[0]
    assert socket in Path("/proc/net/unix").read_text()
    assert "/dev/shm" not in Path(f"/proc/{workers[0]}/maps").read_text()

    run.process.kill()
    wait_until(lambda: not run.processes(), "every process is gone")
    wait_until(lambda: socket not in Path("/proc/net/unix").read_text(), "the socket is gone")
    assert not list(scratch.iterdir())
    assert run.events()[-1]["event"] == "end"


@pytest.mark.parametrize(("role", "name"), [("_scheduler", "the scheduler"), ("_node", "the node agent")])
def test_nothing_outlives_a_killed_scheduler_or_agent(project, role, name):
    run, _ = start_with_children(project)
    pid = run.pid_of(role)
    os.kill(pid, signal.SIGKILL)
    assert f"{name} (pid {pid}) was killed by signal 9" in run.finish(1).stderr


def test_a_workers_children_end_with_a_job_that_succeeds(project):
    run = project.train(callbacks=[probe(hook="setup", action="spawn")])
    assert run.log(0) == run.log(1) == "spawned\n"


def test_a_frozen_worker_is_found_by_its_silence(project):
    run = project.start(recovery__timeout="2s", **ENDLESS)
    os.kill(run.await_training()[1], signal.SIGSTOP)
    assert_ended(run.finish(1), "failed", "rank 1 was silent for 2s")


def test_a_step_three_times_the_timeout_is_not_silence(project):
    run = project.train(
        recovery__timeout="2s", callbacks=[probe(hook="on_after_backward", rank=1, action="dawdle")]
    )
    assert len(run.events("step")) == 8


def test_training_goes_on_while_the_command_is_suspended(project):
    run = project.start(trainer__max_steps=3000, **ENDLESS)
    run.await_training()
    run.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: run.events("end"), "the job ends")
    run.process.send_signal(signal.SIGCONT)
    assert "3000 steps" in run.finish().stdout


def test_a_log_is_capped(project):
    run = project.train(callbacks=[probe(hook="setup", rank=1, action="flood")])
    assert run.log(1).count("[troupe: this log is full; bytes dropped here:") == 1
    assert 8 << 20 <= len(run.log(1)) <= 16 << 20


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("events.jsonl", ENDLESS),
        ("model.safetensors", {"model__sizes": [4, 900, 900, 3], "checkpoint__every_steps": 100}),
    ],
)
def test_a_file_that_cannot_be_written_fails_the_job_by_name(project, name, settings):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    run = project.start(backend="gloo", options={"preexec_fn": limit}, **settings).finish(1)
    assert f"write {run.out / name}" in run.stderr
    assert not list(run.out.glob("model*"))
    assert (run.out / "events.jsonl").read_text().endswith("}\n")
