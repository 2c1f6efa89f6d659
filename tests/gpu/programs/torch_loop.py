"""Trains under troupe.Loop through a kill, and fails unless plain PyTorch ends with the same weights."""

import argparse
import copy
import os
import signal

import torch
import troupe
from gpu_place import IS_EMULATED
from torch import nn

BATCHES_PER_STEP = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kill", help="a file, which rank 1 removes as it dies")
parser.add_argument("--half", action="store_true", help="with autocast, a GradScaler and torch.compile")
args = parser.parse_args()


def loss_of(model, batch):
    with torch.autocast(loop.device.type, torch.float16, enabled=args.half):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def update(model, optimizer, scaler, clip):
    scaler.unscale_(optimizer)
    clip(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def equip(model):
    scaler = torch.amp.GradScaler("cuda" if torch.cuda.is_available() else "cpu", 2.0**8, enabled=args.half)
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), scaler


torch.manual_seed(0)
batches = [(x, x[:, :10].argmax(1)) for x in torch.randn(30 * BATCHES_PER_STEP, 32, 64)]
model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10))
plain = copy.deepcopy(model)
optimizer, scaler = equip(model)
compiled = torch.compile(model, disable=IS_EMULATED or not args.half)

loop = troupe.Loop(compiled, optimizer, batches, batches_per_step=BATCHES_PER_STEP, keep=[scaler])
for step in loop.steps():
    for batch in step:
        step.backward(scaler.scale(loss_of(compiled, batch)))
    if (step.index, loop.rank) == (10, 1) and os.path.exists(args.kill):
        os.unlink(args.kill)
        os.kill(os.getpid(), signal.SIGKILL)
    update(model, optimizer, scaler, loop.clip_grad_norm_)

optimizer, scaler = equip(plain.to(loop.device))
for index, batch in enumerate(batches, 1):
    scaler.scale(loss_of(plain, [each.to(loop.device) for each in batch]) / BATCHES_PER_STEP).backward()
    if index % BATCHES_PER_STEP == 0:
        update(plain, optimizer, scaler, nn.utils.clip_grad_norm_)
torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-3 if args.half else 1e-5)
