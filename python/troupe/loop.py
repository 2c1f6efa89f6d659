"""troupe.Loop, for a program that has its own training loop. docs/loop.md is the manual."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _engine
from ._command import PathLike
from ._loop import distributed, serialization
from ._loop.exchange import Exchange
from ._loop.initializing import Initialize
from ._loop.iteration import Iteration
from ._loop.launch import Launch
from ._loop.mapping import Map
from ._loop.parts import Arguments, Parts, check_count
from ._loop.saving import bytes_of_size, on_main, state_of, write_model, write_value
from ._loop.seeds import Use
from ._loop.shutdown import Shutdown, end_earlier_job
from ._loop.unkept import refuse_other_optimizer
from .errors import Refused

T = TypeVar("T")


class SizedIterator(Generic[T]):
    """An iterator that can tell a progress bar its length."""

    def __init__(self, items: Iterator[T], length: int | None) -> None:
        self._items, self._length = items, length

    def __iter__(self) -> "SizedIterator[T]":
        return self

    def __next__(self) -> T:
        return next(self._items)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("its length is not known")
        return self._length


class Step:
    """The next `batches_per_step` batches. Iterating over it gives those that are this worker's."""

    def __init__(self, loop: "Loop", index: int) -> None:
        self.index = index  # within the epoch, which `enumerate` would not give on a worker that has joined
        self._loop, self._upcoming = loop, loop._iteration.upcoming or []
        self._loss: float | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._loop._iteration.batches(self._upcoming, self._set_loss)

    def _set_loss(self, loss: float) -> None:
        self._loss = loss

    def backward(
        self, loss: torch.Tensor, weight: float | torch.Tensor | None = None, **options: Any
    ) -> None:
        """`loss` is a mean over `weight` things, by default the batch's samples. Options go to autograd."""
        self._loop._parts.passes.backward(loss, weight, operator.methodcaller("backward", **options))

    @property
    def loss(self) -> float:
        """The weighted mean over all workers' batches."""
        if self._loss is None:
            raise Refused("step.loss is known once `for batch in step` has ended")
        return self._loss


class Loop:
    """Shares a training loop among workers, any of which may be lost.

        loop = troupe.Loop(model, optimizer, loader, keep={"scheduler": scheduler})
        for epoch in loop.epochs(10):
            for step in loop.steps():
                for x, y in step:
                    step.backward(loss_fn(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

    `callbacks` are objects with hooks, or plugins as a job file names them.
    `blocks` are the modules, or their classes, that zero_stage 3 gathers one at a time.
    `initialize(name, module)` fills each module of a model that was built on the meta device.
    The other keywords are a job file's keys. `out` and `resume` are for a program that has no launcher.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        loader: Iterable[Any],
        *,
        batches_per_step: int | None = None,
        keep: Any = None,
        callbacks: Any = (),
        blocks: Any = None,
        initialize: Initialize | None = None,
        out: PathLike | None = None,
        resume: PathLike | None = None,
        **keys: Any,
    ) -> None:
        given = Arguments(model, optimizer, loader, batches_per_step, keep, callbacks)
        given.blocks, given.initialize = blocks, initialize
        if given.plugins:
            keys["callbacks"] = given.plugins
        end_earlier_job()
        keys = {"device": "cuda"} | keys if given.is_on_gpu() else keys
        self._join(given, Shutdown(Launch(keys, out, resume)))

    def _join(self, given: Arguments, shutdown: Shutdown, default_batches: int | None = None) -> None:
        self._shutdown = shutdown
        try:
            self._parts = Parts(given, shutdown.launch, default_batches)
            if self._parts.state.placement.is_sharded:
                shutdown.is_pass_void = lambda: _engine.is_attached() and _engine.has_failed_attempt()
            distributed.refuse_own_group(self._parts.group.most)
            self._iteration = Iteration(self._parts)
            self._shutdown.cleanups.callback(self._release)
            self._shutdown.end = self._iteration.hooks.close
            self._parts.join()
            self._parts.state.optimizers.install(self._parts.may_be_partitioned(), self._may_step)
            self._iteration.begin()
            self._exchange = Exchange(self._parts, self._iteration)
            self._shutdown.cleanups.enter_context(register_optimizer_step_post_hook(self._after_any_step))
            self._shutdown.cleanups.enter_context(
                distributed.default_group(self._exchange, self._parts.group.most)
            )
            self._iteration.hooks.set_up()
        except BaseException as problem:
            self._shutdown.run(problem)
            raise
        self._shutdown.finish = self._finish

    # The loops

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """`range(count)`, from where the job is. With no count, it ends at the job's limits or by `break`."""
        if count is not None:
            check_count("loop.epochs", count, least=0)
        length = None if count is None else len(self._iteration.epoch_range(count))
        return SizedIterator(self._iteration.epochs(count), length)

    def steps(self, limit: int | None = None) -> Iterator[Step]:
        """One pass over the loader from where the job is, or that pass's first `limit` steps."""
        if limit is not None:
            check_count("loop.steps", limit, least=0)
        lengths = [each for each in (limit, self.steps_per_epoch) if each is not None]
        return SizedIterator(
            (Step(self, index) for index in self._iteration.steps(limit)), min(lengths, default=None)
        )

    # What all workers do together

    def map(self, function: Callable[[Any], T], loader: Iterable[Any]) -> list[T]:
        """`[function(batch) for batch in loader]` without gradients, shared among the workers."""
        parts = self._parts
        mapping = Map(function, loader, parts.state, parts.group)

        def together() -> list[bytearray]:
            self._iteration.hooks.begin_validation()
            parts.replicas.check("loop.map")
            results = mapping.run(is_shared=True)
            self._iteration.hooks.end_scoring()
            return results

        with self._exchange.mapping():
            results = self._iteration.share(mapping.name, together, lambda: mapping.run(is_shared=False))
        _engine.enter_phase("between")
        parts.state.seeds.reseed(Use.AFTER_MAP, parts.group.step, mapping.digest)
        return [serialization.loads(each, self.device) for each in results]

    def clip_grad_norm_(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        """torch.nn.utils.clip_grad_norm_ at every stage. Without `parameters`, it clips them all."""
        if "parameters" not in keywords and (not arguments or isinstance(arguments[0], (int, float))):
            arguments = self._parts.state.parameters.tensors, *arguments
        return self._clip_grad_norm(*arguments, **keywords)

    def _clip_grad_norm(self, parameters: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        self._iteration.require_outside_inner_loop("loop.clip_grad_norm_")
        if self._iteration.is_catching_up:
            return torch.zeros((), device=self.device)
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return self._parts.state.gradients.clip_norm(tensors, float(max_norm), float(norm_type))

    def optimizer_state_dict(self, optimizer: Optimizer | None = None) -> dict[str, Any]:
        """The whole `state_dict()` of that optimizer, or of the first."""
        name, optimizers = "loop.optimizer_state_dict", self._parts.state.optimizers
        self._iteration.require_outside_inner_loop(name)
        all_gather = (
            (lambda _: [])
            if self._iteration.is_behind_others
            else (lambda ours: self._parts.group.all_gather(name, ours))
        )
        return optimizers.whole_state_dict(optimizer or optimizers.all[0], all_gather)

    def save(self, value: Any, path: PathLike) -> None:
        """torch.save by the main worker, or by the next if that is lost. The file is never half written."""
        self._on_main("loop.save", lambda: write_value(value, Path(path)))

    def save_model(self, folder: PathLike) -> None:
        """Writes the weights there as safetensors, a tensor at a time, as transformers reads them."""
        state, limit = self._parts.state, bytes_of_size(self._parts.launch.setting("trainer.max_shard_size"))
        tensors = state_of(self._parts.given.models)
        self._on_main(
            "loop.save_model", lambda: write_model(tensors, state.placement.read, Path(folder), limit)
        )

    def _on_main(self, operation: str, write: Callable[[], None]) -> None:
        self._iteration.share(operation, lambda: on_main(operation, write, self._parts.group), list)

    def _may_step(self, optimizer: Optimizer) -> bool:
        self._iteration.require_outside_inner_loop("optimizer.step()")
        if self._iteration.is_catching_up:
            return False
        self._iteration.hooks.before_optimizer_step(optimizer)
        return True

    def _after_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        """One that steps inside a pass or a `map`, or between epochs, is that code's own business."""
        state = self._parts.state
        if state.position.losses and not (self._parts.passes.current or self._exchange.is_mapping):
            refuse_other_optimizer(optimizer, state.keep, state.optimizers, state.parameters)

    # Where this worker stands. Any regroup may change it.

    @property
    def rank(self) -> int:
        self._iteration.close_left_section()
        return self._exchange.note_rank(self._parts.group.rank)

    @property
    def world_size(self) -> int:
        return self._parts.group.world_size

    @property
    def is_main(self) -> bool:
        """Whether this worker is the one to print and to save."""
        return self.rank == 0 and not self._iteration.is_between_skipped_sections

    @property
    def device(self) -> torch.device:
        return self._parts.group.device

    @property
    def global_step(self) -> int:
        """The steps whose inner loop has ended."""
        return self._iteration.global_step

    @property
    def should_stop(self) -> bool:
        """Whether a callback has asked to, after which `epochs` and `steps` give no more."""
        return self._iteration.hooks.is_stopping

    @property
    def batches_per_step(self) -> int:
        return self._parts.state.reader.batches_per_step

    @property
    def steps_per_epoch(self) -> int | None:
        """None if the loader has no length."""
        return self._parts.state.reader.steps_per_pass()

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_main:
            print(*values, **options)

    def log(self, name: str, value: Any) -> None:
        """Makes a `metric` event, with the mean over the workers that log that name."""
        if not self._iteration.is_catching_up:
            self._parts.metrics.log(self._iteration.step_under_way(), name, value)

    # The end

    def close(self) -> None:
        """Ends the job's training, which the program's exit does too. All workers call it."""
        self._shutdown.run()

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, kind: object, problem: BaseException | None, traceback: object) -> None:
        self._shutdown.run(None if isinstance(problem, SystemExit) else problem)

    def _finish(self) -> None:
        self._iteration.finish()
        self._parts.state.placement.finish(self._shutdown.is_exiting)
        _engine.finish(self._parts.group.has_stayed_main)

    def _release(self) -> None:
        """However the Loop has ended."""
        self._iteration.has_ended = True
        self._parts.passes.stop_loading()
        self._parts.state.gradients.close()
        self._parts.state.gathering.close()
        self._parts.state.placement.close()
        if not self._parts.may_be_partitioned():
            self._parts.state.optimizers.close()
