"""Runs lora.py on 3 workers, two of which it kills. Then runs it in peace, and compares the bytes."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_BEFORE_A_KILL = 3


def kill_when_whole(run: "subprocess.Popen[bytes]", events: Path, rank: int, after: int) -> int:
    """Waits for a full group of a later generation than `after`, and returns that."""
    while run.poll() is None:
        time.sleep(0.1)
        lines = map(json.loads, events.read_text().split("\n")[:-1] if events.exists() else [])
        latest = {event["event"]: event for event in lines}
        group, step = latest.get("membership"), latest.get("step")
        if group and step and group["generation"] > after and len(group["workers"]) == 3:
            if step["step"] >= group["step"] + STEPS_BEFORE_A_KILL:
                print(f"Killing rank {rank} after step {step['step']}", flush=True)
                os.kill(group["workers"][rank]["pid"], signal.SIGKILL)
                return int(group["generation"])
    sys.exit(f"The job ended before rank {rank} could be killed")


def fine_tune(folder: Path, victims: list[int]) -> str:
    """Returns the digest of the adapter's weights."""
    troupe = [sys.executable, "-m", "troupe", "run", "-n", "1:3", "--set=trainer.exact=true"]
    program = [sys.executable, str(Path(__file__).with_name("lora.py")), f"--out={folder}/adapter"]
    with subprocess.Popen([*troupe, f"--out={folder}/run", "--", *program]) as run:
        generation = -1
        for rank in victims:
            generation = kill_when_whole(run, folder / "run/events.jsonl", rank, generation)
    if run.returncode != 0:
        sys.exit(run.returncode)
    return hashlib.sha256((folder / "adapter/adapter_model.safetensors").read_bytes()).hexdigest()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        stormy, calm = fine_tune(Path(folder, "stormy"), [2, 0]), fine_tune(Path(folder, "calm"), [])
    print(f"\n{stormy}  two workers killed\n{calm}  undisturbed")
    print("The weights are the same." if stormy == calm else "THE WEIGHTS DIFFER.")
    return int(stormy != calm)


if __name__ == "__main__":
    sys.exit(main())
