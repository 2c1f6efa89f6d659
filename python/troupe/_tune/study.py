"""A search's study and its folder, and which trial comes next.

A running trial's folder is locked. So one that the study has as running, and whose folder is not, has lost
its search, and is run again with the same parameters.
"""

import contextlib
import fcntl
import os
import urllib.parse
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from .._command import PathLike
from .._folders import claim_folder
from ..errors import Refused

STUDY_FILE, STUDY_NAME, LOCKS, FORMAT_VERSION = "study.db", "troupe", ".locks", 1
DIRECTIONS: dict[str, Any] = {"min": "minimize", "max": "maximize"}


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


class Trials:
    """Gives out a study's trials until it has `count`. One thread at a time calls `take`."""

    def __init__(self, study: optuna.Study, out: Path, count: int) -> None:
        self.study, self._out, self._is_exhausted = study, out, False

        # A search that failed throughout has had a mistake, and is run again for that reason.
        stored, begun = study.user_attrs["troupe"], self.list_begun()
        uncounted = stored.get("uncounted", 0)
        if len(begun) >= uncounted + count and all(each.state == TrialState.FAIL for each in begun):
            uncounted = len(begun)
            study.set_user_attr("troupe", stored | {"uncounted": uncounted})
        self._most = uncounted + count

    def list_begun(self) -> list[FrozenTrial]:
        return [each for each in self.study.get_trials(deepcopy=False) if each.state != TrialState.WAITING]

    def as_stored(self, number: int) -> FrozenTrial:
        return self.study.get_trials(deepcopy=False)[number]

    def folder_of(self, number: int) -> Path:
        return self._out / f"trial-{number}"

    def take(self, folder_lock: contextlib.ExitStack) -> optuna.Trial | None:
        trial = self._take_interrupted(folder_lock)
        if trial is None and not self._is_exhausted and len(self.list_begun()) < self._most:
            trial = self.study.ask()
            lock_folder(self.folder_of(trial.number), folder_lock)
        if trial:
            trial.set_user_attr("out", str(self.folder_of(trial.number)))
        return trial

    def _take_interrupted(self, folder_lock: contextlib.ExitStack) -> optuna.Trial | None:
        for each in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            is_ours = "out" in each.user_attrs or not each.params
            is_left = is_ours and lock_folder(self.folder_of(each.number), folder_lock)
            if is_left and self.as_stored(each.number).state == TrialState.RUNNING:  # it may just have ended
                return optuna.Trial(self.study, each._trial_id)
        return None

    def tell(self, trial: optuna.Trial, state: TrialState, value: float | None) -> None:
        try:
            self.study.tell(trial, value, state)
        except (
            RuntimeError
        ) as problem:  # a sampler that has tried everything calls Study.stop, as if in optimize
            if "Study.stop" not in str(problem):
                raise
            self._is_exhausted = True
