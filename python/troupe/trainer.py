"""The Trainer: checks a job, starts its workers, and takes the weights back. docs/python.md is the manual."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from . import _engine, _launch
from ._command import PathLike
from ._fit.first_format import find_first_format
from ._fit.main import Result, run_on_worker
from ._fit.plan import ACCEPTED, Preview, as_trainer, make_plan
from ._fit.task import Task, modules_of, uncompiled_name
from ._lightning.package import package_of
from ._loop.parts import check_count
from ._settings import job_of
from .callback import is_plugin, listed, split_callbacks
from .client import Record
from .errors import Refused


class Trainer:
    """Keywords are the job file's keys: by section (checkpoint={"keep": 1}), or by their last word (keep=1).

    `callbacks` are Python objects, or plugins as a job file names them. `out` is the results folder, by
    default runs/NAME-N. `cluster` is a cluster.yaml, to submit there in place of running here.
    """

    def __init__(
        self,
        *,
        callbacks: Any = None,
        out: PathLike | None = None,
        cluster: PathLike | None = None,
        resume: PathLike | None = None,
        limit_val_batches: int | None = None,
        **keys: Any,
    ) -> None:
        if limit_val_batches is not None:
            check_count("limit_val_batches", limit_val_batches, least=1)
        self._job = job_of(keys)
        self._out, self._cluster, self._resume, self._limit = out, cluster, resume, limit_val_batches
        _, plugins = split_callbacks([each for each in listed(callbacks) if not package_of(each)])
        self._callbacks = [each for each in listed(callbacks) if not is_plugin(each)]
        if plugins:
            self._job["callbacks"] = plugins

        # Of the latest call.
        self.out: Path | None = None
        self.callback_metrics: dict[str, float] = {}
        self.global_step = 0

    def fit(
        self,
        module: nn.Module,
        train: Any = None,
        val: Any = None,
        *,
        datamodule: Any = None,
        loss: Callable[..., torch.Tensor] | None = None,
        optimizer: Any = None,
        resume: PathLike | None = None,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
    ) -> None:
        """Trains the module, which then holds the trained weights and buffers.

        The data is a dataset, a DataLoader or a list of them. A plain nn.Module needs `loss`, of its outputs
        and the targets. `optimizer` is a torch.optim one, or a function from the parameters to what
        configure_optimizers would return. `resume` is a results folder or one checkpoint. The last three are
        Lightning's names for `train`, `val` and `resume`.
        """
        train, val = train_dataloaders if train is None else train, val_dataloaders if val is None else val
        resume = resume or ckpt_path
        if hasattr(train, "train_dataloader"):
            train, datamodule = None, train
        task = Task(module, loss, optimizer, datamodule)
        result = self._run("fit", task, train, val, resume or self._resume)

        assert self.out
        load_weights(module, self.out / "model.safetensors")
        for name, state in result.other_state.items():
            if name.endswith("_extra_state"):
                modules_of(module)[name.rpartition(".")[0]].set_extra_state(state)
        for index, callback in enumerate(self._callbacks):  # any others are the module's own
            if state := result.callback_states.get(index):
                callback.load_state_dict(state)

    def validate(
        self,
        module: nn.Module,
        val: Any = None,
        *,
        datamodule: Any = None,
        loss: Callable[..., torch.Tensor] | None = None,
    ) -> list[dict[str, float]]:
        """Returns the metrics in a list of one, as Lightning does."""
        if hasattr(val, "val_dataloader"):
            val, datamodule = None, val
        self._run("validate", Task(module, loss, None, datamodule), None, val, None)
        return [dict(self.callback_metrics)]

    def events(self) -> list[Record]:
        """The lines of the latest call's events.jsonl."""
        return _launch.read_events(self.out) if self.out else []

    def _run(self, stage: str, task: Task, train: Any, val: Any, resume: PathLike | None) -> Result:
        if not isinstance(task.module, nn.Module):
            raise Refused(f"expected an nn.Module, found a {type(task.module).__name__}")
        job = {"name": type(task.uncompiled).__name__.lower(), **copy.deepcopy(self._job)}
        plan = make_plan(stage, task, (train, val), self._callbacks, job, self._limit)
        is_jobs_id = self._cluster is not None and str(resume).isdecimal()  # as for `troupe submit`
        plan.earlier = None if resume is None or is_jobs_id else find_first_format(resume)

        folders: list[Path] = []

        def choose_out() -> Path:
            folders.append(_launch.choose_folder(self._out, self.out, str(job["name"]), stage))
            return folders[0]

        accepted = [key for key in _engine.keys() if key.startswith(ACCEPTED)]
        call, resume = functools.partial(run_on_worker, plan), None if plan.earlier else resume
        try:
            result: Result = _launch.run_call(call, accepted, job, choose_out, self._cluster, resume)
        finally:
            if folders and (events := _launch.read_events(folders[0])):
                self.out, self.callback_metrics = folders[0], _launch.latest_metrics(events)
                self.global_step = next((event["step"] for event in events[::-1] if "step" in event), 0)

        self.callback_metrics |= result.metrics
        with as_trainer(Preview(task, job), task):
            task.call_data_hosts("teardown", stage)
        return result


def load_weights(module: nn.Module, path: Path) -> None:
    """A buffer may have been None, or of another shape."""
    state = {uncompiled_name(name): value for name, value in module.state_dict().items()}
    with safe_open(path, "pt") as stored:
        for name in stored.keys():
            value, (owner, _, attribute) = stored.get_tensor(name), name.rpartition(".")
            if name in state and state[name].shape == value.shape:
                state[name].copy_(value)
            else:
                setattr(modules_of(module)[owner], attribute, value.clone())
