"""How a Loop starts, stops and resumes, in the shapes that programs have."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import troupe
from harness import wait_until
from looping import (
    alone,
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    classifier,
    die_once,
    ingredients,
    kill_at,
    loss_of,
    plain,
    results,
    samples,
    survives,
    train_step,
)
from torch.utils.data import DataLoader


def scheduled(make_loop, epochs=4, rate=0.01, count=50, stop=None):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loop = make_loop(model, optimizer, DataLoader(samples(count), 4, True), keep={"scheduler": scheduler})
    for _ in loop.epochs(epochs):
        for step in loop.steps():
            train_step(step, model, optimizer)
            if loop.global_step == stop:
                return None
        scheduler.step()
    return model.state_dict(), scheduler.get_last_lr()


# With no launcher


def test_alone_it_trains_in_its_own_process_and_leaves_results():
    assert_close(alone(scheduled, out="out"), plain(scheduled))
    out = results("out")
    assert out.workers() == [os.getpid()] and out.column("step") == list(range(1, 21))
    assert out.checkpoints()[-1] == 20 and out.last("end")["state"] == "succeeded"


def test_a_new_loop_ends_the_one_before():
    first = troupe.Loop(*ingredients(), out="first")
    with troupe.Loop(*ingredients(), out="second"):
        assert results("first").last("end")["state"] == "succeeded"
        with pytest.raises(troupe.Error, match="this Loop has ended"):
            next(first.steps())


@pytest.mark.parametrize(
    "environment",
    [{"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}],
    ids=["torchrun", "srun"],
)
def test_another_launcher_is_refused_with_the_right_command(monkeypatch, request, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(troupe.Refused, match=f"{request.node.callspec.id}.*troupe run -n 4 -- python "):
        troupe.Loop(*ingredients())


def test_progress_bars_know_the_lengths():
    with troupe.Loop(*ingredients(), batches_per_step=3) as loop:
        assert (len(loop.epochs(7)), len(loop.steps()), len(loop.steps(2))) == (7, 5, 2)


def test_after_ctrl_c_the_program_may_evaluate():
    model, optimizer, loader = ingredients()
    with troupe.Loop(model, optimizer, loader, out="out") as loop:
        with pytest.raises(KeyboardInterrupt):
            for step in loop.steps():
                for batch in step:
                    step.backward(loss_of(model, batch))
                    if step.index == 2:
                        raise KeyboardInterrupt
                optimizer.step()
        assert loop.map(lambda batch: len(batch[0]), loader) == [4] * 12 + [2]
    assert results("out").checkpoints() == [2]


# Resuming


@pytest.mark.parametrize(
    "first", [{"epochs": 2}, {"max_epochs": 2}, {"max_steps": 7}, {"max_steps": 10}, {"stop": 7}]
)
def test_a_job_that_stopped_early_resumes_to_the_same_bits(first):
    alone(scheduled, out="first", **first)
    assert_same_bits(alone(scheduled, resume="first", out="second"), alone(scheduled))
    assert results("first").column("step") + results("second").column("step") == list(range(1, 21))


def test_a_finished_job_resumes_to_its_end():
    expected = alone(scheduled, out="first")
    assert_same_bits(alone(scheduled, resume="first", out="second"), expected)
    assert_same_bits(alone(scheduled, resume="first", epochs=2), expected)
    assert results("second").column("step") == []


def test_a_new_learning_rate_counts_after_a_resume():
    alone(scheduled, epochs=2, out="first")
    alone(scheduled, rate=0.04, resume="first", out="second")
    assert results("second").column("lr") == [0.01] * 5 + [0.005] * 5


def test_a_resume_refuses_what_it_cannot_go_on_with():
    alone(scheduled, max_steps=7, out="first")
    with pytest.raises(troupe.Refused, match="batches_per_step is 2 here, but 3 in the checkpoint"):
        alone(scheduled, resume="first", batches_per_step=2)
    with pytest.raises(troupe.Refused, match="has 40 samples .* but 50 samples .*resume_on_other_data"):
        alone(scheduled, resume="first", count=40)
    model, _, loader = ingredients()
    with pytest.raises(troupe.Refused, match="another model or optimizer.*SGD"):
        troupe.Loop(model, torch.optim.SGD(model.parameters()), loader, resume="first")

    alone(scheduled, resume="first", count=40, resume_on_other_data=True, out="second")
    assert results("second").column("epoch") == [1] * 4 + [2] * 4 + [3] * 4


def test_a_program_may_resume_only_to_evaluate():
    trained, _ = alone(scheduled, out="first")
    model, optimizer, loader = ingredients()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with troupe.Loop(model, optimizer, loader, keep={"scheduler": scheduler}, resume="first") as loop:
        assert (loop.global_step, loop.batches_per_step, loop.is_main) == (20, 3, True)
        assert_same_bits(model.state_dict(), trained)


# Shapes of programs


def shaped(make_loop, shape):
    def one_pass(limit=None):
        for step in loop.steps(limit):
            train_step(step, model, optimizer)
            kill_at(loop, 7)
            if loop.global_step == 22:
                break

    def evaluate():
        scheduler.step()
        scores.append(sum(loop.map(lambda batch: loss_of(model, batch).item(), loader)))
        if loop.is_main:
            Path(f"score {len(scores)} by {os.getpid()}").touch()

    model, optimizer, loader = ingredients()
    scheduler, scores = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
    loop = make_loop(model, optimizer, loader, keep=[scheduler, scores])
    if shape == "range":
        for _ in range(4):
            one_pass()
            evaluate()
    if shape == "while":
        while loop.global_step < 22:
            one_pass()
            evaluate()
    if shape == "until kept":
        while len(scores) < 4:
            one_pass()
            evaluate()
    if shape == "two phases":
        for phase in 1, 3:
            for _ in loop.epochs(phase):
                one_pass()
            evaluate()
    if shape == "early stop":
        for _ in loop.epochs(100):
            evaluate()
            one_pass(3)
            one_pass(2)
            if len(scores) == 4:
                break
    if loop.is_main:
        die_once("at the end")
    return model.state_dict(), scores, loop.map(lambda batch: model(batch[0]), loader)


SHAPES = ["range", "while", "until kept", "two phases", "early stop"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_newcomer_finds_its_place_in_any_program(programs, shape):
    survives(programs, shaped, given={"shape": shape})


@pytest.mark.parametrize("shape", SHAPES)
def test_the_end_of_any_program_is_run_again_if_its_main_worker_is_lost(programs, shape):
    run = programs.train(shaped, given={"shape": shape}, kills=["at the end"])
    assert_close(run.result, plain(shaped, shape=shape))
    assert run.column("step") == list(range(1, len(run.column("step")) + 1))


def logging(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for epoch in loop.epochs(3):
        for step in loop.steps():
            for batch in step:
                loop.log("samples", len(batch[0]))
                kill_at(loop, 2, rank=0)
                step.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            loop.log("loss again", step.loss)
        if loop.is_main:
            loop.log("epoch", epoch)
    loop.log("ranks", loop.rank)


def test_logged_values_are_events_once_each(programs):
    run = programs.train(logging, kills=["worker"], trainer__clip_grad_norm=0.1)
    assert run.metric("loss again") == list(enumerate(run.column("loss"), 1))
    assert run.metric("epoch") == [(5, 0), (10, 1), (15, 2)] and run.metric("ranks") == [(15, 1)]
    assert run.metric("samples")[-1] == (15, 2)


# Ends


def failing(make_loop, how):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        is_due = (step.index, loop.rank) == (2, 1)
        for batch in step:
            if is_due and how == "exception":
                raise ValueError("a bad batch")
            if is_due and how == "exit inside":
                sys.exit(0)
            step.backward(loss_of(model, batch))
        optimizer.step()
        if is_due and how == "break":
            break
        if is_due and how == "map":
            loop.map(len, loader)
    if how == "second Loop":
        make_loop(*ingredients())
    if how == "status":
        sys.exit(3)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("exception", "rank 1: ValueError: a bad batch (at test_loop_lifecycle.py:"),
        ("exit inside", "left `for batch in step` before its end"),
        ("break", "rank 1 is in the end of its training loop"),
        ("map", "rank 1 is in loop.map"),
        ("second Loop", "a job has one Loop"),
        ("status", "status 3"),
    ],
)
def test_a_program_that_goes_wrong_fails_its_job_with_the_cause(programs, how, message):
    assert message in programs.failure(failing, given={"how": how})


def until_told(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    try:
        for _ in loop.epochs():
            for step in loop.steps():
                train_step(step, model, optimizer)
                time.sleep(0.01)
    except SystemExit:
        Path(f"exited {os.getpid()}").touch()
        raise


def test_ctrl_c_takes_a_checkpoint_and_the_programs_exit(programs):
    run = programs.start(until_told)
    pids = run.await_training()
    run.process.terminate()
    run.finish(130)
    assert run.checkpoints()[-1] == run.column("step")[-1]
    assert all(Path(f"exited {pid}").exists() for pid in pids)


def test_on_a_cluster_it_grows_and_shrinks(programs, cluster):
    cluster.add_node("a", 1)
    job = cluster.submit_command(
        "1:3",
        programs.command(until_told),
    )
    (first,) = wait_until(lambda: job.events("step") and job.workers(), "it trains")
    cluster.add_node("b", 2)
    pids = wait_until(lambda: job.last("step")["world_size"] == 3 and job.workers(), "it has grown")

    cluster.nodes["b"].process.terminate()
    cluster.nodes["b"].finish()
    wait_until(lambda: job.last("step")["world_size"] == 1, "it has shrunk")
    assert job.workers() == [first] == pids[:1]
    assert_no_step_lost(job)


def test_a_real_python_process_ends_its_job_as_it_exits(project):
    program = "import troupe, test_loop_lifecycle as test; test.scheduled(troupe.Loop, 1)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=project.folder)
    last = (project.folder / "runs/python-1/events.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["state"] == "succeeded"
