"""The one file that a user sends in. Each run adds to it, and replaces the cases that it repeats."""

import json
import os
import re
import threading
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

FORMAT = 1
SECRET_NAMES = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
SHORTEST_SECRET = 8


def without_secrets(text: str) -> str:
    """Of JSON, in which a command's output might show a variable's value."""
    for name, value in os.environ.items():
        if SECRET_NAMES.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(json.dumps(value)[1:-1], "[hidden]")
    return text


class Report:
    def __init__(self, path: Path, is_rehearsal: bool) -> None:
        """Raises ValueError for a file that is not a report of this format."""
        self._path, self._lock = path, threading.Lock()
        self._contents: Any = {"format": FORMAT, "runs": [], "stages": {}}
        if path.exists():
            self._contents = json.loads(path.read_text())
            if not isinstance(self._contents, dict) or self._contents.get("format") != FORMAT:
                raise ValueError(f"it does not have the format {FORMAT}")
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._run = {"started": started, "is_rehearsal": is_rehearsal}
        self._contents["runs"].append(self._run)
        self._save()

    def describe_run(self, result: dict[str, Any]) -> None:
        self._run |= result
        self._save()

    def add(self, stage: str, case: str, result: dict[str, Any]) -> None:
        with self._lock:
            run = len(self._contents["runs"]) - 1
            self._contents["stages"].setdefault(stage, {})[case] = {"run": run, **result}
            self._save()

    def counts(self) -> Counter[str]:
        return Counter(
            each["result"] for cases in self._contents["stages"].values() for each in cases.values()
        )

    def stages(self) -> set[str]:
        return set(self._contents["stages"])

    def _save(self) -> None:
        draft = self._path.with_name(f"{self._path.name}.draft")
        draft.write_text(without_secrets(json.dumps(self._contents, indent=1)) + "\n")
        draft.replace(self._path)
