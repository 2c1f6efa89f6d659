"""Searches for hyperparameters. Optuna proposes and prunes trials, and troupe runs them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._command import PathLike
from ._tune.reporting import report, results_folder
from ._tune.spaces import choice, loguniform, randint, uniform

if TYPE_CHECKING:
    import optuna

__all__ = ["choice", "loguniform", "randint", "report", "results_folder", "run", "uniform"]


def run(
    trainable: PathLike | Callable[[dict[str, Any]], Any],
    space: Mapping[str, Any],
    *,
    metric: str = "val_loss",
    mode: str | None = None,
    trials: int = 20,
    parallel: int = 1,
    study: "optuna.Study | None" = None,
    out: PathLike | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
) -> "optuna.Study":
    """Runs trials until the study has `trials` of them, `parallel` at a time.

    `trainable` is a job file, whose dotted keys `space` replaces, or a function of a dict that calls
    `report`. Each trial of a function reserves `cpus` and `gpus`, by default 1 and 0. `mode` is "min" or
    "max", and by default the study's, or "min". `out` is by default runs/tune-N. It has a folder for each
    trial, and the study unless one is given. A search with the same `out`, or the same stored study,
    continues.
    """
    from ._tune.search import search  # Optuna takes a second to import, which a trial has no use for
    from ._tune.trainables import trainable_of

    return search(trainable_of(trainable, cpus, gpus), space, metric, mode, trials, parallel, study, out)
