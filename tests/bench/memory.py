"""The workers' summed PSS at each ZeRO stage: 4 workers, AdamW, five hidden layers of 2048."""

import re
import sys
from pathlib import Path

from running import running

JOB = ["workers=4", "model.sizes=[784, 2048, 2048, 2048, 2048, 2048, 10]", "trainer.max_epochs=1000"]


def summed_pss(troupe: str, backend: str, stage: int) -> int:
    """In bytes, once every buffer has been used."""
    with running(troupe, *JOB, f"backend={backend}", f"trainer.zero_stage={stage}") as run:
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in run.await_steps(3)]
    return 1024 * sum(
        int(size) for text in rollups for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE)
    )


def main() -> None:
    print("Summed PSS of 4 workers, MiB\n\nbackend  stage 0  stage 1  stage 2    1/0    2/1")
    for backend in ("shm", "gloo"):
        pss = [summed_pss(sys.argv[1], backend, stage) for stage in (0, 1, 2)]
        sizes = "".join(f"{size >> 20:9}" for size in pss)
        print(f"{backend:7}{sizes}{pss[1] / pss[0]:7.2f}{pss[2] / pss[1]:7.2f}")


if __name__ == "__main__":
    main()
