"""Gives the loggers each row once, whichever worker is rank 0.

Rows wait on every worker until `flush`, in which rank 0 writes them and all vote. If it is lost, the vote
fails and its successor writes them. A new rank 0 also writes any CSV file afresh, from all the rows so far.
"""

import functools
import os
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._framework.changed_state import relocated
from .._framework.effects import shadowed
from .._framework.loop import FrameworkLoop
from .internals import Internals

OPERATION = "the writing of the logs"

Row = tuple[int, dict[str, Any], int | None]  # the logger's index, the metrics and the step


class Logs:
    def __init__(self, internals: Internals, is_writer: bool) -> None:
        self._internals, self._loggers = internals, list(internals.trainer.loggers)
        self.is_writer = is_writer  # of all the rows so far
        self._pending: list[Row] = []
        self._csv_rows: list[Row] = []

    @property
    def has_rows(self) -> bool:
        return bool(self._pending)

    def _is_csv(self, index: int) -> bool:
        return isinstance(self._loggers[index], self._internals.package.loggers.CSVLogger)

    def hold_rows(self, undo: ExitStack, is_in_pass: Callable[[], bool]) -> None:
        def hold(index: int, metrics: dict[str, Any], step: int | None = None) -> None:
            plain = {
                name: each.item() if torch.is_tensor(each) and each.numel() == 1 else each
                for name, each in metrics.items()
            }
            if not is_in_pass():
                self._pending.append((index, plain, step))
            elif self.is_writer:
                self._write([(index, plain, step)])

        for index, logger in enumerate(self._loggers):
            undo.enter_context(shadowed(logger, "log_metrics", functools.partial(hold, index)))

    def _write(self, rows: list[Row]) -> None:
        for index, metrics, step in rows:
            type(self._loggers[index]).log_metrics(self._loggers[index], metrics=metrics, step=step)
        for logger in (self._loggers[index] for index in {index for index, *_ in rows}):
            logger.save()
            if isinstance(logger, self._internals.package.loggers.TensorBoardLogger):
                logger.experiment.flush()

    def take_over(self) -> None:
        if not self.is_writer:
            self.is_writer = True
            for index in filter(self._is_csv, range(len(self._loggers))):
                self._internals.start_afresh(self._loggers[index])
            self._write(self._csv_rows)

    def flush(self, loop: FrameworkLoop) -> None:
        """An operation. A worker that catches up makes rows that the job already has."""
        rows, self._pending = self._pending, []
        if not self._loggers or loop.iteration.is_catching_up:
            return

        has_written = False
        while True:
            if loop.is_main and not has_written:
                self.take_over()
                self._write(rows)
                has_written = True
            count = array("d", [len(rows) * has_written])
            if not loop.has_peers(OPERATION) or loop.group.vote(OPERATION, count):
                break

        if count[0] and any(map(self._is_csv, range(len(self._loggers)))):  # it may have had more than we
            theirs = next(filter(None, loop.all_gather(OPERATION, rows if has_written else [])), rows)
            self._csv_rows += [row for row in theirs if self._is_csv(row[0])]

    def _checkpointers(self) -> list[Any]:
        kind = self._internals.package.callbacks.ModelCheckpoint
        return [each for each in self._internals.trainer.callbacks if isinstance(each, kind)]

    def state(self) -> dict[str, Any]:
        return {
            "loggers": [type(each).__name__ for each in self._loggers],
            "rows": self._csv_rows,
            "pending": self._pending,
            "versions": [
                each.version if self._internals.writes_files(each) else None for each in self._loggers
            ],
            "checkpoint folders": [each.dirpath for each in self._checkpointers()],
            "folder": os.getcwd(),
        }

    def set_state(self, state: dict[str, Any], is_same_job: bool) -> None:
        """A job that resumes an earlier one has folders of its own."""
        self._pending = []
        if state["loggers"] == [type(each).__name__ for each in self._loggers]:
            self._csv_rows, self._pending = state["rows"], state["pending"]
        if not is_same_job:
            return
        for logger, version in zip(self._loggers, state["versions"], strict=True):
            if version is not None:
                self._internals.set_version(logger, version)
        for callback, folder in zip(self._checkpointers(), state["checkpoint folders"], strict=True):
            callback.dirpath = relocated(folder, state["folder"], os.getcwd())
