"""A worker's process. Its node starts it, with the operands of `troupe _actor`."""

import ctypes
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .._command import program
from . import abi

if TYPE_CHECKING:
    from .guest import Guest

guest: "Guest"


def open_guest(_: int, bundle: bytes, is_on_gpu: bool, threads: int, cargo: int) -> None:
    """PyTorch is imported only now, while the other thread sends heartbeats and the other workers train."""
    global guest
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    from .guest import Guest

    guest = Guest(Path(os.fsdecode(bundle)), is_on_gpu, threads)
    guest.describe(abi.Cargo.from_address(cargo))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    sys.path.insert(0, os.getcwd())  # where the job's `files` are

    table = abi.GuestTable(
        ctypes.sizeof(abi.GuestTable) + ctypes.sizeof(abi.Cargo) + ctypes.sizeof(abi.Scene),
        abi.OPEN(abi.guarded(open_guest)),
        abi.TUNE(abi.guarded(lambda _, out: guest.tune(out))),
        abi.LIST(abi.guarded(lambda _, out, count: guest.list_extras(out, count))),
    )
    words = [os.fsencode(word) for word in (str(program()), *sys.argv[1:])]
    status = abi.library().troupe_guest_serve(table, len(words), (ctypes.c_char_p * (len(words) + 1))(*words))

    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # the module's tensors are views of memory that is gone


main()
