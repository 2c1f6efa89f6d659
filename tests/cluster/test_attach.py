"""A command whose program attaches is a training job from then on."""

import re
import signal

import pytest
from harness import wait_until
from programs import EXACT, STEPS, await_event, description, sizes, under_shell

# Keys


def test_a_program_trains_with_its_keywords_and_the_launchers_keys(program, undisturbed_result):
    keywords = {
        "workers": 9,
        "trainer": {"zero_stage": 2, "exact": True, "log_every": 4},
        "checkpoint": {"keep": 1},
    }
    run = program.run("2:3", command=program.command(**keywords), trainer__zero_stage=0).finish()

    assert run.stdout.count("gpu -1, device cpu, stage 0, mirrors 1") == 3
    assert sizes(run) == [3] and run.column("step") == STEPS and run.checkpoints() == [6]
    assert run.column("grad_norm") == [None] * 8 and run.last("end")["state"] == "succeeded"
    assert program.result() == undisturbed_result and not (run.out / "model.safetensors").exists()
    assert re.findall(r"step (\d+)", run.stderr) == ["4", "8"] and f"results in {run.out}" in run.stderr

    job = description(run)
    assert job["workers"] == {"min": 2, "max": 3} and job["trainer"] == {
        "zero_stage": 0,
        "exact": True,
        "log_every": 4,
    }
    assert (job["recovery"]["mirrors"], job["recovery"]["max_restarts"]) == (1, 3)
    program.project.command("run", run.out / "job.yaml").finish()


@pytest.mark.parametrize(
    ("keywords", "settings", "message"),
    [
        ({}, {"optimizer__lr": 0.1}, "optimizer.lr: this program does not act on it; remove it from --set"),
        (
            {"trainer": {"seed": 1}},
            {},
            "trainer.seed: this program does not act on it; remove it from the prog",
        ),
        ({"trainer": {"zero_stage": 7}}, {}, "trainer.zero_stage: "),
        ({"trainer": {"exakt": True}}, {}, "trainer.exakt: "),
        ({"resources": {"cpus": 3}}, {}, "start it with `troupe run -n 2 --set resources.cpus=3 -- "),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_by_name(program, keywords, settings, message):
    run = program.run(2, command=program.command(**keywords), **settings).finish(2)
    assert message in run.stderr.rpartition("troupe: ")[2]


def test_workers_must_agree_on_their_keywords(program):
    script = 'exec "$1" "$2" "{trainer: {zero_stage: $RANK}}"'
    run = program.run(2, command=["sh", "-c", script, "sh", *program.command()]).finish(2)
    assert "trainer.zero_stage: is " in run.stderr and "must pass the same keywords" in run.stderr


def test_a_worker_attaches_once(program):
    run = program.run(1, command=["sh", "-c", '"$@" && "$@"', "sh", *program.command()]).finish(2)
    assert "this worker has already attached" in run.stderr


def test_every_rank_must_attach(program):
    run = program.run(2, command=["sh", "-c", '[ $RANK = 1 ] || exec "$@"', "sh", *program.command()])
    assert "exited without attaching" in run.finish(1).stderr


def test_what_no_program_took_up_is_reported(program):
    earlier = program.run(1).finish()
    run = program.run(2, "--resume", earlier.out, "--trace=t", command=["true"], trainer__exact=True).finish(
        2
    )
    assert "nothing took up trainer.exact, trainer.trace, --resume" in run.stderr


# Failures


def test_a_lost_worker_is_replaced_and_the_survivors_go_on(program, undisturbed_result):
    program.hold("step4", "start-3")
    run = program.run("2:3", command=under_shell(program.command(**EXACT)))
    first = program.await_at("step4", 0, 1, 2)
    program.kill_at("step4", 0)
    program.hold("step6")
    program.release("step4")
    program.await_at("step6", 1, 2)
    program.await_at("start", 3)
    program.release("step6")
    run.finish()

    assert sizes(run) == [3, 2] and run.workers() == first[1:]
    assert (
        run.column("step") == STEPS and not run.events("rollback") and program.result() == undisturbed_result
    )


def test_a_rollback_starts_the_programs_again_and_counts_once(program, undisturbed_result):
    program.hold("step5")
    run = program.run(2, trainer__exact=True, recovery__mirrors=0, recovery__max_restarts=1)
    await_event(run, "checkpoint", 3)
    program.await_at("step5", 0)
    program.kill_at("step5", 1)
    program.release("step5")
    run.finish()

    assert run.column("step", "rollback") == [3] and program.result() == undisturbed_result
    assert program.reached("start") == [0, 1, 2, 3] and program.reached("end") == [2, 3]


def test_a_failed_reply_ends_the_job_at_once(program):
    program.fail_at("end-1")
    run = program.run(2).finish(1)
    assert run.last("end")["error"] == "rank 1: the program gave up" and program.reached("start") == [0, 1]


# The end


def test_one_worker_runs_the_end_that_the_main_worker_did_not(program, undisturbed_result):
    program.hold("end-0", "end-1", "start-3")
    run = program.run("2:3", trainer__exact=True)
    program.await_at("end", 1, 2)
    program.kill_at("end", 0)
    program.await_at("start", 3)  # a replacement, which is placed only while the others still train
    program.release("end-1")
    run.finish()
    assert sizes(run)[-1] == 1 and program.reached("end") == [0, 1, 2, 4]
    assert program.result() == undisturbed_result


def test_a_job_of_fixed_size_also_gets_its_end_run(program, undisturbed_result):
    program.hold("end-0")
    run = program.run(2, trainer__exact=True)
    program.await_at("end", 1)
    program.kill_at("end", 0)
    assert run.finish() and program.result() == undisturbed_result


def test_another_workers_loss_at_the_end_costs_nothing(program):
    program.hold("exit-1")
    run = program.run(2)
    program.kill_at("exit", 1)
    assert sizes(run.finish()) == [2]


@pytest.mark.parametrize("worker", [0, 1])
def test_a_program_that_fails_after_training_fails_the_job(program, worker):
    program.exit_at(f"exit-{worker}", 7)
    run = program.run(2).finish(1)
    assert re.search(rf"rank {worker} .* exited with status 7", run.stderr) and program.reached("start") == [
        0,
        1,
    ]


def test_an_interrupted_job_resumes(program, undisturbed_result):
    program.hold("step5")
    run = program.run(2, command=under_shell(program.command(**EXACT)))
    program.await_at("step5", 0, 1)
    run.process.send_signal(signal.SIGINT)
    program.await_at("stopping", 0, 1)
    program.release("step5")
    assert run.finish(130).last("end")["state"] == "cancelled" and program.reached("exit") == [0, 1]

    resumed = program.run(3, "--resume", run.out, trainer__exact=True).finish()
    assert resumed.column("step")[0] == run.checkpoints()[-1] + 1 and program.result() == undisturbed_result


def test_a_programs_own_checkpoint_dir_is_resumed_in_place(program):
    command = program.command(checkpoint={"dir": "saved"})
    program.run(1, command=command).finish()
    assert "holds an earlier run's checkpoints" in program.run(1, command=command).finish(2).stderr
    assert program.run(2, "--resume", "saved", command=command).finish().column("step") == [7, 8]


def test_sigterm_reaches_a_program_that_has_left_its_loop(program):
    program.hold("end")
    run = program.run(2, command=under_shell(program.command()), recovery__stop_timeout="1h")
    program.await_at("end", 0, 1)
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).last("end")["state"] == "cancelled"


def test_sigusr1_reaches_the_program_and_not_its_shell(program):
    program.hold("step2")
    run = program.run(2, command=under_shell(program.command()))
    wait_until(lambda: "training on 2 workers" in run.stderr, "the launcher knows that it trains")
    run.process.send_signal(signal.SIGUSR1)
    program.await_at("warned", 0, 1)
    program.release("step2")
    assert sizes(run.finish()) == [2]
