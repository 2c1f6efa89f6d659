"""The checks of troupe.Loop and the trainers on it. Their programs are in ../programs."""

import json
from functools import partial

from .case import Case, Check, Failure, Setup
from .jobs import SHARING, python_command, start_python, take_figures

NEEDS = {"lightning": ("lightning",), "transformers": ("transformers", "accelerate")}
WEIGHT_TOLERANCE = 1e-3  # as a share of the change that training made


def check_survival(trouble: str, case: Case) -> None:
    """`trouble` strikes one of three workers, and the job must end with one worker's bytes."""
    start_python(case, 1, python_command(case, "survive.py", "none"), "trainer.exact=true").finish()
    expected = take_figures(case.folder, "weights")

    (case.folder / "trouble").touch()
    job = start_python(case, 3, python_command(case, "survive.py", trouble), "trainer.exact=true").finish()
    job.require_one_loss()
    case.figures["cause"] = job.events("membership")[1]["reason"]  # a fault may make PyTorch itself abort
    if take_figures(case.folder, "weights") != expected:
        raise Failure("the weights differ from those of one undisturbed worker")


def check_loop(backend: str, stage: int, flags: list[str], case: Case) -> None:
    (case.folder / "kill").touch()
    command = python_command(case, "torch_loop.py", "kill", *flags)
    job = start_python(case, 3, command, f"backend={backend}", f"trainer.zero_stage={stage}")
    job.finish().require_one_loss()


def loop(_: Setup) -> dict[str, Check]:
    return {
        "nccl stage 3": partial(check_loop, "nccl", 3, []),
        "nccl stage 2": partial(check_loop, "nccl", 2, []),
        "nccl stage 1 fp16 compiled": partial(check_loop, "nccl", 1, ["--half"]),
        "gloo stage 0": partial(check_loop, "gloo", 0, []),
    }


def check_framework(name: str, case: Case) -> None:
    case.need(*NEEDS[name])
    case.run(*python_command(case, "against_framework.py", name, "plain"))
    start_python(case, 3, python_command(case, "against_framework.py", name, "troupe")).finish()
    case.figures["error"] = error = take_figures(case.folder, "error")
    if error is None or error > WEIGHT_TOLERANCE:
        raise Failure(f"the weights are off by {error} of their change")


def frameworks(_: Setup) -> dict[str, Check]:
    return {name: partial(check_framework, name) for name in NEEDS}


def check_waits(kind: str, workers: int, case: Case) -> None:
    """The vote's wait must show, or the counting itself has failed."""
    case.need(*NEEDS.get(kind, ()))
    if kind == "trainer":
        case.run(*python_command(case, "count_waits.py", kind, workers), env=SHARING)
    else:
        start_python(case, workers, python_command(case, "count_waits.py", kind)).finish()

    counts = case.figures["waits"] = [
        json.loads(each.read_text()) for each in case.folder.glob("waits-*.json")
    ]
    totals = [sum(each["troupe"].values()) for each in counts]
    if totals != [1] * workers:
        raise Failure(f"troupe makes its workers wait {totals} times in a step, and not once")


def waits(_: Setup) -> dict[str, Check]:
    spreads = [
        ("loop", 1),
        ("loop", 3),
        ("resident", 2),
        ("trainer", 2),
        ("lightning", 2),
        ("transformers", 2),
    ]
    return {f"{kind} x{workers}": partial(check_waits, kind, workers) for kind, workers in spreads}
