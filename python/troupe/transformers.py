"""transformers' own Trainer, on workers that can be lost. docs/transformers.md is the manual.

trainer = troupe.transformers.Trainer(model, arguments, train_dataset=texts)
"""

import functools
import inspect
import os
import re
import sys
from contextlib import ExitStack
from typing import Any

import transformers
from transformers.integrations.integration_utils import default_logdir

from ._command import PathLike
from ._framework import setup
from ._framework.changed_state import relocated
from ._framework.effects import Recorder, shadowed
from ._framework.evaluation import Evaluation
from ._framework.loop import FrameworkLoop
from ._loop.launch import Launch
from ._loop.parts import Arguments, check_count
from ._loop.shutdown import Shutdown, end_earlier_job
from ._settings import job_of, keywords
from ._transformers import checks, loaders, processes
from ._transformers.epoch import Epochs
from ._transformers.state import FIELDS, TrainerState, is_stock
from .callback import Callback, is_plugin
from .errors import Error, GroupChanged, Refused

LATER_FIELDS = (  # that training and evaluation add to the Trainer
    *("_own_fields", "_shutdown", "_prepared", "_prepared_loader", "_train_loader", "log", "prediction_step"),
    *("current_gradient_accumulation_steps", "model_preparation_time", "_initial_num_input_tokens_seen"),
)
# Logs that make no `metric` event, since they are the step's or one worker's.
NO_EVENT = re.compile("^(loss|learning_rate)$|_(runtime|per_second|time|flos)$")
NO_RENDEZVOUS = "no-rendezvous"  # see rpc/job/keywords.h

processes.show_largest_size()


class Resized(Exception):
    """The job's checkpoint has steps of another size than the Trainer has counted with."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It also takes the job file's keys as keywords, as a Loop does, and troupe's plugins in `callbacks`.

    `batches_per_step` is how many batches make one step of accumulation, by default the job's largest
    number of workers.
    """

    def __init__(
        self,
        *arguments: Any,
        batches_per_step: int | None = None,
        out: PathLike | None = None,
        resume: PathLike | None = None,
        **options: Any,
    ) -> None:
        if batches_per_step is not None:
            check_count("batches_per_step", batches_per_step, least=1)
        theirs = inspect.signature(super().__init__)
        keys = {
            name: options.pop(name) for name in options.keys() & keywords().keys() - theirs.parameters.keys()
        }
        job_of(keys, "Trainer", {})
        given = theirs.bind(*arguments, **options)
        callbacks = given.arguments.get("callbacks") or []
        ours = [each for each in callbacks if is_plugin(each) or isinstance(each, Callback)]
        if ours:
            given.arguments["callbacks"] = [each for each in callbacks if each not in ours]

        args = given.arguments.get("args")
        checks.check_arguments(args)
        processes.leave_process_group(args)
        super().__init__(*given.args, **given.kwargs)
        processes.leave_process_group(self.args)
        checks.check_version(self)

        self._job_options = keys, ours, out, resume
        self._given_size = batches_per_step
        self._size = 1  # the batches that make one large one, during training
        self._has_skipped_checkpoint = False
        self._loop: FrameworkLoop | None = None
        self._epochs: Epochs | None = None
        self._own_fields = {*vars(self), *FIELDS, *LATER_FIELDS}

    @property
    def loop(self) -> FrameworkLoop | None:
        """From the start of training until the program ends, or trains again."""
        return self._loop if self._loop and self._loop.is_open else None

    def _is_programs(self, name: str) -> bool:
        """Of the attributes, those that a subclass adds."""
        return name not in self._own_fields

    def _make_recorder(self) -> Recorder:
        return Recorder(self.model, [(self, self._is_programs)])

    def _follow_rank(self) -> None:
        """A new rank 0 opens the progress bar and the loggers."""
        assert self._loop
        rank, was_main = self._loop.shown_rank, self.state.is_world_process_zero
        processes.set_rank(self.args, rank)
        self.state.is_world_process_zero = self.state.is_local_process_zero = rank == 0
        if rank == 0 and not was_main and self._epochs:
            handler = self.callback_handler
            with shadowed(handler, "callbacks", list(filter(is_stock, handler.callbacks))):
                handler.call_event("on_train_begin", self.args, self.state, self.control)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """A newcomer needs no checkpoint, which the survivors may be writing or deleting just now."""
        self._has_skipped_checkpoint = bool(resume_from_checkpoint) and setup.joins_survivors()
        checkpoint = None if self._has_skipped_checkpoint else resume_from_checkpoint
        return super().train(checkpoint, *arguments, **options)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        checks.check_callbacks(self.callback_handler.callbacks)
        keys, callbacks, out, resume = self._job_options
        plugins = [each for each in callbacks if not isinstance(each, Callback)]
        end_earlier_job()
        keys = {"device": self.args.device.type} | keys | ({"callbacks": plugins} if plugins else {})
        self._shutdown, self._loop = Shutdown(Launch(keys, out, resume, [NO_RENDEZVOUS])), None
        self._size = self._given_size or self._shutdown.launch.workers()[1]
        try:
            try:
                return super()._inner_training_loop(*arguments, **options)
            except Resized:
                return super()._inner_training_loop(*arguments, **options)
        except BaseException as problem:
            self._shutdown.after_exception(problem)
            raise
        finally:
            self._size, self._epochs = 1, None

    def get_train_dataloader(self) -> Any:
        with processes.as_first_rank(self.args):
            return super().get_train_dataloader()

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * self._size

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        self._prepared_loader, self._train_loader = dataloader, loaders.for_training(dataloader, self._size)
        grouped = loaders.Grouped(self._train_loader, self._size)
        return super().set_initial_training_values(args, grouped, *rest)

    def _init_training_state(
        self, max_steps: int, steps: int, epochs: int, checkpoint: Any, *rest: Any
    ) -> tuple[int, int]:
        """The workers must join before the first epoch is chosen, and after the optimizer is made."""
        epoch, batches = super()._init_training_state(max_steps, steps, epochs, checkpoint, *rest)
        checkpoint = None if self._loop else checkpoint
        self._prepared = super()._prepare_for_training(max_steps, self._prepared_loader, checkpoint)
        if self._loop:
            self._loop.state.keep.root["scheduler"] = self.lr_scheduler
            self._loop.state.put_keep_in_place()
        else:
            self._loop = self._join()

        loop, accumulation = self._loop, self.args.gradient_accumulation_steps
        if loop.batches_per_step != self._size * accumulation:
            self._size, rest_of_step = divmod(loop.batches_per_step, accumulation)
            if rest_of_step:
                raise Refused(
                    f"the checkpoint's steps of {loop.batches_per_step} batches "
                    f"cannot be accumulated in {accumulation} parts"
                )
            raise Resized

        loop.iteration.start = epoch, batches // accumulation
        self._follow_rank()
        self._epochs = Epochs(self, loop, self._make_recorder(), self._follow_rank)
        return (sys.maxsize if loop.has_trained else loop.first_epoch), 0

    def _join(self) -> FrameworkLoop:
        # Otherwise each rank 0 would name a folder of its own.
        for callback in filter(is_stock, self.callback_handler.callbacks):
            if getattr(callback, "logging_dir", "") is None:
                callback.logging_dir = os.path.join(self.args.output_dir, default_logdir())

        accumulation = self.args.gradient_accumulation_steps
        keep = {"scheduler": self.lr_scheduler, "transformers": TrainerState(self, self._is_programs)}
        callbacks = [each for each in self._job_options[1] if isinstance(each, Callback)]
        size = self._given_size and self._given_size * accumulation
        given = Arguments(self.model, self.optimizer.optimizer, self._train_loader, size, keep, callbacks)
        loop = FrameworkLoop(given, self._shutdown, default_batches=self._size * accumulation)
        if self._has_skipped_checkpoint and loop.origin == "start":
            raise GroupChanged("the workers whose state it was to get have been lost")
        loop.group.on_new_rank = self._follow_rank
        return loop

    def _prepare_for_training(self, *_: Any, **__: Any) -> Any:
        return self._prepared

    def _run_epoch(
        self,
        model: Any,
        epoch: int,
        steps_in_epoch: int,
        trial: Any,
        ignore_keys_for_eval: Any,
        start_time: float,
        **_: Any,
    ) -> None:
        def report(grad_norm: Any, rate: Any) -> None:
            where = model, trial, epoch, ignore_keys_for_eval, start_time
            self._maybe_log_save_evaluate(self._tr_loss, grad_norm, *where, learning_rate=rate)

        assert self._epochs
        self._epochs.run(model, steps_in_epoch, report)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        assert self._loop
        self._loop.end_training()
        self._follow_rank()
        return super()._finalize_training(*arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if self.loop:
            self.loop.record_metrics({name: each for name, each in logs.items() if not NO_EVENT.search(name)})
        super().log(logs, *arguments, **options)

    # Evaluation

    def _evaluate(self, *arguments: Any, **options: Any) -> Any:
        """A newcomer passes over that of `eval_on_start`."""
        is_behind = self.loop and self.loop.iteration.is_catching_up
        return {} if is_behind else super()._evaluate(*arguments, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        run = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        if not (loop := self.loop):
            with processes.as_first_rank(self.args):
                return run(dataloader)

        predict, preprocess = self.prediction_step, self.preprocess_logits_for_metrics
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only

        def step(batch: Any, _: int) -> Any:
            """The logits are made small before they travel."""
            model = self._wrap_model(self.model, training=False)
            loss, logits, labels = predict(model, batch, prediction_loss_only, ignore_keys=ignore_keys)
            return loss, preprocess(logits, labels) if preprocess and logits is not None else logits, labels

        evaluation = Evaluation(loop, self._make_recorder, "prediction_step")
        evaluation.keeps_outputs, evaluation.keeps_batches = True, "inputs" in self.args.include_for_metrics
        results = evaluation.results(loaders.unwrapped(dataloader), lambda batch: batch, step)
        replayed = loaders.Replayed(dataloader, results)

        def replay(*_: Any, **__: Any) -> Any:
            return evaluation.finish(replayed.current, step, print)

        loop.iteration.hooks.begin_validation()
        with ExitStack() as undo:
            undo.enter_context(shadowed(self, "preprocess_logits_for_metrics", None))
            undo.enter_context(shadowed(self, "prediction_step", replay))
            output = run(replayed)
        loop.iteration.hooks.end_scoring()
        loop.find_main()
        if description == "Evaluation":
            evaluation.record(output.metrics.get(f"{metric_key_prefix}_loss"))
        return output

    # transformers' checkpoints

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        assert self._loop
        save = super()._save_checkpoint
        whole = None if self.args.save_only_model else self._loop.optimizer_state_dict()
        self.store_flos()

        def save_on_main() -> tuple[Any, str]:
            with shadowed(self.optimizer, "state_dict", lambda: whole):
                save(*arguments, **options)
            return self.state.best_model_checkpoint, os.getcwd()

        if found := self._loop.on_main("the saving of a checkpoint", save_on_main):
            self.state.best_model_checkpoint = relocated(*found, os.getcwd())

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        assert self._loop and best
        self._loop.fetch(best)
        if not os.path.isdir(best):
            raise Error(
                f"load_best_model_at_end: no worker has {best}, whose node has left; "
                "give output_dir a shared disk"
            )
        super()._load_best_model()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """transformers' Seq2SeqTrainer, in the same way."""
