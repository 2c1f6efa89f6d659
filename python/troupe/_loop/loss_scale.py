"""A GradScaler's scale. On a GPU, its own `get_scale` waits."""

from typing import Any

import torch

from . import transfers


class LossScale:
    """As it is before a step's passes. The number costs no wait after the step's vote."""

    def __init__(self, scaler: Any, device: torch.device) -> None:
        self.factor: float | torch.Tensor = 1.0  # to multiply a loss by
        self._on_host: torch.Tensor | None = None
        if scaler is None or not scaler.is_enabled():
            return
        if device == transfers.CPU:
            self.factor = scaler.get_scale()
        else:
            self.factor = scale = scaler.scale(torch.ones((), device=device))
            self._on_host = transfers.download(scale)

    def __float__(self) -> float:
        if self._on_host is None:
            return float(self.factor)
        transfers.wait()
        return float(self._on_host)
