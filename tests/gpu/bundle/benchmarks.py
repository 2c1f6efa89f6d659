"""The measurements, each against PyTorch or a plain copy in the same run."""

import json
from functools import partial
from statistics import median

from .case import Case, Check, Failure, Setup
from .jobs import Job, gpt_job, mlp_job, start_native
from .native_checks import worst_difference

LEAST_BANDWIDTH, LEAST_MLP_LEAD, LEAST_GPT_LEAD = 0.85, 1.5, 1.0
GPT_LOSS_TOLERANCE = 0.05  # between the fused kernels and the plain ones, which drift apart


def require_at_least(case: Case, name: str, value: float, target: float) -> None:
    case.figures[name] = round(value, 3)
    if value < target and not case.setup.is_rehearsal:
        raise Failure(f"{name} is {value:.2f}, and the target is {target}")


def step_ms(case: Case, job: Job, warmup: int) -> float:
    """It also notes the host's time in each phase."""
    times, phases = job.finish().column("time"), job.events("profile")[0]["phases"]
    case.figures["phases_ms"] = {
        each["name"]: round(1e3 * each["seconds"] / len(times), 3) for each in phases
    }
    return float(1e3 * (times[-1] - times[warmup - 1]) / (len(times) - warmup))


def torch_step_ms(case: Case, program: str, *flags: object) -> float:
    case.need("torch")
    device = "cpu" if case.setup.is_rehearsal else "cuda"
    printed = case.run(
        case.setup.python, case.setup.root / "programs" / program, f"--device={device}", *flags
    )
    return float(
        1e3 * json.loads(next(each for each in printed.splitlines() if '"step_s"' in each))["step_s"]
    )


def check_bandwidth(case: Case) -> None:
    printed = case.run(case.setup.root / "bin/bench_update", 1 << (10 if case.setup.is_rehearsal else 27))
    case.figures |= (rates := json.loads(printed))
    require_at_least(case, "share", rates["update_gb_per_s"] / rates["copy_gb_per_s"], LEAST_BANDWIDTH)


def bandwidth(_: Setup) -> dict[str, Check]:
    return {"AdamW": check_bandwidth}


def check_mlp(case: Case) -> None:
    """The model of tests/bench/mlp.yaml."""
    is_small = case.setup.is_rehearsal
    sizes, batch, steps, warmup = (
        ([16, 8, 10], 4, 20, 5) if is_small else ([784, 512, 512, 10], 128, 1500, 200)
    )
    job = mlp_job(case, sizes, 60000, max_steps=steps, batch_size=batch)
    flags = "--sizes", *sizes, f"--batch={batch}", f"--steps={steps}", f"--warmup={warmup}"
    ours, theirs = case.figures["troupe_ms"], case.figures["torch_ms"] = [], []
    for _ in range(1 if is_small else 3):
        ours.append(step_ms(case, start_native(case, job), warmup))
        theirs.append(torch_step_ms(case, "torch_step.py", *flags))
    require_at_least(case, "lead", median(theirs) / median(ours), LEAST_MLP_LEAD)


def mlp(_: Setup) -> dict[str, Check]:
    return {"against PyTorch": check_mlp}


class Gpt:
    """GPT-2 124M in bf16. Each way is a case of its own, and the last case compares them."""

    def __init__(self, is_small: bool) -> None:
        self._sizes = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "vocab": 50257}
        self._batch, self._steps, self._warmup = 8, 40, 10
        if is_small:
            self._sizes = {"layers": 1, "heads": 2, "width": 16, "context": 8, "vocab": 256}
            self._batch, self._steps, self._warmup = 2, 4, 2
        self._ms: dict[str, float] = {}
        self._losses: dict[str, list[float | None]] = {}

    def time_ours(self, kind: str, case: Case) -> None:
        trainer = {"precision": "bf16"} | ({"fused_kernels": True} if kind == "fused" else {})
        keys = gpt_job(case, self._sizes, max_steps=self._steps, batch_size=self._batch, **trainer)
        job = start_native(case, keys | {"optimizer": {"name": "adamw", "lr": 1e-4}})
        case.figures["step_ms"] = self._ms[kind] = step_ms(case, job, self._warmup)
        case.figures["first_losses"] = self._losses[kind] = job.column("loss")[:5]

    def time_theirs(self, kind: str, case: Case) -> None:
        sizes = {**self._sizes, "batch": self._batch, "steps": self._steps, "warmup": self._warmup}
        flags = [*(f"--{name}={size}" for name, size in sizes.items()), *["--compile"] * (kind == "compiled")]
        case.figures["step_ms"] = self._ms[kind] = torch_step_ms(case, "torch_gpt.py", *flags)

    def compare(self, case: Case) -> None:
        case.need("torch")
        case.figures["step_ms"] = self._ms
        if missing := {"plain", "fused", "compiled"} - self._ms.keys():
            raise Failure(f"this run has no time for {' or '.join(sorted(missing))}")
        if not worst_difference(self._losses["fused"], self._losses["plain"]) <= GPT_LOSS_TOLERANCE:
            raise Failure("the fused kernels' losses are not the plain ones'")
        require_at_least(case, "lead", self._ms["compiled"] / self._ms["fused"], LEAST_GPT_LEAD)


def gpt(setup: Setup) -> dict[str, Check]:
    model = Gpt(setup.is_rehearsal)
    ours = {kind: partial(model.time_ours, kind) for kind in ("fused", "plain")}
    theirs = {kind: partial(model.time_theirs, kind) for kind in ("eager", "compiled")}
    return {**ours, **theirs, "fused against compiled": model.compare}
