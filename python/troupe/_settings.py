"""Turns a Trainer's keywords into a job's keys. The command checks their values."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from . import _engine
from .errors import Refused, suggest

Keys = dict[str, Any]

NOT_FOR_PYTHON = ("command", "model", "data.train", "data.val", "data.normalize")
COUNTERPARTS = {
    "accelerator": "device",
    "accumulate_grad_batches": "micro_batch_size, with batch_size for the whole step",
    "default_root_dir": "out",
    "deterministic": "exact",
    "devices": "workers",
    "gradient_clip_val": "clip_grad_norm or clip_grad_value",
    "limit_train_batches": "max_steps, or a Subset",
    "log_every_n_steps": "log_every",
    "logger": "the callbacks 'csv_logger' and 'tensorboard'",
    "num_nodes": "workers and cluster",
    "num_workers": "workers",
    "strategy": "zero_stage",
    "use_gpu": "device",
}


@functools.cache
def keywords() -> dict[str, str]:
    """The dotted key that each stands for. A key also goes by its last word, and with _ for its dot."""
    found: dict[str, str] = {}
    for key in _engine.keys():
        if not key.startswith(NOT_FOR_PYTHON):
            section, _, last = key.partition(".")
            for keyword, meaning in (
                (section, section),
                (key, key),
                (key.replace(".", "_"), key),
                (last, key),
            ):
                if keyword:
                    found.setdefault(keyword, meaning)
    return found


def look_up(job: Keys, key: str) -> Any:
    section, _, last = key.partition(".")
    value = job.get(section)
    if not last:
        return value
    return value.get(last) if isinstance(value, dict) else None


def put(job: Keys, key: str, value: object) -> None:
    section, _, last = key.partition(".")
    if key.startswith(NOT_FOR_PYTHON):
        raise Refused(f"{key} is not for a Python job, whose model and data are the arguments of fit")
    if look_up(job, key) is not None or (last and not isinstance(job.setdefault(section, {}), dict)):
        raise Refused(f"{key} is given twice")
    if last:
        job[section][last] = copy.copy(value)
    else:
        job[section] = copy.copy(value)


def job_of(
    settings: Mapping[str, Any], owner: str = "Trainer", counterparts: Mapping[str, str] = COUNTERPARTS
) -> Keys:
    job: Keys = {}
    for keyword, value in settings.items():
        key = keywords().get(keyword)
        if key is None:
            advice = (
                f"; use {counterparts[keyword]}"
                if keyword in counterparts
                else suggest(keyword, keywords(), 0.8)
            )
            raise Refused(f"{owner} has no keyword {keyword!r}{advice}")

        if key == "workers" and isinstance(value, tuple) and len(value) == 2:
            put(job, key, {"min": value[0], "max": value[1]})
        elif key == "optimizer" and isinstance(value, str):
            put(job, "optimizer.name", value)
        elif isinstance(value, Mapping) and "." not in key:
            for inner, each in value.items():
                put(job, f"{key}.{inner}", each)
        elif value is not None:
            put(job, key, value)
    return job
