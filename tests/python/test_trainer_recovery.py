"""Killed workers, resuming, and clusters."""

import os
import sys

import pytest
import torch
import troupe
from harness import wait_until
from plain import Duck, Stream, Victim, WaitForNewcomer, column, metric, samples
from torch import nn

pytestmark = pytest.mark.usefixtures("forked_workers")

EXACT = {"batch_size": 12, "micro_batch_size": 2, "exact": True, "clip_grad_norm": 1}
DATA = Stream(samples(40), noise=0.1), samples(9, seed=1)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_with_dropout_the_bits_are_the_same_after_kills_and_after_resuming():
    reference, undisturbed = troupe.Trainer(max_epochs=6, **EXACT), Duck(nn.Dropout(0.3))
    torch.manual_seed(7)
    reference.fit(undisturbed, *DATA)

    trainer, victim = (
        troupe.Trainer(workers=(1, 3), max_steps=14, **EXACT),
        Victim({3: 0, 10: 1}, nn.Dropout(0.3)),
    )
    torch.manual_seed(7)
    trainer.fit(victim, *DATA)
    assert column(trainer, "step") == list(range(1, 15)) and not column(trainer, "step", "rollback")
    pids = [{worker["pid"] for worker in workers} for workers in column(trainer, "workers", "membership")]
    assert len(pids[0] & pids[1]) == 2 and os.path.exists("killed-10")
    assert metric(trainer, "train_loss_epoch")[:3] == pytest.approx(metric(reference, "train_loss_epoch")[:3])

    resumed = Duck(nn.Dropout(0.3))
    torch.manual_seed(8)  # the checkpoint's counts
    troupe.Trainer(workers=3, zero_stage=3, max_epochs=6, **EXACT).fit(resumed, *DATA, resume=trainer.out)
    assert_identical(resumed, undisturbed)


@pytest.mark.parametrize("data", [samples(48), Stream(samples(48))], ids=["a dataset", "a stream"])
def test_a_job_resumes_on_workers_that_cut_its_steps_differently(data):
    modules, first = [Duck(), Duck()], troupe.Trainer(workers=2, max_epochs=1, batch_size=8, seed=1)
    first.fit(Duck(), data)
    troupe.Trainer(workers=3, max_epochs=2, batch_size=8).fit(modules[0], data, resume=first.out)
    troupe.Trainer(max_epochs=2, batch_size=8, seed=1).fit(modules[1], data)
    torch.testing.assert_close(*(each.state_dict() for each in modules))


class UntilAllHaveJoined(WaitForNewcomer):
    def on_train_epoch_end(self, trainer, module):
        means = trainer.all_gather(module.net[1].running_mean + module.net[0].weight.sum())
        assert all(torch.equal(mean, means[0]) for mean in means)
        trainer.should_stop = trainer.global_step > self.step and trainer.world_size == self.workers


class WaitForCheckpoint:
    """A checkpoint is written in the background, so without this a kill in step 6 might come before it."""

    def __init__(self, out):
        self.folder = os.path.abspath(f"{out}/checkpoints/step-4")

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 5:
            wait_until(lambda: os.path.exists(self.folder), "the checkpoint of step 4 is whole")


def test_buffers_and_callbacks_state_reach_a_newcomer_and_survive_a_rollback():
    for mirrors in (1, 0):
        counter, out = UntilAllHaveJoined(7, 2), f"out-{mirrors}"
        module = Victim({6 + mirrors: 0}, nn.BatchNorm1d(17))
        trainer = troupe.Trainer(
            workers=(1, 2) if mirrors else 2,
            mirrors=mirrors,
            max_epochs=999,
            batch_size=12,
            callbacks=[counter, WaitForCheckpoint(out)],
            out=out,
        )
        trainer.fit(module, samples(48), samples(9))
        assert column(trainer, "step", "rollback") == ([] if mirrors else [4])
        assert module.net[1].num_batches_tracked == trainer.global_step == counter.calls


def test_on_a_cluster_whose_nodes_lack_the_code(cluster):
    for name in "ab":
        cluster.add_node(name, 1, env={"TROUPE_PYTHON": sys.executable})
    here, there = Duck(), Duck()
    troupe.Trainer(max_epochs=2, seed=3, **EXACT).fit(here, *DATA)
    torch.manual_seed(7)  # the keyword counts
    trainer = troupe.Trainer(workers=2, max_epochs=2, seed=3, cluster=cluster.file, **EXACT)
    trainer.fit(there, *DATA)
    assert column(trainer, "backend", "membership") == ["gloo"]
    assert_identical(there, here)


def test_on_a_cluster_it_resumes_by_a_jobs_id(cluster):
    cluster.add_node("a", 1, env={"TROUPE_PYTHON": sys.executable})
    whole, stopped, resumed = Duck(), Duck(), Duck()
    keys = {"max_epochs": 2, "seed": 3, **EXACT}
    troupe.Trainer(**keys).fit(whole, *DATA)
    troupe.Trainer(max_steps=3, cluster=cluster.file, **keys).fit(stopped, *DATA)
    trainer = troupe.Trainer(cluster=cluster.file, **keys)
    trainer.fit(resumed, *DATA, resume="1")
    assert column(trainer, "step", "step")[0] == 4
    assert_identical(resumed, whole)


def test_the_client(cluster):
    cluster.add_node("a", 2)
    client = troupe.Client(cluster.file)
    job = client.submit("job.yaml", {"trainer.max_epochs": 1})
    assert job.wait()["state"] == "succeeded"
    assert [event["step"] for event in job.events(follow=True) if event["event"] == "step"] == [1, 2, 3, 4]
    assert (job.fetch("fetched") / "model.safetensors").exists()

    job = client.submit({"command": ["sh", "-c", "echo rank $RANK"], "workers": 2, "files": ["job.yaml"]})
    assert job.wait()["exit_code"] == 0 and job.logs(rank=1) == "rank 1\n"

    again = client.job("job").rerun({"workers": 1})
    client.submit_command(["true"], after=[again]).wait()
    assert (
        again.logs(tail=1) == "[rank 0] rank 0\n" and (again.fetch("code", code=True) / "job.yaml").exists()
    )
    assert len(client.jobs(state="succeeded", name="j*", since="1h")) == 2

    job = client.submit_command(["sleep", "1000"])
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    job.cancel()
    with pytest.raises(troupe.JobFailed, match="cancelled"):
        job.wait()
    assert sorted(each["state"] for each in client.jobs()) == ["cancelled", *["succeeded"] * 4]

    with pytest.raises(troupe.Refused, match="optimizer.lr"):
        client.submit("job.yaml", {"optimizer.lr": -1})
    with pytest.raises(troupe.Error, match="99"):
        client.job(99).status()
