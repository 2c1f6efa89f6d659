"""Checks and measures troupe on this machine's first GPU, and adds the results to one report.

Exits with 0 if nothing failed, 1 if something did, and 2 if nothing could be checked.
"""

import argparse
import fnmatch
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import machine
from .case import RUN_TAG, Case, Check, Failure, Setup, Skip, kill_tagged
from .report import Report
from .stages import STAGES

PREPARING_SECONDS = 40
PARTS = sorted({each.part for each in STAGES.values()})


def parse_arguments() -> argparse.Namespace:
    listing = [f"  {part}: {', '.join(stages_of([str(part)]))}" for part in PARTS]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["Each part takes under 10 minutes:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("chosen", nargs="*", metavar="PART|STAGE", help="what to run (default: every part)")
    add("--cases", default="*", metavar="GLOB", help="only the cases with such a name")
    add("--report", type=Path, default=Path("troupe-gpu-report.json"), help="default: %(default)s")
    add("--python", default=sys.executable, help="one with PyTorch (default: this one)")
    add(
        "--jobs",
        type=int,
        default=max(1, min(4, cores // 4)),
        help="small cases at once (default: %(default)s)",
    )
    add("--patience", type=float, default=1, help="multiplies the time limits")
    add("--rehearse", type=Path, metavar="CUDA_SIM.SO", help="with no GPU: small sizes, over the simulation")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.chosen if not stages_of([each])]:
        parser.error(f"there is no part or stage {unknown[0]}")
    return arguments


def stages_of(chosen: list[str]) -> list[str]:
    return [name for name, each in STAGES.items() if not chosen or {name, str(each.part)} & set(chosen)]


def attempt(check: Check, setup: Setup, seconds: float) -> dict[str, Any]:
    """Whatever happens, it returns a result, and leaves no process and no file behind."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="troupe-gpu-", ignore_cleanup_errors=True) as folder:
        case = Case(setup, Path(folder), seconds)
        try:
            check(case)
            result = {"result": "PASS"}
        except Skip as why:
            result = {"result": "SKIP", "reason": str(why)}
        except Failure as why:
            result = {"result": "FAIL", "reason": str(why), "output": case.tail()}
        except Exception:
            result = {"result": "FAIL", "reason": traceback.format_exc(-2).strip(), "output": case.tail()}
        finally:
            case.close()
    return {**result, "seconds": round(time.monotonic() - began, 1), "figures": case.figures}


def show(title: str, result: dict[str, Any]) -> None:
    details = [result.get("reason"), result["figures"] and json.dumps(result["figures"])]
    lines = [f"{result['result']}  {title} ({result['seconds']:.0f} s)", *filter(None, details)]
    print("\n      ".join([*lines, *result.get("output", "").splitlines()[-20:]]), flush=True)


def run_stage(name: str, setup: Setup, report: Report, arguments: argparse.Namespace) -> list[str]:
    """Returns its cases' results. One that hangs leaves each later one half of an equal share of the time."""
    stage = STAGES[name]
    cases = [each for each in stage.cases(setup).items() if fnmatch.fnmatch(each[0], arguments.cases)]
    seconds = stage.seconds * arguments.patience
    deadline = time.monotonic() + seconds

    def run_case(index: int) -> str:
        (title, check), kept = cases[index], seconds / 2 * (len(cases) - 1 - index) / len(cases)
        report.add(name, title, {"result": "FAIL", "reason": "the run was stopped during this case"})
        result = attempt(check, setup, deadline - kept - time.monotonic())
        report.add(name, title, result)
        show(f"{name}: {title}", result)
        return str(result["result"])

    if not stage.is_parallel or arguments.jobs <= 1:
        return list(map(run_case, range(len(cases))))
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        return list(pool.map(run_case, range(len(cases))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run(root: Path, report: Report, arguments: argparse.Namespace) -> int:
    env = {"TROUPE_CUDA_MODULE": str(arguments.rehearse.resolve())} if arguments.rehearse else {}
    python = os.path.abspath(arguments.python) if os.sep in arguments.python else arguments.python
    setup = Setup(root, python, is_rehearsal=bool(arguments.rehearse), env=env)
    prepared = attempt(machine.prepare, setup, PREPARING_SECONDS * max(1, arguments.patience))
    report.describe_run(prepared)
    show("the machine", prepared)
    if prepared["result"] != "PASS":
        return 2

    results = [
        each for name in stages_of(arguments.chosen) for each in run_stage(name, setup, report, arguments)
    ]
    counts, left = report.counts(), [each for each in STAGES if each not in report.stages()]
    print(f"{arguments.report} now has {', '.join(f'{count} {result}' for result, count in counts.items())}")
    if left:
        print(f"Not yet run: {', '.join(left)}.")
    return int("FAIL" in results) if results else 2


def main(root: Path) -> int:
    arguments = parse_arguments()
    os.environ.pop("TROUPE_CUDA_MODULE", None)  # or a report could pass the simulation off as a GPU
    try:
        report = Report(arguments.report, is_rehearsal=bool(arguments.rehearse))
    except (OSError, ValueError) as problem:
        print(f"{arguments.report} cannot be added to: {problem}. Choose another --report.", file=sys.stderr)
        return 2

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        return run(root, report, arguments)
    finally:
        kill_tagged(RUN_TAG)
