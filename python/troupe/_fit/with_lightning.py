"""Hands a real LightningModule to Lightning's own Trainer, with troupe's Strategy."""

from typing import Any

from .._framework.loop import FrameworkLoop
from .._lightning.job import Extension
from .._lightning.package import package_of
from .._loop.parts import Arguments
from .._loop.shutdown import Shutdown
from ..callback import overrides
from ..errors import Refused
from ..lightning import Strategy
from .first_format import Migration
from .loaders import Loaders
from .optimization import configure, fuse
from .plan import Plan
from .worker import Worker

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
RUN_BY_CALLER = ("prepare_data", "setup", "configure_model", "teardown")


class WithLightning(Extension):
    validates_every_epoch = True

    def __init__(self, plan: Plan, loaders: Loaders, shutdown: Shutdown) -> None:
        self._plan, self._loaders, self._setting = plan, loaders, shutdown.launch.setting
        self._module = plan.task.uncompiled
        self._migration: Migration | None = None
        if self._setting("join.divide_by") != "samples":
            raise Refused("join.divide_by: a LightningModule's gradient is always averaged over the samples")

        strategy = Strategy(callbacks=[each for each in plan.callbacks if not package_of(each)])
        strategy._attached, strategy._extension = shutdown, self
        package: Any = package_of(self._module)
        callbacks = [each for each in plan.callbacks if package_of(each)]
        self.trainer = package.Trainer(
            strategy=strategy,
            accelerator=shutdown.launch.device.type,
            devices=1,
            precision=PRECISIONS[self._setting("trainer.precision")],
            max_epochs=self._setting("trainer.max_epochs") or -1,
            max_steps=self._setting("trainer.max_steps") or -1,
            limit_val_batches=plan.limit_val_batches,
            callbacks=callbacks,
            enable_checkpointing=any(isinstance(each, package.callbacks.Checkpoint) for each in callbacks),
            enable_progress_bar=any(isinstance(each, package.callbacks.ProgressBar) for each in callbacks),
            enable_model_summary=False,
            logger=False,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
        )

    def run(self) -> FrameworkLoop:
        task, loaders, nothing = self._plan.task, self._loaders, lambda *_, **__: None
        for owner in task.data_hosts:
            for name in filter(lambda name: overrides(owner, name), RUN_BY_CALLER):  # noqa: B023
                setattr(owner, name, nothing)

        has_keys = not overrides(self._module, "configure_optimizers") or "schedule" in self._plan.given
        if self._plan.stage == "fit" and (has_keys or task.optimizer is not None):
            self._module.configure_optimizers = self._configure_optimizers

        data: dict[str, Any] = {
            "val_dataloaders" if self._plan.stage == "fit" else "dataloaders": loaders.val
        }
        data |= {"train_dataloaders": loaders.train} if self._plan.stage == "fit" else {"verbose": False}
        if task.datamodule is not None:
            task.datamodule.train_dataloader = lambda: loaders.train
            task.datamodule.val_dataloader = lambda: [] if loaders.val is None else loaders.val
            data = {"datamodule": task.datamodule} | {key: data[key] for key in data.keys() & {"verbose"}}
        getattr(self.trainer, self._plan.stage)(task.module, **data)
        loop: FrameworkLoop = self.trainer.strategy.loop
        return loop

    def _configure_optimizers(self) -> Any:
        found = configure(self._plan.task, self._plan.given, self._setting, lambda: self._loaders.total_steps)
        return found.as_lightning_takes_it()

    def before_join(self, given: Arguments, schedulers: list[Any]) -> None:
        given.worker_class = lambda host: Worker(host, self._plan, self._loaders, self._meet_worker)
        if self._plan.stage == "fit":
            given.keep.root["order"], given.replays_schedules = self._loaders.seeds, True
            for optimizer in given.optimizers:
                fuse(optimizer)
        if self._plan.earlier:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            self._migration = Migration(self._plan, self._loaders, given.optimizers[0], schedulers, scaler)

    def _meet_worker(self, worker: Worker) -> list[Any]:
        """troupe's callbacks may log through the module, where Lightning would not let them."""
        lightnings = self._module.log

        def log(*given: Any, **options: Any) -> None:
            (worker.log if worker._host.call else lightnings)(*given, **options)

        vars(self._module)["log"] = log
        return [self._migration.as_callback(worker, self._end_migration)] if self._migration else []

    def _end_migration(self) -> None:
        assert self._migration
        for each in self.trainer.lr_scheduler_configs if self._migration.owes_epoch_schedules else ():
            if (
                each.interval == "epoch"
                and not each.reduce_on_plateau
                and self.trainer.current_epoch % each.frequency == 0
            ):
                each.scheduler.step()

    def after_start(self, loop: FrameworkLoop) -> tuple[int, int] | None:
        return self._migration.go_on(loop, may_be_at_end=False) if self._migration else None
