"""The C side, as ctypes sees it: <troupe/plugin.h>, <troupe/model.h>, <troupe/trainer.h> and guest.h."""

import ctypes
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from .._command import home

MAJOR, MINOR = 1, 1
OK, FAILED = 0, 1
ACCUMULATE = 2
REDUCTIONS = {"sum": 1, "mean": 2, "min": 3, "max": 4}
MOST_MESSAGE_BYTES = 3600
PACKAGE = Path(__file__).parents[1]


class Matrix(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("rows", c_size_t),
        ("columns", c_size_t),
        ("stride", c_size_t),
        ("type", c_uint32),
        ("flags", c_uint32),
    ]


class Hook(Structure):
    _fields_ = [("name", c_char_p), ("signature", c_char_p), ("function", c_void_p)]


class Plugin(Structure):
    _fields_ = [
        ("abi_major", c_uint16),
        ("abi_minor", c_uint16),
        ("size", c_uint32),
        ("kind", c_char_p),
        ("name", c_char_p),
        ("hooks", POINTER(Hook)),
        ("hook_count", c_uint32),
        ("payload_size", c_uint32),
    ]


class Outputs(Structure):
    _fields_ = [("losses", POINTER(c_double)), ("count", c_uint64)]


class Tuning(Structure):
    _fields_ = [
        (name, c_double)
        for name in (
            "rate_factor",
            "beta1",
            "beta2",
            "eps",
            "decay",
            "decouples_decay",
            "momentum",
            "nesterov",
        )
    ]


class Cargo(Structure):
    _fields_ = [
        ("model", POINTER(Plugin)),
        ("callbacks", POINTER(Plugin)),
        ("callback_count", c_size_t),
        ("lanes", POINTER(c_size_t)),
        ("lane_count", c_size_t),
        ("val_samples", c_size_t),
        ("weights", POINTER(c_void_p)),
        ("groups", POINTER(c_size_t)),
        ("group_count", c_size_t),
    ]


class Extra(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_size_t)),
        ("rank", c_size_t),
        ("data", c_void_p),
        ("bytes", c_size_t),
    ]


class Scene(Structure):
    _fields_ = [
        ("generation", c_uint64),
        ("rank", c_size_t),
        ("world_size", c_size_t),
        ("step", c_int64),
        ("epoch", c_int64),
        ("batch", c_size_t),
        ("stream", c_void_p),
        ("parameters", c_void_p),
        ("is_catching_up", c_bool),
    ]


class Stint(Structure):
    _fields_ = [
        ("is_training", c_bool),
        ("position", c_size_t),
        ("count", c_size_t),
        ("samples", POINTER(c_int64)),
        ("weight", c_double),
        ("score", c_void_p),
    ]


OPEN = CFUNCTYPE(c_int32, c_void_p, c_char_p, c_bool, c_int, c_void_p)
TUNE = CFUNCTYPE(c_int32, c_void_p, POINTER(Tuning))
LIST = CFUNCTYPE(c_int32, c_void_p, POINTER(POINTER(Extra)), POINTER(c_size_t))


class GuestTable(Structure):
    _fields_ = [("size", c_size_t), ("open", OPEN), ("tune", TUNE), ("list_extras", LIST)]


# The forms of hooks: their text, which the loader compares, and what follows `self` and the handle.
FORMS: dict[str, tuple[str, list[Any]]] = {
    "CREATE": ("void **, troupe_options *", []),
    "BLUEPRINT": ("void *, troupe_blueprint *", []),
    "PASS": ("void *, troupe_pass *", []),
    "TRAINER": ("void *, troupe_trainer *", []),
    "OUTPUTS": ("void *, troupe_trainer *, const troupe_outputs *", [POINTER(Outputs)]),
    "MESSAGE": ("void *, troupe_trainer *, const char *", [c_char_p]),
    "STATE": ("void *, troupe_trainer *, const void *, size_t", [c_void_p, c_size_t]),
    "JOINER": ("void *, troupe_trainer *, int", [c_int]),
}

# The calls that we make through handles: each one's place in its table, its result, and its arguments.
STATUS = c_int32
CALLS: dict[str, tuple[int, Any, list[Any]]] = {
    "declare_samples": (0, None, [c_size_t, c_int, c_size_t]),
    "declare_parameter": (1, None, [c_char_p, POINTER(c_size_t), c_size_t, c_int, c_double]),
    "gradient": (4, Matrix, [c_int32]),
    "gradient_done": (5, None, [c_int32]),
    "log": (6, None, [c_char_p, c_double]),
    "request_stop": (7, None, []),
    "samples": (8, c_size_t, []),
    "set_learning_rate": (15, None, [c_double]),
    "request_checkpoint": (16, None, []),
    "all_reduce": (17, STATUS, [c_void_p, c_size_t, c_int]),
    "broadcast": (18, STATUS, [c_void_p, c_size_t, c_int]),
    "barrier": (19, STATUS, []),
    "read_gradient": (20, STATUS, [c_char_p, c_void_p, c_size_t]),
    "save_state": (21, None, [c_char_p, c_size_t]),
    "write_file": (22, None, [c_char_p, c_char_p, c_size_t]),
    "save_weights": (24, None, [c_char_p]),
}


class Abandoned(BaseException):
    """A call has failed, as when a peer is lost. The C side knows why, and the hook must return."""


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(home() / "lib/troupe/executor.so"))
    for name, result, arguments in (
        ("serve", c_int, [POINTER(GuestTable), c_int, POINTER(c_char_p)]),
        ("fail", None, [c_void_p, c_char_p]),
        ("look", None, [POINTER(Scene)]),
        ("stint", None, [c_void_p, POINTER(Stint)]),
        ("offset", c_size_t, [c_size_t]),
        ("figure", c_char_p, [c_size_t, POINTER(c_double)]),
    ):
        function = getattr(loaded, f"troupe_guest_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


class Handle:
    """A troupe_trainer, troupe_pass or troupe_blueprint. It is valid until the hook returns."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._table = c_void_p.from_address(address + ctypes.sizeof(c_void_p)).value

    def call(self, name: str, *arguments: object) -> Any:
        result = function_at(self._table, name)(self.address, *arguments)
        if CALLS[name][1] is STATUS and result != OK:
            raise Abandoned
        return result


@functools.lru_cache(maxsize=256)
def function_at(table: int, name: str) -> Callable[..., Any]:
    place, result, arguments = CALLS[name]
    address = c_void_p.from_address(table + place * ctypes.sizeof(c_void_p)).value
    assert address
    return CFUNCTYPE(result, c_void_p, *arguments)(address)


def describe(problem: BaseException) -> bytes:
    """Its traceback, from the first frame that is not ours. What is too long for an error is in the log."""
    frames = problem.__traceback__
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).is_relative_to(PACKAGE):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(problem), problem, frames)).rstrip()
    summary = traceback.format_exception_only(problem)[0].strip().partition("\n")[0][:300]

    text = trace.encode(errors="backslashreplace")
    if len(text) > MOST_MESSAGE_BYTES:
        print(trace, file=sys.stderr)
        text = text[: MOST_MESSAGE_BYTES // 3] + b"\n  ...\n" + text[-MOST_MESSAGE_BYTES // 2 :]
    return f"{summary}\n{text.decode(errors='ignore')}".encode(errors="backslashreplace")


def guarded(function: Callable[..., object]) -> Callable[..., int]:
    """For a function whose first argument is a handle. No exception may reach C."""

    def call(handle: int, *arguments: object) -> int:
        try:
            function(handle, *arguments)
        except Abandoned:
            return FAILED
        except BaseException as problem:
            library().troupe_guest_fail(handle, describe(problem))
            return FAILED
        return OK

    return call


kept: list[object] = []  # what C may call at any time


def make_hook(name: str, form: str, function: Callable[..., object]) -> Hook:
    text, extras = FORMS[form]
    call = guarded(function)
    pointer = CFUNCTYPE(c_int32, c_void_p, c_void_p, *extras)(lambda _, *arguments: call(*arguments))
    kept.append(pointer)
    return Hook(name.encode(), f"troupe_status ({text})".encode(), ctypes.cast(pointer, c_void_p))


def make_plugin(kind: str, name: str, hooks: list[Hook]) -> Plugin:
    payload = ctypes.sizeof(Matrix if kind == "model" else Outputs)
    size = ctypes.sizeof(Plugin)
    return Plugin(MAJOR, MINOR, size, kind.encode(), name.encode(), array(Hook, hooks), len(hooks), payload)


def array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def doubles(values: Sequence[float]) -> Any:
    return array(c_double, values)


def characters(start: bytes, size: int) -> Any:
    return (ctypes.c_char * size).from_buffer(bytearray(start.ljust(size, b"\0")))


def figures() -> dict[str, float]:
    found, value = {}, c_double()
    for index in itertools.count():
        name = library().troupe_guest_figure(index, value)
        if name is None:
            break
        found[name.decode(errors="replace")] = value.value
    return found
