"""Trains with Lightning and with transformers on 2 workers: on their own DDP and on troupe, in turn."""

import json
import tempfile
from pathlib import Path

from running import parse_arguments, run_peer, spread, started

PROGRAM = str(Path(__file__).with_name("torch_frameworks.py"))
CASES = (
    ("lightning", "mlp", "--steps=468"),
    ("lightning", "gpt", "--steps=60"),
    ("lightning", "gpt", "--steps=60", "--accumulation=4"),
    ("transformers", "gpt", "--steps=60"),
    ("transformers", "gpt", "--steps=60", "--accumulation=4"),
)


def rate(python: str, troupe: str | None, case: tuple[str, ...]) -> float:
    """Steps a second, by the program's own clock."""
    with tempfile.TemporaryDirectory() as folder:
        program = [PROGRAM, *case, f"--report={folder}"]
        if troupe:
            with started(lambda out: [troupe, "run", "-n", "2", "--out", out, "--", python, *program]) as run:
                run.finish()
        else:
            launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            run_peer(["chrt", "-b", "0", python, *launcher, *program], OMP_NUM_THREADS="1")
        return float(json.loads(Path(folder, "rate.json").read_text()))


def main() -> None:
    args = parse_arguments(__doc__, 5)
    for case in CASES:
        rounds = [
            (rate(args.peer, None, case), rate(args.peer, args.troupe, case)) for _ in range(args.rounds)
        ]
        theirs, ours = ([each[side] for each in rounds] for side in (0, 1))
        leads = [b / a for a, b in rounds]
        print(f"{' '.join(case)}, steps/s: DDP {spread(theirs, '.2f')}, troupe {spread(ours, '.2f')}")
        print(f"  a lead of {spread(leads, '.2f')}", flush=True)


if __name__ == "__main__":
    main()
