"""Gives batch norm the running statistics of a step's batches together, and not those of the first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._loop import transfers

Statistics = list[tuple[torch.Tensor, torch.Tensor] | None]  # by layer: the running mean and variance


class BatchNorms:
    def __init__(self, module: nn.Module) -> None:
        self.layers: list[Any] = [
            each for each in module.modules() if isinstance(each, _BatchNorm) and each.track_running_stats
        ]

    def after_pass(self) -> Statistics:
        return [
            (each.running_mean.clone(), each.running_var.clone()) if each.training else None
            for each in self.layers
        ]

    def merge(self, passes: Sequence[Statistics], samples: Sequence[int]) -> None:
        """Each pass has moved them from the same start. The spread of the batches' means is variance too."""
        for layer, found in zip(self.layers, zip(*passes, strict=True), strict=True):
            tracked = layer.num_batches_tracked  # which is not read on a GPU, since that would wait
            if len(found) == 1 or None in found or (tracked.is_cpu and not tracked):
                continue
            means, variances = (torch.stack(each) for each in zip(*found, strict=True))
            sizes = torch.tensor(samples, dtype=means.dtype, device=transfers.CPU)
            shares = transfers.upload(sizes, means.device)[:, None] / sum(samples)
            mean = (means * shares).sum(0)
            momentum = layer.momentum or 1 / (int(tracked) if tracked.is_cpu else tracked)
            variance = ((variances + (means - mean).square() / momentum) * shares).sum(0)
            for running, value in (layer.running_mean, mean), (layer.running_var, variance):
                running.copy_(value if tracked.is_cpu else value.where(tracked > 0, running))
