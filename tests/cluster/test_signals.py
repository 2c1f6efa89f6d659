"""A command gets the signals that a shell would give it, and time to act on them."""

import signal
import sys

import pytest
from harness import until_exists, wait_until

SAVES_AT_CTRL_C = """
import pathlib, time
try:
    pathlib.Path("ready").touch()
    time.sleep(600)
except KeyboardInterrupt:
    pathlib.Path("saved").touch()
"""


def saving_at(name, first="true"):
    """A script that, at that signal, leaves `warned`, runs `first`, and leaves `saved`."""
    return (
        f"trap 'touch warned; {first}; touch saved; exit 0' {name}; touch ready; while :; do sleep 0.02; done"
    )


def signalled(project, number, command, *flags):
    def heed_sigint():  # which is ignored in a shell's background jobs
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    run = project.command("run", "-n", 1, *flags, "--", *command, preexec_fn=heed_sigint)
    wait_until((project.folder / "ready").exists, "the command is ready")
    run.process.send_signal(number)
    return run


def test_ctrl_c_reaches_a_command_as_sigint(project):
    signalled(project, signal.SIGINT, [sys.executable, "-c", SAVES_AT_CTRL_C]).finish(130)
    assert (project.folder / "saved").exists()


@pytest.mark.parametrize("name", ["TERM", "HUP", "USR1"])
def test_the_signal_that_was_sent_is_the_one_that_arrives(project, name):
    run = signalled(project, signal.Signals[f"SIG{name}"], ["sh", "-c", saving_at(name)])
    run.finish(0 if name == "USR1" else 130)
    assert (project.folder / "saved").exists()


def test_a_command_has_as_long_to_stop_as_under_torchrun(project):
    run = signalled(project, signal.SIGTERM, ["sh", "-c", saving_at("TERM", "sleep 6")], "--out", "out")
    run.finish(130)
    assert (project.folder / "saved").exists()
    assert "stop_timeout: 30s" in (project.folder / "out/job.yaml").read_text()


def test_a_program_has_time_to_stop_though_the_script_that_started_it_dies_at_once(project):
    script_is_gone = "while kill -0 $PPID; do sleep 0.02; done; sleep 1"
    (project.folder / "train.sh").write_text(saving_at("TERM", script_is_gone))
    signalled(project, signal.SIGTERM, ["sh", "-c", "sh train.sh; echo done"]).finish(130)
    assert (project.folder / "saved").exists()


def test_a_command_is_killed_when_its_stop_timeout_is_over(project):
    command = ["sh", "-c", saving_at("TERM", "sleep 20")]
    signalled(project, signal.SIGTERM, command, "--set=recovery.stop_timeout=500ms").finish(130)
    assert not (project.folder / "saved").exists()


def test_a_second_ctrl_c_kills(project):
    command = ["sh", "-c", saving_at("INT", "sleep 600")]
    run = signalled(project, signal.SIGINT, command, "--set=recovery.stop_timeout=1h")
    wait_until(lambda: "Ctrl-C again kills" in run.stderr, "it says what it waits for")
    wait_until((project.folder / "warned").exists, "the command has the first")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_what_a_cancelled_command_saves_comes_back(cluster):
    cluster.add_node("a")
    gate = cluster.home / "gate"
    job = cluster.submit_script(1, saving_at("TERM", until_exists(gate)), recovery__stop_timeout="1h")
    job.await_file("ready")
    cancel = cluster.start("cancel", job.id)
    job.await_file("warned")
    gate.touch()
    cancel.finish()
    assert job.finish(1).status()["state"] == "cancelled"
    assert (job.fetch() / "files/saved").exists()
