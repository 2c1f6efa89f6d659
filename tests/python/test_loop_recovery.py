"""A Loop's workers are killed at each point of its program."""

import os
import signal
import sys
import time

import pytest
import torch
from harness import BACKENDS, wait_until
from looping import (
    Programs,
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    classifier,
    die_once,
    ingredients,
    loss_of,
    plain,
    samples,
    train_step,
)
from torch.utils.data import DataLoader

EXACT = {"trainer__exact": True}


def usual(make_loop, victim=None, epochs=5):
    """It has five steps to an epoch. `victim` is the rank that dies, in the second epoch."""

    def point(name):
        if loop.rank == victim and epoch == 1:
            die_once(name)

    def score(batch):
        point("in map")
        return loss_of(model, batch).item()

    model, epoch = classifier(), None
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    history = {"losses": [], "scores": [], "norms": []}
    loader = DataLoader(samples(54), batch_size=4, shuffle=True)
    optimizer.register_step_pre_hook(lambda *_: point("before the update"))
    if victim is not None and os.path.exists("started") and not os.path.exists("kill in a pass"):
        die_once("before joining")

    loop = make_loop(model, optimizer, loader, keep={"scheduler": scheduler, "history": history})
    if loop.global_step > 0:
        die_once("while catching up")
    # Ahead of the Loop's own, so that the worker has updated its tensors and the others lack them.
    hook = optimizer.register_step_post_hook(lambda *_: point("inside optimizer.step"))
    optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
    model[0].weight.register_hook(lambda _: point("in backward"))

    first_score = sum(loop.map(score, DataLoader(samples(20, 1), batch_size=3)))
    for epoch in loop.epochs(epochs):
        point("before an epoch")
        for step in loop.steps():
            open("started", "w").close()
            for batch in step:
                point("in a pass")
                step.backward(loss_of(model, batch))
                point("in the reduce")
            history["norms"].append(loop.clip_grad_norm_(model.parameters(), 0.4).item())
            optimizer.step()
            point("after optimizer.step")
            optimizer.zero_grad()
            history["losses"].append(step.loss)
        scheduler.step()
        history["scores"].append(loop.map(score, DataLoader(samples(20, 1), batch_size=3)))
        point("between epochs")
        if loop.rank == victim and epoch == epochs - 1:
            die_once("in the last epoch's end")

    if loop.rank == victim:
        die_once("after the last epoch")
    return model.state_dict(), history, first_score, loop.optimizer_state_dict()["state"]


@pytest.fixture(scope="module")
def calm():
    """By stage: the exact job's result with no failure. Each is made by the first test that needs it."""
    return {}


def calm_result(calm, programs, stage):
    if stage not in calm:
        calm[stage] = programs.train(usual, trainer__zero_stage=stage, **EXACT).result
        assert_close(calm[stage], plain(usual))
    return calm[stage]


POINTS = [
    *("before an epoch", "in a pass", "in backward", "in the reduce", "before the update"),
    *("inside optimizer.step", "after optimizer.step", "in map", "between epochs"),
    *("in the last epoch's end", "after the last epoch"),
]


@pytest.mark.matrix(pairs=False)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stage", [1, 0, 2, 3])
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("point", POINTS)
def test_a_kill_loses_no_step_and_repeats_no_update(programs, calm, point, victim, stage, backend):
    expected = calm_result(calm, programs, stage)
    settings = {"trainer__zero_stage": stage, "backend": backend, **EXACT}
    run = programs.train(usual, given={"victim": victim}, kills=[point], **settings)
    assert_same_bits(run.result, expected)
    assert run.column("step") == list(range(1, 26))

    if "last epoch" not in point:
        first, *_, last = ({each["pid"] for each in group["workers"]} for group in run.events("membership"))
        assert (len(last), len(first & last)) == (3, 2) and not run.events("rollback")


@pytest.mark.parametrize("point", ["before joining", "while catching up"])
def test_a_newcomer_may_be_killed_too(programs, calm, point):
    run = programs.train(usual, given={"victim": 1, "epochs": 5}, kills=["in a pass", point], **EXACT)
    assert_same_bits(run.result, calm_result(calm, programs, 1))
    assert_no_step_lost(run)


def test_without_exact_mode_a_kill_changes_only_the_rounding(programs):
    run = programs.train(usual, given={"victim": 1}, kills=["inside optimizer.step"])
    assert_close(run.result, plain(usual))
    assert_no_step_lost(run)


def test_a_job_of_fixed_size_waits_for_the_replacement(programs, calm):
    run = programs.train(usual, 3, given={"victim": 0}, kills=["inside optimizer.step"], **EXACT)
    assert_same_bits(run.result, calm_result(calm, programs, 1))
    assert set(run.column("world_size")) == {3}


def test_the_main_workers_end_is_run_by_another(programs):
    def saved():
        return (programs.project.folder / "ends").read_text()

    run = programs.train(dies_as_it_saves, kills=["saving"])
    assert_close(run.result, plain(dies_as_it_saves))
    assert saved().endswith("saved 10\n") and run.column("step") == list(range(1, 11))


def dies_as_it_saves(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(2):
        for step in loop.steps():
            train_step(step, model, optimizer)
    if loop.is_main:
        die_once("saving")
        with open("ends", "a") as file:
            print("saved", loop.global_step, file=file)
    return model.state_dict()


class Deadly:
    def __reduce__(self):
        die_once("saving")
        return str, ("saved",)


def saves_each_epoch(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for epoch in loop.epochs(3):
        for step in loop.steps():
            train_step(step, model, optimizer)
        loop.save([loop.global_step, Deadly()], f"epoch {epoch}")
        loop.print("epoch", epoch)


def test_a_file_is_saved_though_its_writer_is_killed(programs):
    run = programs.train(saves_each_epoch, kills=["saving"])
    assert [torch.load(f"epoch {epoch}", weights_only=False) for epoch in range(3)] == [
        [step, "saved"] for step in (5, 10, 15)
    ]
    assert run.stdout == "epoch 0\nepoch 1\nepoch 2\n"


def held(make_loop):
    """`usual`, whose workers wait in the third epoch for as long as the file "hold" is there."""

    def make_held(model, *arguments, **keywords):
        def wait(*_):
            while loop.global_step == 12 and os.path.exists("hold"):
                open(f"held {os.getpid()}", "w").close()
                time.sleep(0.01)

        loop = make_loop(model, *arguments, **keywords)
        model.register_forward_hook(wait)
        return loop

    return usual(make_held)


def start_held(programs, **settings):
    folder = programs.project.folder
    (folder / "hold").touch()
    run = programs.start(held, **settings, **EXACT)
    wait_until(lambda: len(list(folder.glob("held *"))) == 3 and 10 in run.checkpoints(), "the workers wait")
    return run


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_losing_all_workers_goes_on_from_a_checkpoint(programs, calm, stage):
    expected = calm_result(calm, programs, stage)
    run = start_held(programs, trainer__zero_stage=stage)
    for pid in run.workers():
        os.kill(pid, signal.SIGKILL)
    os.unlink("hold")
    assert_same_bits(programs.finish(run).result, expected)
    assert run.column("step", "rollback") == [10]


def test_survivors_start_again_when_every_copy_of_some_state_is_lost(programs, calm):
    expected = calm_result(calm, programs, 1)
    run = start_held(programs, recovery__mirrors=0)
    os.kill(run.workers()[1], signal.SIGKILL)
    os.unlink("hold")
    assert_same_bits(programs.finish(run).result, expected)
    assert run.column("step", "rollback") == [10]


def test_a_killed_job_resumes_on_other_workers(programs, calm):
    expected = calm_result(calm, programs, 1)
    run = start_held(programs)
    run.kill_all()
    os.unlink("hold")
    resumed = programs.train(held, 2, "--resume", run.out, **EXACT)
    assert resumed.column("step") == list(range(11, 26))

    # A program that resumes makes its first evaluation anew, with the checkpoint's weights.
    assert_same_bits([resumed.result[index] for index in (0, 1, 3)], [expected[index] for index in (0, 1, 3)])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_takes_a_checkpoint_at_the_next_steps_end(programs, calm, number):
    expected = calm_result(calm, programs, 1)
    run = start_held(programs)
    os.kill(run.workers()[1], number)
    os.unlink("hold")
    wait_until(lambda: {13, 14} & set(run.column("step", "checkpoint")), "there is a checkpoint")
    assert_same_bits(programs.finish(run).result, expected)


def loaded_by_workers(make_loop):
    model, optimizer, _ = ingredients()
    loader = DataLoader(samples(4000), batch_size=4, num_workers=1, multiprocessing_context="fork")
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(1000):
        for step in loop.steps():
            while loop.global_step == 3 and not os.path.exists("go"):
                open(f"held {loop.rank}", "w").close()
                time.sleep(0.01)
            train_step(step, model, optimizer)


def test_a_batch_systems_signal_to_every_process_spares_the_loaders_workers(project):
    run = Programs(project, [sys.executable]).start(loaded_by_workers, 2)
    wait_until(lambda: len(list(project.folder.glob("held *"))) == 2, "the workers wait")
    run.signal_all(signal.SIGTERM)
    wait_until(lambda: "waiting for the last checkpoint" in run.stderr, "the job is cancelled")
    (project.folder / "go").touch()
    assert run.finish(130).checkpoints() == [run.last("step")["step"]] and "Traceback" not in run.stderr
