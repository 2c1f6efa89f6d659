"""A command's input reaches it, and its output reaches whoever reads it."""

import subprocess
import sys

from harness import until_exists, wait_until

ON_A_TERMINAL = [sys.executable, "-c", "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"]


def flood(mebibytes):
    return f"yes {'.' * 127} | head -c {mebibytes << 20}"


def test_run_shows_more_output_than_a_log_holds(project):
    shown = project.command("run", "-n", 1, "--", "sh", "-c", f"{flood(17)}; echo end").finish().stdout
    assert (len(shown), shown[-4:]) == ((17 << 20) + 4, "end\n")


def test_a_single_local_rank_reads_stdin(project):
    run = project.command("run", "-n", 1, "--", "cat", stdin=subprocess.PIPE)
    with run.process.stdin as stdin:
        stdin.write(b"hello\n")
    assert run.finish().stdout == "hello\n"


def test_output_is_kept_that_passes_through_a_filter_which_outlives_the_script(project):
    script = "exec > >(while kill -0 $$ 2>&-; do sleep 0.1; done; tee train.log); echo the last line"
    assert project.command("run", "-n", 1, "--", "bash", "-c", script).finish().stdout == "the last line\n"


def test_a_submitted_commands_progress_bar_stays_on_one_line(cluster):
    cluster.add_node("a")
    bar = r"for i in $(seq 100); do printf '\r%s of 100' $i; done >&2; echo >&2"
    submit = cluster.troupe("submit", "-n", 1, "--wait", "--", "sh", "-c", bar, prefix=ON_A_TERMINAL)
    assert "100 of 100" in submit.stdout
    assert submit.stdout_bytes.count(b"\n") < 10


def test_a_full_log_keeps_its_start_and_its_end(cluster):
    cluster.add_node("a")
    job = cluster.submit_script(1, f"echo first; {flood(48)}; echo out of widgets; exit 1").finish(1)
    log = cluster.troupe("logs", job.id, "--rank", 0).stdout
    assert log.startswith("first\n") and log.splitlines()[-2] == "out of widgets"  # then how it ended
    assert len(log) < 17 << 20 and log.count("this log is full") == 1


def test_a_noisy_job_does_not_cost_another_its_output_while_the_scheduler_is_away(cluster):
    cluster.add_node("a", 2)
    away, flooded, printed = (cluster.home / name for name in ("away", "flooded", "printed"))
    noisy = cluster.submit_script(1, f"echo up; {until_exists(away)}; {flood(80)}; touch {flooded}")
    quiet = cluster.submit_script(1, f"echo up; {until_exists(flooded)}; echo the score; touch {printed}")
    for job in noisy, quiet:
        job.await_log("up")
    cluster.stop_scheduler()
    away.touch()
    wait_until(printed.exists, "both have printed")

    cluster.start_scheduler()
    assert quiet.finish().log(0) == "up\nthe score\n"
    noisy.finish()
