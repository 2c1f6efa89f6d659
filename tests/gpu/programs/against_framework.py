"""Trains with a framework by itself, and then on three of troupe's workers, which write error.json.

against_framework.py lightning|transformers plain|troupe
"""

import math
import sys

import torch
import troupe
import workloads
from gpu_place import report
from torch.utils.data import DataLoader

IS_PLAIN = sys.argv[2] == "plain"
BATCH = workloads.BATCH * (3 if IS_PLAIN else 1)


def weights_of(model):
    return torch.cat([each.detach().flatten().cpu() for each in model.parameters()])


def lightning():
    """Returns the first weights, the trained model, and whether this is the main worker."""
    module = workloads.lightning_module()
    first = weights_of(module)
    trainer = workloads.lightning_trainer(None if IS_PLAIN else troupe.lightning.Strategy(), max_epochs=2)
    trainer.fit(module, DataLoader(workloads.samples(100), BATCH))
    return first, module, trainer.is_global_zero


def transformers():
    import transformers

    kind = transformers.Trainer if IS_PLAIN else troupe.transformers.Trainer
    trainer = workloads.transformers_trainer(kind, BATCH, steps=8, gradient_accumulation_steps=2)
    first = weights_of(trainer.model)
    trainer.train()
    return first, trainer.model, trainer.is_world_process_zero()


first, model, is_main = globals()[sys.argv[1]]()
if IS_PLAIN:
    torch.save(weights_of(model), "plain.pt")
elif is_main:
    expected = torch.load("plain.pt")
    error = float((weights_of(model) - expected).norm() / (expected - first).norm())
    report("error", error if math.isfinite(error) else None)
