"""With no launcher, a program starts `troupe _host`, and is the one worker of that job."""

import json
import os
import signal
import time

from harness import TROUPE, wait_until
from programs import EXACT, STEPS, await_event, description

# The shell becomes the program, and so the host is the program's child.
SCRIPT = """
mkfifo ticket
echo "$KEYS" | "$TROUPE" _host --name=alone $FLAGS >ticket &
read -r TROUPE_WORKER <ticket; rm ticket
[ -n "$TROUPE_WORKER" ] || { wait $!; exit; }
export TROUPE_WORKER
exec "$@"
"""


def start(program, *flags, out="runs/alone-1", prefix=(), **keywords):
    env = {"TROUPE": str(TROUPE), "KEYS": json.dumps(keywords), "FLAGS": " ".join(flags)}
    project = program.project
    return project.command(
        *program.command(**keywords),
        program=["sh", "-c", SCRIPT, "sh", *prefix],
        env=env,
        out=project.folder / out,
    )


def finish(run, status=0):
    wait_until(lambda: not run.processes(), "the host has gone")
    return run.finish(status)


def test_a_program_trains_alone_and_resumes(program, undisturbed_result):
    run = finish(start(program, **EXACT))
    assert run.column("step") == STEPS and run.last("end")["state"] == "succeeded"
    assert run.workers() == [run.process.pid] and program.result() == undisturbed_result
    assert description(run)["name"] == "alone" and "results in runs/alone-1" in run.stderr

    resumed = finish(start(program, "--out=later", "--resume=runs/alone-1", out="later", **EXACT))
    assert resumed.column("step") == [7, 8] and program.result() == undisturbed_result


def test_several_workers_need_a_launcher(program):
    run = finish(start(program, workers=4), 2)
    assert (
        "workers: with no launcher a program trains alone; start it with `troupe run -n 4 -- " in run.stderr
    )
    assert not run.out.exists()


def test_a_key_that_the_program_does_not_take_is_refused(program):
    run = finish(start(program, optimizer={"lr": 1}), 1)
    assert (
        "optimizer.lr: this program does not act on it; remove it from the program's keywords" in run.stderr
    )


def test_the_host_stays_for_as_long_as_a_refused_program_may_be_reading_its_answer(program):
    thrice = ["sh", "-c", '"$@"; "$@"; "$@"', "sh"]
    run = finish(start(program, prefix=thrice, optimizer={"lr": 1}), 1)
    assert run.stderr.count("optimizer.lr: this program does not act on it") == 3


def test_a_program_may_sit_in_a_debugger(program):
    program.hold("step2")
    run = start(program, recovery={"timeout": "100ms"})
    await_event(run, "step", 1)
    os.kill(run.process.pid, signal.SIGSTOP)
    time.sleep(1)  # the pause itself: many times recovery.timeout
    os.kill(run.process.pid, signal.SIGCONT)
    program.release("step2")
    assert finish(run).last("end")["state"] == "succeeded"


def test_the_host_goes_with_its_program(program):
    for number, place in enumerate(("start", "step2"), 1):
        program.hold(place)
        run = start(program, out=f"runs/alone-{number}")
        program.kill_at(place, 0)
        assert finish(run, -signal.SIGKILL).last("end")["error"] == "rank 0 went away before training ended"
        program.release(place)
