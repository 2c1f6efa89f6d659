"""How the installer fails, and how it writes to the job's log."""

import sys


class Unmet(Exception):
    """No node would do better."""


class NodeFailure(Exception):
    """Another node may do better. So may it after an OSError."""


def say(line: str) -> None:
    sys.stderr.write(f"[troupe: {line}]\n")
    sys.stderr.flush()
