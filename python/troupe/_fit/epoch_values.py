"""Reduces over an epoch what callbacks log, and modules that are not LightningModules."""

from collections.abc import Callable
from typing import Any

import torch

from .._framework.effects import REDUCTIONS, reduction_of
from .._framework.metric_updates import BATCH_VALUE, is_metric
from ..errors import Refused

Emit = Callable[[str, Any], None]


class EpochValues:
    """A `stage` is "train" or "validation" within a batch of that, and otherwise None."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[str, bool, float, float]] = {}  # see `_add`
        self._metrics: dict[tuple[str | None, str], tuple[Any, bool, bool]] = {}  # with on_step and on_epoch

    def log(
        self, emit: Emit, stage: str | None, samples: int, name: str, value: Any, options: dict[str, Any]
    ) -> None:
        on_step, on_epoch = options.get("on_step"), options.get("on_epoch")
        on_step = stage == "train" if on_step is None else on_step and stage is not None
        on_epoch = stage != "train" if on_epoch is None else on_epoch
        if is_metric(value):
            self._metrics[stage, name] = value, on_step, on_epoch and stage is not None
            value = value.compute() if stage is None else vars(value)[BATCH_VALUE]
        elif on_epoch and stage:
            weight = options.get("batch_size") or samples
            self._add((stage, name), reduction_of(options), on_step, value, weight)

        for each in [name, *[f"{name}_step"] * on_epoch] if on_step else [name] * (stage is None):
            if value is not None:
                emit(each, value)

    def _add(self, key: tuple[str, str], reduction: str, is_forked: bool, value: Any, weight: float) -> None:
        if reduction not in ("mean", "avg", *REDUCTIONS):
            raise Refused(f"log: reduce_fx must be mean, sum, min or max, and not {reduction}")
        number = float(value.detach() if torch.is_tensor(value) else value)
        number *= 1 if reduction in REDUCTIONS else weight
        if earlier := self._totals.get(key):
            number, weight = REDUCTIONS.get(reduction, sum)([earlier[2], number]), earlier[3] + weight
        self._totals[key] = reduction, is_forked, number, weight

    def end(self, emit: Emit, stage: str) -> None:
        values = {
            name: (total if reduction in REDUCTIONS else total / weight, is_forked)
            for (of, name), (reduction, is_forked, total, weight) in self._totals.items()
            if of == stage
        }
        values |= {
            name: (metric.compute(), on_step)
            for (of, name), (metric, on_step, on_epoch) in self._metrics.items()
            if of == stage and on_epoch
        }
        self._totals = {key: each for key, each in self._totals.items() if key[0] != stage}
        for name, (value, is_forked) in values.items():
            for each in [name, *[f"{name}_epoch"] * is_forked]:
                emit(each, value)

    def reset_metrics(self, stage: str) -> None:
        """After the hooks that end it, which may still compute them."""
        for key in [key for key in self._metrics if key[0] in (stage, None)]:
            self._metrics.pop(key)[0].reset()

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state["totals"]
