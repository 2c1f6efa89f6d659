"""A newcomer runs the program's own code on its way to the job's position. That must change no result."""

import pytest
import torch
import troupe
from looping import (
    alone,
    assert_close,
    assert_same_bits,
    classifier,
    die_once,
    ingredients,
    kill_at,
    loss_of,
    plain,
    samples,
    survives,
    train_step,
)
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from troupe._loop.keep_history import KeepHistory, put_back


def breaking(make_loop, closer):
    """After each `break` it changes the state, and only then lets the Loop close that section."""
    model, optimizer, loader = ingredients()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loop = make_loop(model, optimizer, loader, batches_per_step=3, keep=[scheduler])
    held = []
    for _ in range(3):
        steps = loop.steps()
        held += [steps] * (closer == "held")
        for step in steps:
            train_step(step, model, optimizer)
            if loop.global_step == 4:
                die_once("in the second")
            if step.index == 2:
                break
        del steps
        scheduler.step()
        model[0].bias.data += 0.1
        if closer == "a call":
            loop.map(len, loader)
    if loop.is_main:
        die_once("at the end")
    return model.state_dict(), scheduler.get_last_lr()


@pytest.mark.parametrize("closer", ["a call", "the next section", "held"])
def test_the_code_after_a_break_has_its_effect_once(programs, closer):
    run = programs.train(breaking, 1, given={"closer": closer}, kills=["in the second", "at the end"])
    assert_close(run.result, plain(breaking, closer=closer))


def with_progress_bar(make_loop, stop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(1):
        bar = loop.steps()
        for step in bar:
            train_step(step, model, optimizer)
            if loop.global_step == stop:
                break
        break
    loop.close()
    return model.state_dict()


def test_a_program_that_holds_its_iterator_repeats_no_update():
    alone(with_progress_bar, stop=2, out="first")
    assert_same_bits(alone(with_progress_bar, stop=4, resume="first"), alone(with_progress_bar, stop=4))


def annealing(make_loop, has_epochs):
    model, optimizer, loader = ingredients()
    counts, losses = {"seen": 0}, []
    loop = make_loop(model, optimizer, loader, keep=[counts, losses])
    for _ in loop.epochs(4) if has_epochs else range(4):
        factor = 1 / (1 + counts["seen"] + loop.global_step + sum(losses))
        for step in loop.steps():
            for batch in step:
                step.backward(factor * loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            counts["seen"] += 1
            losses.append(step.loss)
            kill_at(loop, 11)
        assert len(losses) == loop.global_step
    return model.state_dict()


@pytest.mark.parametrize("has_epochs", [True, False])
def test_a_variable_from_keep_and_the_step_is_the_others(programs, has_epochs):
    survives(programs, annealing, given={"has_epochs": has_epochs})


def test_a_list_that_grows_is_stored_once():
    history, kept = KeepHistory(), {"scores": [], "best": {"epoch": 0, "weights": torch.ones(2)}}
    for section in range(3):
        kept["scores"].append({"loss": section})
        kept["best"]["epoch"] = section
        history.note_section(section, kept)
    assert history.changes[2] == ({("best", "epoch"): 2}, {("scores",): [{"loss": 2}]})

    scores = kept["scores"]
    put_back(history.after_section(1), kept)
    assert_close(kept, {"scores": [{"loss": 0}, {"loss": 1}], "best": {"epoch": 1, "weights": torch.ones(2)}})
    assert kept["scores"] is scores


def thawing(make_loop, epochs=3):
    model = classifier()
    optimizer = torch.optim.Adam(model[4].parameters(), 0.01)
    loop = make_loop(model, optimizer, DataLoader(samples(), 4))
    for epoch in loop.epochs(epochs):
        if epoch == 1:
            optimizer.add_param_group({"params": model[0].parameters()})
        if epoch > 0:
            optimizer.param_groups[1]["lr"] = 0.01 / epoch
        for step in loop.steps():
            train_step(step, model, optimizer)
    return model.state_dict()


@pytest.mark.parametrize("steps", [7, 12])
def test_a_program_may_add_a_group_that_the_job_has(steps):
    alone(thawing, max_steps=steps, out="first")
    assert_same_bits(alone(thawing, resume="first"), alone(thawing))


def pruning(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for epoch in loop.epochs(3):
        if epoch == 1:
            prune.l1_unstructured(model[0], "weight", 0.5)
        for step in loop.steps():
            train_step(step, model, optimizer)


def test_a_model_that_an_earlier_epoch_has_changed_is_refused():
    alone(pruning, max_steps=12, out="first")
    with pytest.raises(troupe.Refused, match="the buffer 0.weight_mask.*before the Loop"):
        alone(pruning, resume="first")


def looking_ahead(make_loop):
    """The code between its inner loops needs a gradient, and leaves a variable for the code after them."""
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for _ in loop.epochs(2):
        for step in loop.steps():
            for batch in step:
                step.backward(loss_of(model, batch))
            shift = 0.1 * model[0].bias.grad
            model[0].bias.data += shift
            optimizer.zero_grad()
            train_step(step, model, optimizer)
            model[0].bias.data -= shift
            if loop.global_step == 4:
                die_once("after a checkpoint")
    return model.state_dict()


def test_no_checkpoint_is_taken_between_a_steps_inner_loops(programs):
    run = programs.train(looking_ahead, 1, kills=["after a checkpoint"], checkpoint__every_steps=1)
    assert_close(run.result, plain(looking_ahead, batches_per_step=1))


def scaled_twice(make_loop):
    model, optimizer, loader = ingredients()
    scaler = torch.amp.GradScaler("cpu")
    loop = make_loop(model, optimizer, loader, keep=[scaler])
    for step in loop.steps():
        for _ in range(2):
            for batch in step:
                step.backward(scaler.scale(loss_of(model, batch)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            kill_at(loop, 2)
    return model.state_dict()


def test_a_newcomer_may_enter_between_a_steps_inner_loops(programs):
    assert_close(programs.train(scaled_twice, 3, kills=["worker"]).result, plain(scaled_twice))


def logging_late(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        for batch in step:
            if step.index == 6:
                die_once("in a pass")
            step.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        loop.log("taken", loop.global_step)


def test_a_rollback_loses_no_logged_value(programs):
    run = programs.train(logging_late, 1, kills=["in a pass"], checkpoint__every_steps=1)
    assert {step for step, _ in run.metric("taken")} == set(range(1, 14))
