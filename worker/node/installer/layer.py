"""A layer: a virtual environment that has only what the base Python lacks, and finds the rest in the base.

uv looks only at the environment that it installs into. So while it runs, each of the base's packages has a
placeholder there, with its metadata and no files. uv keeps a placeholder that meets the requirements, and
replaces one that does not.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import venv
from importlib import metadata
from pathlib import Path

import base_python
import local_files
import uv_command

PLACEHOLDER = "TROUPE_PLACEHOLDER"
SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint({entry.name!r}, {entry.value!r}, {entry.group!r}).load()())
"""


def python_of(folder: Path) -> Path:
    return folder / "bin/python"


def packages_of(folder: Path) -> Path:
    return next(folder.glob("lib/*/site-packages"), folder)


def versions(folder: Path) -> dict[str, str]:
    names = (record.stem.partition("-") for record in packages_of(folder).glob("*.dist-info"))
    return {name.replace("_", "-").lower(): version for name, _, version in names}


def add_placeholder(packages: Path, name: str, distribution: metadata.Distribution) -> None:
    extras = distribution.metadata.get_all("Provides-Extra") or []
    lines = [
        *("Metadata-Version: 2.1", f"Name: {name}", f"Version: {distribution.version}"),
        *(f"Requires-Dist: {each}" for each in distribution.requires or []),
        *(f"Provides-Extra: {each}" for each in extras),
    ]
    (record := packages / f"{name}-{distribution.version}.dist-info").mkdir()
    (record / "METADATA").write_text("\n".join(lines) + "\n", "utf-8")
    (record / PLACEHOLDER).touch()
    owned = ("METADATA", PLACEHOLDER, "RECORD")
    (record / "RECORD").write_text("".join(f"{record.name}/{file},,\n" for file in owned), "utf-8")


def add_scripts(folder: Path, distribution: metadata.Distribution) -> None:
    """The base's own would start the base."""
    for entry in distribution.entry_points:
        script = folder / "bin" / os.path.basename(entry.name)
        if entry.group == "console_scripts" and not os.path.lexists(script):
            script.write_text(SCRIPT.format(python=shlex.quote(str(python_of(folder))), entry=entry), "utf-8")
            script.chmod(0o755)


def link_to_base(folder: Path) -> None:
    packages, folders = packages_of(folder), base_python.folders()
    links = "".join(f"import site; site.addsitedir({each!a})\n" for each in folders)
    (packages / "~troupe-base.pth").write_text(links)  # whose name sorts after the layer's own

    hook = Path(__file__).with_name("startup.py").read_text("utf-8")
    call = f"start({str(packages)!a}, {folders!a}, {sys.implementation.cache_tag!a})\n"
    (folder / "startup").mkdir()
    (folder / "startup/sitecustomize.py").write_text(f"{hook}\n\n{call}", "utf-8")


def write_lists(scratch: Path, file: str, packages: str, pins: str) -> list[str]:
    """Returns the requirements files for uv."""
    (scratch / "pins.txt").write_text(pins, "utf-8")
    (scratch / "requirements").write_bytes(os.fsencode(packages) + b"-c pins.txt\n")
    return [*([file] if file else []), str(scratch / "requirements")]


def build(folder: Path, file: str, packages: str, pins: str, paths: list[str]) -> None:
    """`folder` exists. `file` or `packages` has the requirements, which name `paths`."""
    uv = uv_command.find()
    venv.create(folder, symlinks=True)
    link_to_base(folder)
    distributions = base_python.distributions()
    for name, distribution in distributions.items():
        add_placeholder(packages_of(folder), name, distribution)

    (scratch := folder / "scratch").mkdir()
    here = local_files.stage(paths, stage := scratch / "stage")
    uv_command.install(
        uv, python_of(folder), write_lists(scratch, file, packages, pins), here, scratch, stage
    )
    shutil.rmtree(scratch)

    for mark in list(packages_of(folder).glob(f"*.dist-info/{PLACEHOLDER}")):
        add_scripts(folder, distributions[mark.parent.name.partition("-")[0]])
        shutil.rmtree(mark.parent)


def activated(folder: Path, variables: dict[str, str]) -> dict[str, str]:
    """PYTHONPATH reaches an interpreter that is named by its path: see startup.py."""
    python_path = filter(None, [str(folder / "startup"), variables.get("PYTHONPATH")])
    return {
        **variables,
        "PATH": f"{folder / 'bin'}:{variables.get('PATH', os.defpath)}",
        "PYTHONPATH": ":".join(python_path),
        "VIRTUAL_ENV": str(folder),
        "TROUPE_PYTHON": str(python_of(folder)),
    }
