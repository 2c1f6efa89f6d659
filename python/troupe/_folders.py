"""Folders for results."""

import itertools
import re
from pathlib import Path


def claim_folder(parent: Path, name: str) -> Path:
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name)
    for number in itertools.count(1):
        try:
            (parent / f"{stem}-{number}").mkdir(0o700, parents=True)
        except FileExistsError:
            continue
        break
    return parent / f"{stem}-{number}"
