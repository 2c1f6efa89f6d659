"""Trains job.yaml while killing its workers, then again on one worker in peace, and compares the weights."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

JOB = Path(__file__).with_name("job.yaml")
STEPS_BETWEEN_KILLS = 150


def events(out: Path, kind: str) -> list[dict[str, Any]]:
    path = out / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def kill_workers(run: "subprocess.Popen[bytes]", out: Path) -> int:
    """Kills the next rank each time that the group has been whole for a while."""
    kills, struck = 0, 0
    while run.poll() is None:
        time.sleep(0.1)
        group = (events(out, "membership") or [{"generation": 0}])[-1]
        if group["generation"] > struck and len(group["workers"]) == 3:
            if len(events(out, "step")) > group["step"] + STEPS_BETWEEN_KILLS and not events(out, "profile"):
                os.kill(group["workers"][kills % 3]["pid"], signal.SIGKILL)
                kills, struck = kills + 1, group["generation"]
    return kills


def digest(out: Path) -> str:
    return hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()


def main(troupe: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        stormy, calm = Path(folder, "stormy"), Path(folder, "calm")
        with subprocess.Popen([troupe, "run", JOB, "--out", stormy], stdout=subprocess.DEVNULL) as run:
            kills = kill_workers(run, stormy)
        if run.returncode != 0:
            return run.returncode
        print("\nAgain, undisturbed, on one worker...", flush=True)
        subprocess.run(
            [troupe, "run", JOB, "--out", calm, "--set", "workers=1"], capture_output=True, check=True
        )

        print(f"\n{digest(stormy)}  {len(events(stormy, 'step'))} steps, {kills} workers killed")
        print(f"{digest(calm)}  {len(events(calm, 'step'))} steps, undisturbed")
        print("The weights are the same." if digest(stormy) == digest(calm) else "THE WEIGHTS DIFFER.")
        return int(digest(stormy) != digest(calm))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
