"""Runs a study's trials, each from a thread of its own."""

import contextlib
import math
import numbers
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import optuna
from optuna.trial import TrialState

from .._command import PathLike
from .._remote import api, current, options
from ..errors import Error, Refused, suggest
from ..exceptions import RayTaskError
from .spaces import sample
from .study import DIRECTIONS, Trials, open_study
from .trainables import Returned, Stop, Trainable

STORED_DIGITS = 3


def is_stored(index: int) -> bool:
    """All of a trial's first thousand reports are, and then ever fewer, the same ones in every trial."""
    return len(str(index).rstrip("0")) <= STORED_DIGITS


class Search:
    def __init__(self, trainable: Trainable, space: Mapping[str, Any], metric: str, trials: Trials) -> None:
        self._trainable, self._space, self._metric, self._trials = trainable, dict(space), metric, trials
        self._lock = threading.Lock()  # over the choice of the next trial
        self._stops: dict[int, Stop] = {}
        self._is_stopping = False
        self.refusals: list[Refused] = []

    def run(self, parallel: int) -> None:
        with ThreadPoolExecutor(parallel, "troupe trial") as threads:
            try:
                for future in [threads.submit(self._work) for _ in range(parallel)]:
                    future.result()
            except BaseException:
                self._stop()
                raise

    def _stop(self) -> None:
        self._is_stopping = True
        for stop in list(self._stops.values()):
            with contextlib.suppress(Error):
                stop()

    def _work(self) -> None:
        try:
            while not self._is_stopping:
                with contextlib.ExitStack() as folder_lock:
                    with self._lock:
                        trial = self._trials.take(folder_lock)
                        if trial is None:
                            return
                        config = sample(self._space, trial)
                    self._run_trial(trial, config)
        except BaseException:
            self._stop()
            raise

    def _run_trial(self, trial: optuna.Trial, config: dict[str, Any]) -> None:
        """One that is interrupted stays running in the study."""
        try:
            value = self._follow(trial, config)
        except optuna.TrialPruned:  # the function's own
            self._tell(trial, TrialState.PRUNED, None, "was pruned")
        except Error as problem:
            if self._is_stopping:
                return
            if isinstance(problem, Refused) and not isinstance(problem, RayTaskError):
                self.refusals.append(problem)
            trial.set_user_attr("error", str(problem))
            self._tell(trial, TrialState.FAIL, None, f"failed: {problem}")
        else:
            if value is None:
                self._tell(trial, TrialState.PRUNED, None, "was pruned")
            else:
                self._tell(trial, TrialState.COMPLETE, value, f"has {self._metric} {value:.6g}")
        finally:
            self._stops.pop(trial.number, None)

    def _follow(self, trial: optuna.Trial, config: dict[str, Any]) -> float | None:
        """Returns the trial's last value, or None if it is pruned."""

        def on_stop(stop: Stop) -> None:
            self._stops[trial.number] = stop
            if self._is_stopping:
                stop()

        known_steps = self._trials.as_stored(trial.number).intermediate_values
        names: set[str] = set()
        value, count = None, 0
        reports = self._trainable.run(config, self._trials.folder_of(trial.number), self._metric, on_stop)
        with contextlib.closing(reports):
            for metrics in reports:
                if self._is_stopping:
                    raise Error("the search was interrupted")
                names.update(metrics)
                if self._metric not in metrics:
                    continue
                value = metrics[self._metric]
                if not isinstance(value, numbers.Real):
                    raise Error(f"it reported {self._metric}={value!r}, which is no number")
                if is_stored(count) and count not in known_steps and not isinstance(metrics, Returned):
                    trial.report(float(value), count)
                    if trial.should_prune():
                        return None
                count += 1

        if value is None:
            hint = suggest(self._metric, names) or f"; it reported {', '.join(sorted(names)) or 'nothing'}"
            raise Error(f"it ended without reporting {self._metric!r}{hint}")
        if math.isnan(value):
            raise Error(f"its last {self._metric} is not a number")
        return float(value)

    def _tell(self, trial: optuna.Trial, state: TrialState, value: float | None, what: str) -> None:
        self._trials.tell(trial, state, value)
        print(f"trial {trial.number} {what}\n", end="", file=sys.stderr)


def search(
    trainable: Trainable,
    space: Mapping[str, Any],
    metric: str,
    mode: str | None,
    trials: int,
    parallel: int,
    given_study: optuna.Study | None,
    out: PathLike | None,
) -> optuna.Study:
    rules = {
        "space": ("a dict", lambda value: isinstance(value, Mapping)),
        "metric": options.TEXT,
        "mode": ('"min" or "max"', DIRECTIONS.__contains__),
        "trials": options.count_from(1),
        "parallel": options.count_from(1),
        "study": ("an optuna.Study", lambda value: isinstance(value, optuna.Study)),
    }
    options.check(
        "a search", dict(zip(rules, (space, metric, mode, trials, parallel, given_study), strict=True)), rules
    )
    study, folder = open_study(given_study, out, metric, mode)

    begun = len(study.get_trials(deepcopy=False, states=[each for each in TrialState if each.is_finished()]))
    print(
        f"results in {os.path.relpath(folder)}" + (f", which has {begun} trials" if begun else ""),
        file=sys.stderr,
    )
    searching = Search(trainable, space, metric, Trials(study, folder, trials))
    with contextlib.ExitStack() as stack:
        if not api.is_initialized():
            stack.enter_context(api.init(num_cpus=trainable.count_cpus(parallel)))
        stack.enter_context(current.blocked())
        searching.run(min(parallel, trials))

    # Then it is the search that is wrong, as with a misspelt key.
    if len(searching.refusals) == len(study.trials) - begun == trials:
        raise searching.refusals[0]
    return study
