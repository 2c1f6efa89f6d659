"""The options of tasks, actors and methods, as Ray names them. Any other is refused."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from ..errors import Refused, suggest
from ..util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from .calls import STREAMING, CallSettings
from .placement import NODE_LABEL, Demand, Shape

Options = Mapping[str, Any]
Rule = tuple[str, Callable[[Any], object]]  # what is expected, and its test


def count_from(least: int) -> Rule:
    return (
        f"a whole number from {least}",
        lambda value: isinstance(value, numbers.Integral) and int(value) >= least,
    )


def is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) <= 1 << 20


def is_of_strings(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(each, str) for item in value.items() for each in item
    )


def is_retry_rule(value: Any) -> bool:
    if not isinstance(value, (list, tuple)):
        return isinstance(value, bool)
    return all(isinstance(each, type) and issubclass(each, BaseException) for each in value)


TEXT: Rule = "a string", lambda value: isinstance(value, str)
FLAG: Rule = "True or False", lambda value: isinstance(value, bool)
GPUS: Rule = (
    "a whole number, or a fraction below 1",
    lambda value: is_amount(value) and (value < 1 or value % 1 == 0),
)
RETURNS: Rule = (
    'a whole number from 0, or "streaming"',
    lambda value: value == "streaming" or count_from(0)[1](value),
)
STRATEGIES = PlacementGroupSchedulingStrategy, NodeAffinitySchedulingStrategy

OF_PROCESS: dict[str, Rule] = {
    "num_cpus": ("a number from 0", is_amount),
    "num_gpus": GPUS,
    "runtime_env": ("a dict", lambda value: isinstance(value, Mapping)),
    "label_selector": (
        "a dict of labels, each with the one value that it must have",
        lambda value: (
            is_of_strings(value) and not any(each.startswith(("!", "in(")) for each in value.values())
        ),
    ),
    "scheduling_strategy": (
        '"DEFAULT", "SPREAD" or one of troupe.util.scheduling_strategies',
        lambda value: value in ("DEFAULT", "SPREAD") or isinstance(value, STRATEGIES),
    ),
    "placement_group": (
        "a placement group",
        lambda value: value == "default" or hasattr(value, "bundle_specs"),
    ),
    "placement_group_bundle_index": count_from(-1),
}
OF_CALL: dict[str, Rule] = {
    "name": TEXT,
    "num_returns": RETURNS,
    "retry_exceptions": ("True, False or a list of exceptions' classes", is_retry_rule),
    "enable_task_events": FLAG,
}
OF_TASK = OF_PROCESS | OF_CALL | {"max_retries": count_from(-1), "max_calls": count_from(0)}
OF_METHOD = OF_CALL | {"max_task_retries": count_from(-1)}
OF_ACTOR = OF_PROCESS | {
    "name": TEXT,
    "namespace": TEXT,
    "lifetime": ('"detached" or "non_detached"', lambda value: value in ("detached", "non_detached")),
    "get_if_exists": FLAG,
    "max_restarts": count_from(-1),
    "max_task_retries": count_from(-1),
    "max_concurrency": count_from(1),
    "enable_task_events": FLAG,
}


def check(what: str, options: Options, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Returns those that are set. None is the default of each, and so is an empty dict."""
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    for name, value in given.items():
        if name not in rules:
            raise Refused(f"troupe does not support the option {name!r} of {what}{suggest(name, rules, 0.8)}")
        expected, is_valid = rules[name]
        if not is_valid(value):
            raise Refused(f"{name}: expected {expected}, found {value!r}")
    return given


def env_of(runtime_env: Options, also: Mapping[str, Rule] = {}) -> tuple[tuple[str, str], ...]:
    def are_variables(value: Any) -> bool:
        return is_of_strings(value) and all(
            key and "=" not in key and "\0" not in key + value[key] for key in value
        )

    rules = {"env_vars": ("a dict of variables' names and values, all strings", are_variables), **also}
    return tuple(sorted(check("runtime_env here", runtime_env, rules).get("env_vars", {}).items()))


def shape_of(options: Options, default_cpus: int) -> Shape:
    strategy = options.get("scheduling_strategy")
    group, index = options.get("placement_group"), options.get("placement_group_bundle_index", -1)
    labels = dict(options.get("label_selector", {}))
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        group, index = strategy.placement_group, strategy.placement_group_bundle_index
    elif isinstance(strategy, NodeAffinitySchedulingStrategy):
        labels[NODE_LABEL] = strategy.node_id

    demand = Demand(
        float(options.get("num_cpus", default_cpus)),
        float(options.get("num_gpus", 0)),
        "spread" if strategy == "SPREAD" else "pack",
        tuple(f"{key}={value}" for key, value in sorted(labels.items())),
    )
    if group not in (None, "default"):
        group.check_fit(demand.cpus, demand.gpus, index)
        demand = demand._replace(group=group.id, seat=index + 1)
    return Shape(demand, env_of(options.get("runtime_env", {})))


def settings_of(name: str, options: Options, retries: int, yields: bool) -> CallSettings:
    returns = options.get("num_returns", "streaming" if yields else 1)
    if returns == "streaming" and not yields:
        raise Refused(f'num_returns="streaming" is for a generator, which {name} is not')

    exceptions = options.get("retry_exceptions", False)
    return CallSettings(
        options.get("name", name),
        STREAMING if returns == "streaming" else int(returns),
        int(retries),
        exceptions if isinstance(exceptions, bool) else cloudpickle.dumps(tuple(exceptions)),
    )


def restarts_of(options: Options) -> int:
    restarts = options.get("max_restarts", 0)
    return int(min(math.inf if restarts < 0 else restarts, 2**31 - 1))
