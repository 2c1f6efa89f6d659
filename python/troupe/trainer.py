"""The Trainer: describes a job, hands it to troupe's executors, and takes the weights back."""

import copy
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from . import _bundle, _launch
from ._command import PathLike
from ._describe import call_all, describe, hosts_of
from ._settings import Keys, job_of, look_up
from ._task import ExtraState, Task, uncompiled
from .callback import split_callbacks
from .client import Record
from .errors import Refused
from .worker import Worker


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
        **keys: Any,
    ) -> None:
        self._job = job_of(keys)
        self._out, self._cluster, self._resume = out, cluster, resume
        self._callbacks, plugins = split_callbacks(callbacks)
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
        out = self._run("fit", Task(module, loss, optimizer, datamodule), train, val, resume or self._resume)

        last = out / _bundle.LAST_WEIGHTS
        load_weights(module, last if last.exists() else out / "model.safetensors")
        if (out / _bundle.EXTRA_STATES).exists():
            ExtraState(module).set(pickle.loads((out / _bundle.EXTRA_STATES).read_bytes()))
        if (out / _bundle.CALLBACK_STATES).exists():
            for index, state in pickle.loads((out / _bundle.CALLBACK_STATES).read_bytes()).items():
                if index < len(self._callbacks):  # the rest are the module's own
                    self._callbacks[index].load_state_dict(state)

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

    def _run(self, stage: str, task: Task, train: Any, val: Any, resume: PathLike | None) -> Path:
        if not isinstance(task.module, nn.Module):
            raise Refused(f"expected an nn.Module, found a {type(task.module).__name__}")
        if self._out is not None and self.out is None:
            _launch.check_unused(Path(self._out))

        job = {"name": task.module_class.__name__.lower(), **copy.deepcopy(self._job)}
        bundle = describe(stage, task, train, val, list(self._callbacks), job)
        bundle.plan.keeps_compiled_names = resume is not None and has_compiled_names(Path(resume))
        if self._cluster is None and not torch.cuda.is_available():
            keep_off_gpus(job)

        with tempfile.TemporaryDirectory(prefix="troupe-") as scratch:
            _bundle.save(bundle, Path(scratch), self._cluster is not None)
            relative = os.path.relpath(os.path.realpath(scratch))  # only such paths are uploaded
            job["python"] |= {"bundle": relative if self._cluster else scratch, "interpreter": sys.executable}
            out = self._launch(stage, job, [] if resume is None else [f"--resume={os.fspath(resume)}"])

        with Worker(bundle.plan, task)._attached():
            call_all(hosts_of(task), "teardown", stage)
        return out

    def _launch(self, stage: str, job: Keys, flags: list[str]) -> Path:
        """The first call gets `out` itself, and each later one a folder in it."""
        if self._out is None:
            out = _launch.claim_folder(Path("runs"), str(job["name"]))
        else:
            out = _launch.claim_folder(Path(self._out), stage) if self.out else Path(self._out)

        try:
            if self._cluster is None:
                _launch.run_here(job, flags, out)
            else:
                _launch.run_on_cluster(job, flags, out, self._cluster)
        finally:
            if events := _launch.read_events(out):
                self.out, self.callback_metrics = out, _launch.latest_metrics(events)
                self.global_step = next((event["step"] for event in events[::-1] if "step" in event), 0)
        return out


def has_compiled_names(resume: Path) -> bool:
    """The first release stored tensors under such names, and a job that resumes cannot rename them."""
    for folder in (".", "step-*", "checkpoints/step-*"):
        for path in resume.glob(f"{folder}/shard-*.safetensors"):
            with suppress(SafetensorError, OSError), safe_open(path, "pt") as shard:  # troupe names damage
                if any("_orig_mod." in name for name in shard.keys()):
                    return True
    return False


def load_weights(module: nn.Module, path: Path) -> None:
    """A buffer may have been None, or of another shape."""
    state = {uncompiled(name): value for name, value in module.state_dict().items()}
    with safe_open(path, "pt") as stored:
        for key in stored.keys():
            name, value = uncompiled(key), stored.get_tensor(key)
            owner, _, attribute = name.rpartition(".")
            if attribute == "_extra_state":  # which is for set_extra_state
                continue
            if name in state and state[name].shape == value.shape:
                state[name].copy_(value)
            else:
                setattr(module.get_submodule(owner), attribute, value.clone())


def keep_off_gpus(job: Keys) -> None:
    """troupe may see a GPU that this PyTorch cannot use."""
    if (
        str(job.get("device")).lower() == "cuda"
        or job.get("backend") == "nccl"
        or look_up(job, "resources.gpus")
    ):
        raise Refused("the job asks for GPUs, and torch.cuda.is_available() is False here")
    if str(job.get("device", "auto")).lower() == "auto":
        job["device"] = "cpu"
