"""Runs a study's trials, each on a thread of its own.

A running trial's folder is locked. So one that the study has as running, and whose folder is not, has lost
its search, and is run again with the same parameters.
"""

import contextlib
import fcntl
import math
import numbers
import os
import sys
import threading
import urllib.parse
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from .._command import PathLike
from .._folders import claim_folder
from .._remote import api, current, options
from ..errors import Error, Refused, suggest
from ..exceptions import RayTaskError
from .spaces import sample
from .trainables import Stop, Trainable

STUDY_FILE, STUDY_NAME, FORMAT_VERSION = "study.db", "troupe", 1
LOCKS = ".locks"
DIRECTIONS: dict[str, Any] = {"min": "minimize", "max": "maximize"}
STORED_DIGITS = 3


def is_stored(index: int) -> bool:
    """All of a trial's first thousand reports are, and then ever fewer, the same ones in every trial."""
    return len(str(index).rstrip("0")) <= STORED_DIGITS


def open_study(
    given: optuna.Study | None, out: PathLike | None, metric: str, mode: str | None
) -> tuple[optuna.Study, Path]:
    stored = given.user_attrs.get("troupe", {}) if given else {}
    folder = Path(out or stored.get("out") or claim_folder(Path("runs"), "tune")).absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    study = given or optuna.create_study(
        storage=f"sqlite:///{urllib.parse.quote(str(folder / STUDY_FILE))}",
        study_name=STUDY_NAME,
        direction=DIRECTIONS[mode or "min"],
        load_if_exists=True,
    )

    stored = study.user_attrs.get("troupe", {"version": FORMAT_VERSION, "metric": metric})
    directions = [each.name.lower() for each in study.directions]
    if stored["version"] != FORMAT_VERSION:
        raise Refused(
            f"the study is of version {stored['version']}, and this troupe reads version {FORMAT_VERSION}"
        )
    if stored["metric"] != metric:
        raise Refused(f"the study's metric is {stored['metric']!r}, and not {metric!r}")
    if len(directions) > 1 or (mode and directions != [DIRECTIONS[mode]]):
        raise Refused(
            f"the study's direction is to {' and '.join(directions)}, and the mode is {mode or 'min'!r}"
        )
    study.set_user_attr("troupe", stored | {"out": str(folder)})
    return study, folder


def lock_folder(folder: Path, stack: contextlib.ExitStack) -> bool:
    """By a file apart from it, since `troupe fetch` locks the folder itself."""
    for each in (folder, folder.with_name(LOCKS)):
        each.mkdir(exist_ok=True)
    fd = os.open(folder.with_name(LOCKS) / folder.name, os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Search:
    def __init__(
        self,
        trainable: Trainable,
        space: Mapping[str, Any],
        metric: str,
        study: optuna.Study,
        out: Path,
        trials: int,
    ) -> None:
        self._trainable, self._space, self._metric = trainable, space, metric
        self._study, self._out, self._trials = study, out, trials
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
                        trial = self._take_interrupted(folder_lock) or self._ask(folder_lock)
                        if trial is None:
                            return
                        trial.set_user_attr("out", str(self._folder_of(trial.number)))
                        config = sample(self._space, trial)
                    self._run_trial(trial, config)
        except BaseException:
            self._stop()
            raise

    def _folder_of(self, number: int) -> Path:
        return self._out / f"trial-{number}"

    def _take_interrupted(self, folder_lock: contextlib.ExitStack) -> optuna.Trial | None:
        for running in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            is_ours = "out" in running.user_attrs or not running.params
            if is_ours and lock_folder(self._folder_of(running.number), folder_lock):
                if (
                    self._study.get_trials(deepcopy=False)[running.number].state == TrialState.RUNNING
                ):  # still
                    return optuna.Trial(self._study, running._trial_id)
        return None

    def _ask(self, folder_lock: contextlib.ExitStack) -> optuna.Trial | None:
        if (
            sum(each.state != TrialState.WAITING for each in self._study.get_trials(deepcopy=False))
            >= self._trials
        ):
            return None
        trial = self._study.ask()
        lock_folder(self._folder_of(trial.number), folder_lock)
        return trial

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

        known_steps = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        names: set[str] = set()
        value, count = None, 0
        with contextlib.closing(
            self._trainable.run(config, self._folder_of(trial.number), self._metric, on_stop)
        ) as reports:
            for metrics in reports:
                if self._is_stopping:
                    raise Error("the search was interrupted")
                names.update(metrics)
                if self._metric not in metrics:
                    continue
                value = metrics[self._metric]
                if not isinstance(value, numbers.Real):
                    raise Error(f"it reported {self._metric}={value!r}, which is no number")
                if is_stored(count) and count not in known_steps:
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
        self._study.tell(trial, value, state)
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

    print(f"results in {os.path.relpath(folder)}", file=sys.stderr)
    searching = Search(trainable, space, metric, study, folder, trials)
    with (
        contextlib.nullcontext()
        if api.is_initialized()
        else api.init(num_cpus=trainable.count_cpus(parallel))
    ):
        with current.blocked():
            searching.run(min(parallel, trials))

    # Then it is the search that is wrong, as with a misspelt key.
    if searching.refusals and len(searching.refusals) == len(study.trials):
        raise searching.refusals[0]
    return study
