"""All that troupe uses of Lightning beyond its public interface."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

from .._framework.effects import shadowed
from .._framework.inspection import require_attributes
from .loaders import Combined
from .package import TRANSFER_HOOKS, package_of

EPOCH_LOOP, VAL_LOOP = "fit_loop.epoch_loop", "fit_loop.epoch_loop.val_loop"
RELOAD_EPOCH = "fit_loop._last_train_dl_reload_epoch"
COUNTERS = (
    f"{EPOCH_LOOP}.batch_progress",
    f"{EPOCH_LOOP}.scheduler_progress",
    f"{EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.step",
    f"{EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.zero_grad",
    f"{EPOCH_LOOP}.manual_optimization.optim_step_progress",
    f"{VAL_LOOP}.batch_progress",
)
FIELDS = (  # that hold plain values
    "should_stop",
    f"{EPOCH_LOOP}._batches_that_stepped",
    f"{VAL_LOOP}._has_run",
    f"{VAL_LOOP}._seen_batches_per_dataloader",
    *(f"_logger_connector._{name}_metrics" for name in ("callback", "logged", "progress_bar")),
)
BATCH_FIELDS = (  # that a newcomer takes only once it has come to the job's batch
    "accumulate_grad_batches",
    RELOAD_EPOCH,
    "_logger_connector._first_loop_iter",
    "_logger_connector._current_fx",
)
OTHERS = (
    *(f"fit_loop.{name}" for name in ("run", "setup_data", "on_advance_start", "on_advance_end")),
    *(
        f"fit_loop.{name}"
        for name in ("on_iteration_done", "epoch_progress", "_data_source", "_combined_loader")
    ),
    *(f"{EPOCH_LOOP}._{name}" for name in ("results", "should_accumulate", "num_ready_batches_reached")),
    *(f"{EPOCH_LOOP}._{name}" for name in ("broadcast_sigterm_tensor", "should_check_val_fx")),
    *(f"{VAL_LOOP}.{name}" for name in ("run", "on_run_end", "_combined_loader")),
    "_active_loop",
    "_val_check_time_interval",
    "_logger_connector.log_metrics",
    "_signal_connector.register_signal_handlers",
)
OF_MODULE = ("_on_before_batch_transfer", "_apply_batch_transfer_handler", "_log_hyperparams")
RESULT_FIELDS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


class Deferred:
    """Stands for a batch that is loaded or computed only when Lightning takes it to the device."""

    def __init__(self, take: Callable[[], Any]) -> None:
        self.take = take


def pass_deferred(module: Any, batch: Any, dataloader_idx: int = 0) -> Any:
    is_deferred = isinstance(batch, Deferred)
    return batch if is_deferred else type(module)._on_before_batch_transfer(module, batch, dataloader_idx)


def set_counts(tracker: Any, count: int) -> None:
    for field in dataclasses.fields(tracker):
        setattr(tracker, field.name, count)


class Internals:
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.package = cast(Any, package_of(trainer))
        title = f"Lightning {self.package.__version__}"
        require_attributes(title, trainer, (*COUNTERS, *FIELDS, *BATCH_FIELDS, *OTHERS))
        require_attributes(title, self.module, OF_MODULE)
        self._epoch_loop = trainer.fit_loop.epoch_loop

    def _get(self, name: str) -> Any:
        return functools.reduce(getattr, name.split("."), self.trainer)

    def _locate(self, name: str) -> tuple[Any, str]:
        owner, _, last = name.rpartition(".")
        return self._get(owner) if owner else self.trainer, last

    def _import(self, name: str) -> Any:
        return importlib.import_module(f"{self.package.__name__}.{name}")

    # Places at which Lightning calls no strategy. Each function is given the original.

    def _wrap(self, undo: ExitStack, name: str, function: Callable[..., Any]) -> None:
        undo.enter_context(shadowed(*self._locate(name), functools.partial(function, self._get(name))))

    def wrap_every_run(self, undo: ExitStack, log_metrics: Callable[..., Any]) -> None:
        self._wrap(undo, "_logger_connector.log_metrics", log_metrics)
        before_transfer = functools.partial(pass_deferred, self.module)
        undo.enter_context(shadowed(self.module, "_on_before_batch_transfer", before_transfer))
        warnings.filterwarnings("ignore", "It is recommended to use `self.log.*sync_dist=True")

    def wrap_fit(self, undo: ExitStack, run: Callable[..., Any], make_loader: Callable[..., Any]) -> None:
        """SIGTERM is troupe's, which takes a checkpoint."""
        self._wrap(undo, "fit_loop.run", run)
        self._wrap(undo, "fit_loop._data_source.dataloader", make_loader)
        self._wrap(undo, "_signal_connector.register_signal_handlers", lambda _: None)
        self._wrap(undo, f"{EPOCH_LOOP}._broadcast_sigterm_tensor", lambda _: None)

    def wrap_epochs(self, undo: ExitStack, begin: Callable[..., Any], end: Callable[..., Any]) -> None:
        self._wrap(undo, "fit_loop.on_advance_start", begin)
        self._wrap(undo, "fit_loop.on_advance_end", end)
        if self.trainer._val_check_time_interval is not None:  # by rank 0's clock
            broadcast = self.trainer.strategy.broadcast
            self._wrap(undo, f"{EPOCH_LOOP}._should_check_val_fx", lambda ask, data: broadcast(ask(data)))

    def wrap_validation(self, undo: ExitStack, end: Callable[..., Any]) -> None:
        """`end` is around the hooks that follow the last batch."""
        self._wrap(undo, f"{VAL_LOOP}.on_run_end", end)

    def validate(self) -> None:
        """After an epoch's last batch."""
        if self.trainer.enable_validation:
            self.trainer.validating = True
            self._epoch_loop.val_loop.run()
            self.trainer.training = True

    # Data

    def set_up_training_data(self, is_again: bool = False) -> None:
        if is_again:
            self.trainer.fit_loop._combined_loader = None
        self.trainer.fit_loop.setup_data()

    def reload_as_the_job_did(self, fields: dict[str, Any]) -> None:
        """A data hook may look at the epoch."""
        if self.trainer.reload_dataloaders_every_n_epochs and fields[RELOAD_EPOCH] > self._get(RELOAD_EPOCH):
            self.go_to_epoch(fields[RELOAD_EPOCH])
            self.set_up_training_data(is_again=True)

    def as_one_loader(self, loaders: Any, size: int) -> Any:
        kind = self.package.utilities.CombinedLoader
        given = loaders if isinstance(loaders, kind) else kind(loaders, "max_size_cycle")
        if given.flattened[0] is loaders:
            return loaders
        return Combined(kind(given.iterables, given._mode), given._mode, size)

    def place_of(self, loader: Any) -> tuple[int | None, float] | None:
        """Of an evaluation's loader: the index that its step is given, and how many batches are read.

        None if Lightning reads several side by side.
        """
        loop = self.trainer._active_loop
        loaders = loop._combined_loader.flattened
        if loop._combined_loader._mode != "sequential":
            return None
        index = next(index for index, each in enumerate(loaders) if each is loader)
        return index if len(loaders) > 1 else None, loop.max_batches[index]

    def has_transfer_hooks(self) -> bool:
        is_overridden = self._import("utilities.model_helpers").is_overridden
        owners = self.module, getattr(self.trainer, "datamodule", None)
        return any(is_overridden(hook, owner) for hook in TRANSFER_HOOKS for owner in owners)

    def prepare(self, batch: Any, dataloader_idx: int) -> Any:
        """As Lightning does before each step."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.module._on_before_batch_transfer(batch, dataloader_idx)
        device = self.trainer.strategy.root_device
        return self.module._apply_batch_transfer_handler(batch, device, dataloader_idx)

    def takes(self, step: Callable[..., Any], name: str, **options: Any) -> bool:
        signatures = self._import("utilities.signature_utils")
        return bool(signatures.is_param_in_hook_signature(step, name, **options))

    # Where training stands

    @property
    def epoch(self) -> int:
        return int(self.trainer.fit_loop.epoch_progress.current.processed)

    def go_to_epoch(self, epoch: int) -> None:
        """Lightning forgets any checkpoint of its own from which it was going to restart."""
        for tracker in vars(self.trainer.fit_loop.epoch_progress).values():
            set_counts(tracker, epoch)
        for loop in self.trainer.fit_loop, self._epoch_loop, self._epoch_loop.val_loop:
            loop.on_iteration_done()

    @property
    def batches_begun(self) -> int:
        """In this epoch."""
        return int(self._epoch_loop.batch_progress.current.ready)

    def mark_last_batch(self) -> None:
        self._epoch_loop.batch_progress.is_last_batch = True

    def is_accumulating(self) -> bool:
        return bool(self._epoch_loop._should_accumulate())

    def has_ended_batches(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    def counts(self) -> dict[str, tuple[int, int]]:
        """Of what is complete, in all and in this epoch."""
        return {
            name: (self._get(name).total.completed, self._get(name).current.completed) for name in COUNTERS
        }

    def set_counts(self, counts: dict[str, tuple[int, int]]) -> None:
        for name, (total, current) in counts.items():
            set_counts(self._get(name).total, total)
            set_counts(self._get(name).current, current)

    def count_steps(self, total: int, in_epoch: int) -> dict[str, tuple[int, int]]:
        """As taken, with a batch for each. Returns the counts."""
        counts = {name: (total, in_epoch) for name in COUNTERS[:-2]}
        self.set_counts(counts)
        self._epoch_loop._batches_that_stepped = total
        return counts

    def fields(self) -> dict[str, Any]:
        return {name: self._get(name) for name in (*FIELDS, *BATCH_FIELDS)}

    def set_fields(self, fields: dict[str, Any], is_in_batch: bool) -> None:
        for name in (*FIELDS, *(BATCH_FIELDS if is_in_batch else ())):
            setattr(*self._locate(name), fields[name])

    # What training has logged in this epoch

    def results(self) -> dict[str, Any]:
        def describe(result: Any) -> Any:
            meta = {name: each for name, each in vars(result.meta).items() if name != "_sync"}
            sync = {"_should": result.meta.sync.should, "rank_zero_only": result.meta.sync.rank_zero_only}
            fields = {name: vars(result)[name] for name in RESULT_FIELDS if name in vars(result)}
            return meta, sync, result.is_tensor, fields if result.is_tensor else fields | {"value": None}

        return {key: describe(each) for key, each in self._epoch_loop._results.items()}

    def set_results(self, saved: dict[str, Any]) -> None:
        source = self._import("trainer.connectors.logger_connector.result")
        results = self._epoch_loop._results
        results.clear()
        for key, (meta, sync, is_tensor, fields) in saved.items():
            metadata = source._Metadata(**meta)
            metadata.sync = source._Sync(fn=self.trainer.strategy.reduce, **sync)
            results[key] = source._ResultMetric(metadata, is_tensor)
            vars(results[key]).update(fields)
            if not is_tensor:
                results[key].value = self.module.get_submodule(metadata.metric_attribute)

    # Loggers

    def writes_files(self, logger: Any) -> bool:
        return isinstance(logger, (self.package.loggers.CSVLogger, self.package.loggers.TensorBoardLogger))

    def set_version(self, logger: Any, version: Any) -> None:
        logger._version = version

    def start_afresh(self, logger: Any) -> None:
        """A CSVLogger deletes the file that it finds."""
        logger._experiment = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            logger.save()
        if self.module._log_hyperparams:
            logger.log_hyperparams(self.module.hparams_initial)

    @functools.cached_property
    def module_fields(self) -> set[str]:
        """Those that are Lightning's own."""
        return {*vars(self.package.LightningModule()), "_hparams", "_hparams_initial", "_hparams_name"}
