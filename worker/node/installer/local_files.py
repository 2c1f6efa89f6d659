"""The files and folders that requirements name: what they hold, and a copy of them to install from."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
INDEX_FILES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".html", ".metadata")
BY_PRODUCTS = (".git", "__pycache__", "*.egg-info", "slurm-*.out", "nohup.out")
FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta", ".troupe")  # of a Python environment, or a job's results


def is_project(path: Path) -> bool:
    return any((path / name).is_file() for name in PROJECT_FILES)


def is_source(path: Path) -> bool:
    """What tools leave in a folder does not change the package that is built from it."""
    if any(map(path.match, BY_PRODUCTS)):
        return False
    if path.name in ("build", "runs") and is_project(path.parent) and not (path / "__init__.py").exists():
        return False
    return path.is_file() or (path.is_dir() and not any((path / mark).exists() for mark in FOREIGN_MARKS))


def sources(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files there, through links too."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in parents:
        for member in filter(is_source, sorted(path.iterdir())):
            yield from sources(member, (*parents, real))


def members(path: Path) -> list[Path]:
    """A folder that is no project is searched for packages, and nothing else in it matters."""
    is_whole = path.is_file() or is_project(path)
    return [file for file in sources(path) if is_whole or file.name.endswith(INDEX_FILES)]


def digest_of_file(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            hasher.update(piece)
    return hasher.hexdigest()


def describe(file: Path, root: Path) -> object:
    """A store of packages that the node has, which may be huge, is not read for every worker."""
    if root.is_absolute() and root.is_dir() and not is_project(root):
        info = file.stat()
        return info.st_size, info.st_ctime_ns
    return digest_of_file(file)


def digest(paths: list[str]) -> object:
    """It leaves out where they lie, which differs between jobs."""
    return [
        [(str(file.relative_to(root)), describe(file, root)) for file in members(root)]
        for root in map(Path, paths)
    ]


def stage(paths: list[str], root: Path) -> Path:
    """Lays out the relative paths under `root`, and returns what stands for our folder there."""
    here = root / Path.cwd().relative_to("/")
    here.mkdir(parents=True)
    relative = [Path(path) for path in paths if not os.path.isabs(path)]
    for path in sorted(relative, key=is_project, reverse=True):
        if path.is_dir():
            (here / path).mkdir(parents=True, exist_ok=True)
        for file in members(path):
            place(file, here / file, is_copied=is_project(path) or file.suffix != ".whl")
        if (path / ".git").exists():  # a build may ask it for the version
            place(path / ".git", here / path / ".git", is_copied=False)
    return here


def place(original: Path, staged: Path, is_copied: bool) -> None:
    """A build writes into its project, and trusts what an earlier one left there. So it gets a copy."""
    staged.parent.mkdir(parents=True, exist_ok=True)
    if staged.exists():
        return
    if is_copied:
        shutil.copy(original, staged)
    else:
        staged.symlink_to(original.resolve())
