"""Counts where the host waits for the GPU in a step. Each worker writes waits-PID.json.

    count_waits.py loop|resident|lightning|transformers    under `troupe run`
    count_waits.py trainer WORKERS                         by itself

It sees PyTorch's waits, and not the engine's own.
"""

import sys

import torch
import troupe
import wait_meter
import workloads
from gpu_place import DEVICE, IS_EMULATED
from torch import nn
from torch.utils.data import DataLoader
from troupe import _launch

STEPS = wait_meter.LAST_STEP + 1
DATA = workloads.samples(STEPS * 3 * workloads.BATCH)


def loop(loader=None):
    model = workloads.Network(nn.BatchNorm1d).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE.type)
    loader = loader or DataLoader(DATA, workloads.BATCH, shuffle=True)
    loop = troupe.Loop(model, optimizer, loader, batches_per_step=3, keep=[scaler])
    for step in loop.steps():
        for x, y in step:
            step.backward(scaler.scale(nn.functional.cross_entropy(model(x), y)))
        scaler.unscale_(optimizer)
        loop.log("norm", loop.clip_grad_norm_(1.0))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def resident():
    """The batches are on the GPU from the start."""
    loop([[each.to(DEVICE) for each in batch] for batch in DataLoader(DATA, workloads.BATCH)])


class Metered(workloads.Module):
    def on_fit_start(self):
        wait_meter.start()


def start_workers_as_this_process():
    """Under the same emulation."""
    emulation = [sys.modules["emulated_gpu"].__file__] if IS_EMULATED else []
    _launch.LOCAL_PYTHON = [sys.executable, *emulation]
    if IS_EMULATED:
        torch.cuda.is_available = lambda: True  # which troupe.Trainer asks first


def trainer(workers):
    keys = {"batch_size": 3 * workloads.BATCH, "micro_batch_size": workloads.BATCH, "precision": "fp16"}
    trainer = troupe.Trainer(workers=int(workers), resources={"gpus": 1}, max_epochs=1, out="out", **keys)
    trainer.fit(Metered(nn.BatchNorm1d), DATA)


def lightning():
    from lightning.pytorch.plugins import MixedPrecision

    precision = MixedPrecision("16-mixed", DEVICE.type, torch.amp.GradScaler(DEVICE.type))
    strategy = troupe.lightning.Strategy(batches_per_step=3)
    trainer = workloads.lightning_trainer(strategy, max_epochs=1, plugins=precision)
    trainer.fit(workloads.lightning_module(norm=nn.BatchNorm1d), DataLoader(DATA, workloads.BATCH))


def transformers():
    kind = troupe.transformers.Trainer
    workloads.transformers_trainer(lambda *given: kind(*given, batches_per_step=3), 2, STEPS).train()


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        start_workers_as_this_process()
    wait_meter.start()
    globals()[sys.argv[1]](*sys.argv[2:])
