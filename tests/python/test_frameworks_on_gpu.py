"""The trainers on a GPU, as far as PyTorch's CPU and the CUDA simulation can stand for one."""

import json
from pathlib import Path

import count_waits
import emulated_gpu
import pytest
import torch
import troupe
import workloads
from frameworks import Jobs, assert_alike, plain
from gpu_simulation import needs_toolkit
from lightning_cases import WITHOUT_WARNINGS
from on_gpu import simulate, waits_in
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

pytestmark = [needs_toolkit, WITHOUT_WARNINGS]
ONE_WAIT = {"transfers.py:wait": 1}


@pytest.fixture
def python(python_with_frameworks, monkeypatch):
    python = simulate(monkeypatch, python_with_frameworks)
    monkeypatch.setattr("troupe._launch.LOCAL_PYTHON", python)
    monkeypatch.setattr("troupe._launch.ask_for_gpus", lambda job, is_here: job.update(resources={"gpus": 1}))
    return python


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_frameworks_step_waits_once(project, python, kind):
    project.command("run", "-n2", "--set=device=cuda", "--", *python, count_waits.__file__, kind).finish()
    assert waits_in(project.folder) == [ONE_WAIT] * 2


def test_a_trainers_step_waits_once(project, python):
    count_waits.trainer(2)
    assert waits_in(project.folder) == [ONE_WAIT] * 2


def masked_later(setting):
    """Targets are ignored only from the fourth step on, and a tensor is changed behind autograd's back."""
    data, module = workloads.samples(72), workloads.lightning_module()
    data.tensors[1][36::7] = -100

    def cool(*_):
        if module.global_step == 4:
            module.temperature.data.mul_(0.5)

    module.network.register_forward_pre_hook(cool)
    strategy = None if setting.is_plain else troupe.lightning.Strategy(batches_per_step=3)
    trainer = workloads.lightning_trainer(strategy, on_cpu=True, max_epochs=1)
    trainer.fit(module, DataLoader(data, 4 * setting.scale))
    setting.is_main = trainer.is_global_zero
    return module.state_dict(), module.temperature, trainer.callback_metrics


def test_a_count_that_was_assumed_wrongly_makes_the_step_again(project, python):
    run = Jobs(project, python).train(masked_later, 2, device="cuda")
    assert_alike(run.result, plain(masked_later))


def settings():
    cudnn = torch.backends.cudnn
    return [torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark]


class Reporting(troupe.Callback):
    def on_fit_start(self, trainer, module):
        Path(f"rank-{trainer.rank}").write_text(json.dumps([trainer.local_rank, *settings()]))


@pytest.fixture
def changed_settings():
    torch.set_float32_matmul_precision("high")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        yield
    torch.set_float32_matmul_precision("highest")


def test_workers_have_the_callers_settings_and_a_local_rank(forked_workers, changed_settings):
    trainer = troupe.Trainer(workers=2, max_steps=1, batch_size=4, callbacks=[Reporting()])
    trainer.fit(workloads.Network(), workloads.samples(4), loss=nn.functional.cross_entropy)
    for rank in range(2):
        assert json.loads(Path(f"rank-{rank}").read_text()) == [rank, "high", False, True]


def test_a_fused_optimizer_gets_aligned_gradients(python):
    """With one pass and no hook, it reads the engine's own buffer where it can."""
    ours, data = workloads.Network(), workloads.samples(8)
    troupe.Trainer(max_steps=2, batch_size=4).fit(
        ours, data, loss=nn.functional.cross_entropy, optimizer=torch.optim.Adam
    )
    assert not torch.equal(ours.layers[0].bias, workloads.Network().layers[0].bias)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def fit_with_hook(setting, kind):
    """One hook needs its batch on the host. The other changes a batch that lies on the GPU, in place."""
    data, module = workloads.samples(72), workloads.lightning_module()
    data.tensors[1][36::7] = -100
    loader = DataLoader(data, 4 * setting.scale)
    if kind == "before the transfer":
        type(module).on_before_batch_transfer = lambda _, batch, __: [batch[0] - torch.arange(6.0), batch[1]]
    else:
        type(module).on_after_batch_transfer = lambda _, batch, __: [batch[0].mul_(2), batch[1]]
        device = emulated_gpu.GPU if emulated_gpu.is_installed else "cpu"
        loader = DataLoader(Stream([[each.to(device) for each in batch] for batch in loader]), None)

    strategy = None if setting.is_plain else troupe.lightning.Strategy(batches_per_step=3)
    trainer = workloads.lightning_trainer(strategy, on_cpu=True, max_epochs=1)
    trainer.fit(module, loader)
    setting.is_main = trainer.is_global_zero
    return module.state_dict()


def before_the_transfer(setting):
    return fit_with_hook(setting, "before the transfer")


def after_the_transfer(setting):
    return fit_with_hook(setting, "after the transfer")


@pytest.mark.parametrize("program", [before_the_transfer, after_the_transfer])
def test_a_transfer_hook_gets_the_batch_that_it_would_in_one_process(project, python, program):
    assert_alike(Jobs(project, python).train(program, 1, device="cuda").result, plain(program))
