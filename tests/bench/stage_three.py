"""Trains a PyTorch GPT at stage 3 and under FSDP2, in turn, on 2 workers over TCP."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from running import TUNING, parse_arguments, run_peer, spread, started, torchrun

PROGRAM = str(Path(__file__).with_name("torch_stage_three.py"))
MODELS = {
    "4 layers of 128": ["--layers=4", "--width=128", "--batch=8", "--steps=60"],
    "12 layers of 512": ["--layers=12", "--width=512", "--batch=4", "--steps=10"],
}

Figures = dict[str, float]


def reported(train: Callable[[str], object]) -> Figures:
    """The highest of any worker's."""
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        reports = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return {key: max(each[key] for each in reports) for key in reports[0]}


def with_fsdp2(python: str, flags: list[str], **environment: str) -> Figures:
    return reported(
        lambda folder: run_peer([*torchrun(python), PROGRAM, "fsdp2", folder, *flags], **environment)
    )


def with_troupe(troupe: str, python: str, flags: list[str]) -> Figures:
    def train(folder: str) -> None:
        job = ["-n", "2", "--set=recovery.mirrors=0", "--set=backend=gloo"]
        program = [python, PROGRAM, "troupe", folder, *flags]
        with started(lambda out: [troupe, "run", *job, "--out", out, "--", *program]) as run:
            run.finish()

    return reported(train)


def main() -> None:
    args = parse_arguments(__doc__, rounds=5)
    for name, flags in MODELS.items():
        rounds = [
            {
                "troupe": with_troupe(args.troupe, args.peer, flags),
                "FSDP2, tuned": with_fsdp2(args.peer, flags),
                "FSDP2, with malloc's defaults": with_fsdp2(args.peer, flags, **dict.fromkeys(TUNING, "")),
            }
            for _ in range(args.rounds)
        ]
        print(name)
        for way in rounds[0]:
            rates, peaks = ([each[way][key] for each in rounds] for key in ("tokens_per_s", "peak_mib"))
            leads = [each["troupe"]["tokens_per_s"] / each[way]["tokens_per_s"] for each in rounds]
            print(
                f"  {way}: {spread(rates, ',.0f')} tokens/s, {spread(peaks, ',.0f')} MiB at a worker's peak;"
            )
            print(f"    troupe's lead: {spread(leads, '.2f')}", flush=True)


if __name__ == "__main__":
    main()
