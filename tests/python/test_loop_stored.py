"""Checkpoints that a Loop has stored must resume in every later release.

Each of tests/stored/loop-* is from `stored_program` on 3 workers, stopped by `max_steps` in its second epoch.
Their pickles name classes of troupe._loop, so those names are part of the format.
"""

import pytest
import torch
import troupe
from harness import ROOT
from looping import alone, assert_close, classifier, loss_of, samples, train_step
from torch.utils.data import DataLoader


class StepCounter(troupe.Callback):
    steps = 0

    def on_train_batch_end(self, trainer, module):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def stored_program(make_loop):
    model, counter, scores = classifier(), StepCounter(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(samples(), 4, shuffle=True)
    keep = {"scheduler": scheduler, "scores": scores}
    loop = make_loop(model, optimizer, loader, keep=keep, callbacks=[counter, "early_stopping"])
    for _ in loop.epochs(3):
        scores.append(sum(loop.map(lambda batch: loss_of(model, batch), DataLoader(samples(8, 1), 4))))
        loop.log("val_loss", scores[-1])
        for step in loop.steps():
            train_step(step, model, optimizer)
        scheduler.step()
    return model.state_dict(), scores, counter.steps


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/stored").glob("loop-*")), ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes(programs, stored):
    run = programs.train(stored_program, 2, "--resume", stored)
    assert run.column("step") == list(range(8, 16))
    assert_close(run.result, alone(stored_program))
