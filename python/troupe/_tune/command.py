"""`troupe tune`, after cli/tune.c has checked which flags there are."""

import argparse
import ast
import os
import signal
import sys
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ..errors import Error, Refused
from . import spaces
from .search import search
from .trainables import JobFile

SPACES: dict[str, Any] = {
    "uniform": spaces.uniform,
    "loguniform": spaces.loguniform,
    "randint": spaces.randint,
    "choice": lambda *options: spaces.choice(options),
}


class WordsAsText(ast.NodeTransformer):
    """So that choice(adam, sgd) needs no quotes."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False}.get(node.id, node.id))


def parse_space(flag: str) -> tuple[str, spaces.Space]:
    key, _, text = flag.partition("=")
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Name(name), arguments, []) if key and name in SPACES:
                return key.strip(), SPACES[name](
                    *(ast.literal_eval(WordsAsText().visit(each)) for each in arguments)
                )
    except Refused as problem:
        raise Refused(f"--space {key}: {problem}") from None
    except (SyntaxError, TypeError, ValueError):
        pass
    raise Refused(
        "--space: expected KEY=uniform(LOW,HIGH), loguniform(LOW,HIGH), randint(LOW,HIGH) "
        f"or choice(A,B,...), found {flag!r}"
    )


def as_cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def print_table(study: optuna.Study, metric: str) -> None:
    """The best trial comes first."""
    sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1

    def rank(trial: FrozenTrial) -> tuple[bool, bool, float]:
        return trial.state != TrialState.COMPLETE, trial.value is None, sign * (trial.value or 0)

    trials = sorted(study.trials, key=rank)
    keys = list(dict.fromkeys(key for trial in study.trials for key in trial.params))
    rows = [["TRIAL", "STATE", metric, *keys, "RESULTS"]]
    for trial in trials:
        state = "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()
        folder = os.path.relpath(trial.user_attrs["out"]) if "out" in trial.user_attrs else None
        rows.append(
            [
                as_cell(each)
                for each in (trial.number, state, trial.value, *map(trial.params.get, keys), folder)
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def tune(given: argparse.Namespace) -> None:
    if given.cluster:
        os.environ["TROUPE_CLUSTER"] = given.cluster
    job = JobFile(given.job, [f"--set={each}" for each in given.set])
    space = dict(map(parse_space, given.space))
    study = search(job, space, given.metric, given.mode, given.trials, given.parallel, None, given.out)
    print_table(study, given.metric)
    if not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
        raise Error("no trial has completed")


def main() -> None:
    parser = argparse.ArgumentParser("troupe tune")
    parser.add_argument("job")
    for name in ("--space", "--set"):
        parser.add_argument(name, action="append", default=[])
    for name in ("--mode", "--out", "--cluster"):
        parser.add_argument(name)
    parser.add_argument("--metric", default="val_loss")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--parallel", type=int, default=1)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tune(parser.parse_args())
    except Error as problem:
        print(f"troupe: {problem}", file=sys.stderr)
        sys.exit(2 if isinstance(problem, Refused) else 1)
    except KeyboardInterrupt:
        print(
            "troupe: interrupted; the same command with the search's folder as --out continues it",
            file=sys.stderr,
        )
        sys.exit(130)
