"""The base Python, which is the one that runs this: what it has installed, and where."""

from __future__ import annotations

import os
import re
import sys
from importlib import metadata

SITE_FOLDERS = ("site-packages", "dist-packages")
RECORDS = (".dist-info", ".egg-info", ".egg-link", ".pth")
VERSION = re.compile(  # PEP 440's. uv stops at any other, such as some of Debian's.
    r"(\d+!)?\d+(\.\d+)*(\.?(a|b|rc)\d*)?(\.?post\d*)?(\.?dev\d*)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?", re.IGNORECASE
)


def records_in(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith(RECORDS))


def holds_packages(folder: str) -> bool:
    """A folder of the job's own code is no such folder, even if a build has left an egg-info in it."""
    if not (os.path.isdir(folder) and os.access(folder, os.R_OK)):
        return False
    return folder.endswith(SITE_FOLDERS) or any(name.endswith(".dist-info") for name in records_in(folder))


def folders() -> list[str]:
    return list(filter(holds_packages, sys.path[1:]))


def identity() -> object:
    """It changes with the interpreter, and whenever a package is installed or removed."""
    packages = [
        (folder, [(name, os.lstat(os.path.join(folder, name)).st_mtime_ns) for name in records_in(folder)])
        for folder in folders()
    ]
    machine = os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION")  # nodes may share a home folder
    return os.path.realpath(sys.executable), sys.prefix, sys.version, machine, packages


def normalized(name: str) -> str:
    """As in the name of a dist-info folder."""
    return re.sub(r"[-_.]+", "_", name).lower()


def distributions() -> dict[str, metadata.Distribution]:
    """Of two with one name, the one that would be imported."""
    found: dict[str, metadata.Distribution] = {}
    for each in metadata.distributions(path=folders()):
        fields = (each.read_text("METADATA") or each.read_text("PKG-INFO")) and each.metadata
        if fields and "Name" in fields and "Version" in fields and VERSION.fullmatch(fields["Version"]):
            found.setdefault(normalized(fields["Name"]), each)
    return found
