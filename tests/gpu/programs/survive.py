"""Trains in exact mode through trouble in rank 1, and writes the digest of its weights to weights.json.

    survive.py none|kill|fault|memory

Its result also depends on numbers that are drawn on the GPU, and on kernels that have random variants.
"""

import hashlib
import os
import signal
import sys

import torch
import troupe
from gpu_place import DEVICE, IS_EMULATED, is_first_here, report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TROUBLE = sys.argv[1]
WIDTH = 32 if IS_EMULATED else 2048
HEADROOM = 1.1  # of the memory that training has taken


def fault():
    """A kernel's assertion fails, after which every call of the process does."""
    if IS_EMULATED:
        sys.modules["emulated_gpu"].strike_fault()
    torch.zeros(1, device=DEVICE)[torch.full((1,), 5, device=DEVICE)].item()


def limit_memory():
    """The engine's buffers count too, since they come from PyTorch's allocator."""
    if not IS_EMULATED:
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(HEADROOM * torch.cuda.max_memory_reserved() / total)


torch.manual_seed(0)
data = TensorDataset(torch.randn(144, 3, 8, 8), torch.randint(10, (144,)))
hidden = [layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))]
convolution = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(180, WIDTH)
model = nn.Sequential(*convolution, *hidden, nn.Linear(WIDTH, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

loop = troupe.Loop(model, optimizer, DataLoader(data, 8, shuffle=True), batches_per_step=3)
for _ in loop.epochs(2):
    for step in loop.steps():
        for x, y in step:
            step.backward(nn.functional.cross_entropy(model(x), y))
            if (loop.global_step, loop.rank) == (4, 1) and is_first_here("trouble"):
                fault() if TROUBLE == "fault" else os.kill(os.getpid(), signal.SIGKILL)
        model[0].bias.grad += torch.randn_like(model[0].bias)
        optimizer.step()
        optimizer.zero_grad()
        if loop.global_step == 3 and TROUBLE == "memory":
            limit_memory()

if loop.is_main:
    contents = b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())
    report("weights", hashlib.sha256(contents).hexdigest())
