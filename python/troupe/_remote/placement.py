"""What is asked of the scheduler for a process, and what that process is told of its program."""

import base64
import os
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

from .messenger import Contact
from .references import Packed

NODE_LABEL = "troupe.node"
ORDERS_VARIABLE = "TROUPE_ORDERS"
MAX_CREATION_BYTES = 48 << 10  # in a variable, of which Linux takes 128 KiB

STOP_GRACE_MS = 1000  # in which an idle process exits by itself

# As CpuRequest.Change in scheduler.proto.
RELEASE, TAKE_IF_FREE, TAKE = range(3)

# The package is the node's own, if its Python has one.
MAIN = "import sys; sys.path.append(sys.argv.pop(1)); from troupe._remote.host import main; main()"


class Demand(NamedTuple):
    cpus: float = 0
    gpus: float = 0
    placement: str = "pack"
    labels: tuple[str, ...] = ()
    group: int = 0
    seat: int = 0  # counted from 1; 0 for any


class Shape(NamedTuple):
    """Tasks of one shape can share workers."""

    demand: Demand
    env: tuple[tuple[str, str], ...] = ()


class Process(NamedTuple):
    command: tuple[str, ...]
    env: tuple[str, ...]
    uploads: tuple[str, ...]
    name: str = ""
    handle: bytes = b""
    max_restarts: int = 0
    is_held: bool = False


class Program(NamedTuple):
    """What all the processes of a program know."""

    id: str
    driver: Contact
    lease: int  # the driver's
    python: tuple[str, ...]  # the command
    python_version: tuple[int, ...]
    path: tuple[str, ...]
    folder: str
    uploads_folder: bool
    env: tuple[tuple[str, str], ...]
    namespace: str | None
    store_bytes: int | None
    spill_folder: str | None


class Orders(NamedTuple):
    """For one process. With no `creation`, it runs tasks, or is a store."""

    program: Program
    shape: Shape
    creation: Packed | None = None
    is_store: bool = False
    is_detached: bool = False

    def as_process(self) -> Process:
        """The scheduler keeps such a variable encrypted, and shows it nowhere."""
        program = self.program
        variables = {**dict(program.env), **dict(self.shape.env)}
        variables[ORDERS_VARIABLE] = base64.b64encode(pickle.dumps(self)).decode()
        return Process(
            (*program.python, "-u", "-P", "-c", MAIN, str(Path(__file__).parents[2])),
            tuple(f"{key}={value}" for key, value in variables.items()),
            (program.folder,) if program.uploads_folder and not self.is_store else (),
        )


def take_orders() -> Orders:
    orders: Orders = pickle.loads(base64.b64decode(os.environ.pop(ORDERS_VARIABLE)))
    return orders


def own_import_path() -> tuple[str, ...]:
    """What another Python would not have by itself."""
    folders = [Path(each).absolute() for each in sys.path]
    installed = {Path(each, "lib") for each in (sys.prefix, sys.base_prefix)}
    return tuple(
        str(folder)
        for folder in folders
        if installed.isdisjoint(folder.parents)
        and {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    )
