"""Turns Fashion-MNIST into tokens, and shows the image GPT's peak memory at each ZeRO stage.

usage: python3 stages.py TROUPE [--set KEY=VALUE]...
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
DATA = Path("/usr/share/datasets/fashion-mnist")
IDX_HEADER, LEVELS = 16, 32

# With shared memory a worker's resident pages include its peers', which hides what each saves.
SHORT_RUN = ["trainer.max_steps=2", "trainer.batch_size=4", "data.val=null", "backend=gloo"]


def write_tokens(split: str) -> None:
    """One token comes first, so that the targets of each sample are one whole image."""
    pixels = gzip.decompress((DATA / f"{split}-images-idx3-ubyte.gz").read_bytes())[IDX_HEADER:]
    levels = bytes(grey * LEVELS // 256 for grey in range(256))
    (HERE / f"{split}.pixels").write_bytes(b"\0" + pixels.translate(levels))


def peak_memory(troupe: str, stage: int, flags: list[str]) -> float:
    settings = [f"--set={setting}" for setting in [*SHORT_RUN, f"trainer.zero_stage={stage}"]]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            [troupe, "run", HERE / "job.yaml", "--out", out, *settings, *flags], check=True, stdout=sys.stderr
        )
        events = [json.loads(line) for line in Path(out, "events.jsonl").read_text().splitlines()]
    return next(float(event["value"]) for event in events if "peak_memory" in event.get("name", ""))


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    write_tokens("train")
    write_tokens("t10k")
    peaks = [peak_memory(sys.argv[1], stage, sys.argv[2:]) for stage in (0, 1, 2)]
    for stage, peak in enumerate(peaks):
        print(f"stage {stage}: {peak:.0f} MiB a worker")


if __name__ == "__main__":
    main()
