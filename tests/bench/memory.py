"""The workers' PSS at each ZeRO stage, with AdamW: a deep MLP, and GPT-2 124M beside `troupe check`."""

import re
import subprocess
import sys
from pathlib import Path

from running import running

JOB = ["workers=4", f"model.sizes={[784, *[1024] * 24, 10]}", "trainer.max_epochs=1000"]
STAGES = range(4)
GPT = Path(__file__).with_name("gpt.yaml")


def measure(troupe: str, settings: list[str], job: Path) -> int:
    """The sum over the workers in bytes, once every buffer has been used."""
    with running(troupe, *settings, job=job) as run:
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in run.await_steps(2)]
    return 1024 * sum(
        int(size) for text in rollups for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE)
    )


def summed_pss(troupe: str, backend: str, stage: int) -> int:
    return measure(
        troupe, [*JOB, f"backend={backend}", f"trainer.zero_stage={stage}"], GPT.with_name("mlp.yaml")
    )


def predicted(troupe: str, settings: list[str]) -> float:
    report = subprocess.check_output([troupe, "check", GPT, *(f"--set={s}" for s in settings)], text=True)
    [(size, unit)] = re.findall(r"total +([\d.]+) ([MG])iB", report)
    return float(size) * (1 << {"M": 20, "G": 30}[unit])


def compare_gpt(troupe: str) -> None:
    print("\nGPT-2 124M, a sample of 1,024 tokens and MiB, a worker\n\nworkers  stage  predicted  measured")
    for workers in 1, 2:
        for stage in STAGES if workers > 1 else [0]:
            settings = [
                "model={plugin: gpt2}",
                f"workers={workers}",
                f"trainer.batch_size={workers}",
                f"trainer.zero_stage={stage}",
            ]
            guess, found = predicted(troupe, settings), measure(troupe, settings, GPT) / workers
            print(
                f"{workers:7}{stage:7}{guess / 2**20:11.0f}{found / 2**20:10.0f}{found / guess - 1:+8.1%}",
                flush=True,
            )


def main() -> None:
    print("Summed PSS of 4 workers, MiB\n\nbackend  stage 0  stage 1  stage 2  stage 3    1/0    2/1    3/2")
    for backend in ("shm", "gloo"):
        pss = [summed_pss(sys.argv[1], backend, stage) for stage in STAGES]
        sizes = "".join(f"{size >> 20:9}" for size in pss)
        ratios = "".join(f"{pss[stage] / pss[stage - 1]:7.2f}" for stage in STAGES[1:])
        print(f"{backend:7}{sizes}{ratios}")
    compare_gpt(sys.argv[1])


if __name__ == "__main__":
    main()
