"""What a program that resumes an earlier job may have changed. A new setting counts, or is refused."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..errors import Refused
from .keep import StateDict, items_of

RATES = ("lr", "_last_lr")

State = dict[str, Any]


def plain(value: Any) -> Any:
    """A setting in a form that compares, with None for anything that is not made of numbers and text."""
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return value.tolist() if value.numel() == 1 else None
    return repr(value) if isinstance(value, float) else value if isinstance(value, (int, str)) else None


def tables_in(state: State) -> Iterator[tuple[str, dict[str, Any]]]:
    """The optimizers' groups, and the state of each scheduler that is kept."""
    for number, optimizer in enumerate(state["optimizers"]):
        for index, group in enumerate(optimizer.get("state_dict", optimizer).get("param_groups", ())):
            yield f"group {index} of optimizer {number}", group

    kept = state["keep"]
    waiting = [(f"keep[{name!r}]", each) for name, each in items_of(kept)] or [("keep", kept)]
    waiting = [(name, each.state) for name, each in waiting if isinstance(each, StateDict)]
    for name, table in waiting:
        if isinstance(table, dict) and "last_epoch" in table:
            waiting += [
                (f"part {index} of {name}", each) for index, each in enumerate(table.get("_schedulers", ()))
            ]
            yield name, table


def settings_in(state: State) -> dict[str, dict[str, Any]]:
    return {
        name: {key: plain(each) for key, each in table.items() if key not in ("params", "_schedulers")}
        for name, table in tables_in(state)
    }


def take_new_settings(saved: State, ours: State) -> None:
    """Changes `saved` where the program, which is at its start, differs from the earlier one at its start."""
    now, then, our_tables = settings_in(ours), saved["first_settings"], dict(tables_in(ours))
    if any(each.get("last_epoch") != then.get(name, each).get("last_epoch") for name, each in now.items()):
        return  # one of them began from a framework's own checkpoint, whose values are not the program's
    for name, table in tables_in(saved):
        before, after = then.get(name, {}), now.get(name, {})
        for key in before.keys() & after.keys() & table.keys():
            if before[key] == after[key]:
                continue
            if plain(table[key]) == before[key]:
                table[key] = our_tables[name][key]
            elif key not in RATES:
                raise Refused(
                    f"{key} of {name} began as {before[key]} in the checkpoint's job, and training has "
                    f"changed it, so it cannot become {after[key]}; resume with the old value"
                )
        rescale_rate(table, before, after)
    saved["first_settings"] = now


def replay_schedules(saved: State, then: dict[str, Any], kept: dict[str, Any]) -> None:
    """For troupe.Trainer, after that. A scheduler with new settings is stepped again from its start.

    `then` are the earlier job's first settings. The schedulers are still as they were made.
    """
    groups = saved["optimizers"][0].get("param_groups", ())
    for name, scheduler in kept.items():
        table = getattr(saved["keep"].get(name), "state", None)
        if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau) or not table:
            continue
        before, after = (each[f"keep[{name!r}]"] for each in (then, saved["first_settings"]))
        if any(
            before.get(key) != after.get(key) for key in (before.keys() | after.keys()) - {*RATES, "base_lrs"}
        ):
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(table["last_epoch"] - scheduler.last_epoch):
                    scheduler.step()
            saved["keep"][name].state, rates = scheduler.state_dict(), scheduler.get_last_lr()
        elif type(scheduler) is LambdaLR and not any(table["lr_lambdas"]):  # no state holds its functions
            rates = [
                base * each(table["last_epoch"])
                for base, each in zip(table["base_lrs"], scheduler.lr_lambdas, strict=True)
            ]
        else:
            continue
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate


def rescale_rate(group: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """A rate that a schedule has changed keeps its proportion to the first."""
    key = "initial_lr" if "initial_lr" in before and "initial_lr" in after else "lr"
    if "lr" in group and plain(group["lr"]) != after.get("lr") and before.get(key) != after.get(key):
        if not float(before[key]):
            raise Refused(
                "lr began as 0 in the checkpoint's job, so it cannot be scaled; resume with that value"
            )
        group["lr"] = group["lr"] * (float(after[key]) / float(before[key]))


def check_data(saved: State, ours: State, batches_per_step: int | None, allows_other_data: bool) -> None:
    theirs, mine = saved["data"], ours["data"]
    if batches_per_step not in (None, theirs["batches_per_step"]):
        raise Refused(
            f"batches_per_step is {batches_per_step} here, but {theirs['batches_per_step']} in the "
            "checkpoint; leave it out, and a resumed job keeps its own"
        )
    if theirs["description"] == mine["description"]:
        return
    if not allows_other_data:
        raise Refused(
            f"the loader has {mine['description']} here, but {theirs['description']} in the checkpoint; "
            "seed whatever makes or splits the data, or set checkpoint.resume_on_other_data"
        )

    theirs.update(history=[], snapshots=[])
    position = saved["position"]
    if position.place != "end" or position.is_pass_open:  # it begins that epoch again
        position.place, position.step, position.losses = "before step", 0, []


def reopen(saved: State) -> None:
    """A job that left its loop inside a pass goes on from there, since the program's limit may be new."""
    position = saved["position"]
    if position.place == "end" and position.is_pass_open and position.closed_by != "the next section":
        position.place, position.losses = "before step", []
