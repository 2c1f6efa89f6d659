"""Objects as values and back, with cloudpickle. Arrays go out of band, and a large value into the node's
store."""

import collections
import io
import marshal
import os
import pickle
import traceback
import types
from typing import Any

import cloudpickle

from ..errors import Error, Refused
from ..exceptions import RayTaskError
from .references import Failure, ObjectRef, Packed, Value, pickling
from .store_client import StoreClient

MAX_INLINE_BYTES = 100 << 10
MAX_PRINTED = 4000  # of the traceback of an exception that nobody has seen
SCALARS = frozenset({type(None), bool, int, float, str, bytes})  # which need nothing of cloudpickle's


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's own copy of a function's code has no file name, so its tracebacks would show no
    source."""

    dispatch_table = collections.ChainMap(
        {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )


class Serializer:
    """Not with the messenger's lock, since it runs the user's code and may wait for a store."""

    def __init__(self, store: StoreClient) -> None:
        self._store = store

    def pack(self, thing: Any, is_plain: bool = False, max_inline: int = MAX_INLINE_BYTES) -> Packed:
        """`is_plain` says that it is only containers of scalars."""
        if is_plain or type(thing) in SCALARS:
            data = pickle.dumps(thing, 5)
            return data if len(data) <= max_inline else self._store.put([data], [])

        buffers: list[pickle.PickleBuffer] = []
        refs: list[ObjectRef[Any]] = []
        outer, pickling.refs = getattr(pickling, "refs", None), refs
        try:
            Pickler(file := io.BytesIO(), 5, buffers.append).dump(thing)
        except (TypeError, pickle.PicklingError) as problem:
            raise Refused(f"functions, arguments and results travel as pickles: {problem}") from problem
        finally:
            pickling.refs = outer

        data = file.getvalue()
        parts = [data, *(buffer.raw() for buffer in buffers)]
        if sum(map(len, parts)) > max_inline:
            return self._store.put(parts, refs)
        return Value([bytes(part) for part in parts], refs) if buffers or refs else data

    def pack_exception(self, name: str, problem: BaseException) -> Value:
        """One that is passed on from another task keeps its first cause."""
        frames = problem.__traceback__
        while frames and is_ours(frames.tb_frame):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(problem), problem, frames))

        cause = problem.cause if isinstance(problem, RayTaskError) else problem
        try:
            value = self.pack((name, text, cause if survives_pickling(cause) else WithoutConstructor(cause)))
        except Exception:
            value = self.pack(
                (name, text, Error(f"a {type(cause).__name__}, which cannot be pickled: {cause}"))
            )
        return (Value([value]) if isinstance(value, bytes) else value)._replace(
            failure=Failure(f"in {name}:\n{text[-MAX_PRINTED:]}")
        )

    def unpack(self, value: Packed, timeout: float | None = None) -> Any:
        """Raises it, if it is an error. The timeout is for fetching it from another node."""
        if isinstance(value, bytes):
            return pickle.loads(value)

        if value.failure:
            value.failure.is_seen = True
        parts = value.parts if value.location is None else self._store.read(value, timeout)
        thing = pickle.loads(parts[0], buffers=parts[1:])
        if not value.failure:
            return thing
        try:
            raise thing if isinstance(thing, BaseException) else RayTaskError(*thing).as_instanceof_cause()
        finally:
            del thing  # or it would be in a cycle with its traceback, which has the caller's references


def is_ours(frame: types.FrameType) -> bool:
    return os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__)


def survives_pickling(problem: BaseException) -> bool:
    """pickle gives an exception's constructor its `args`, which is wrong for one that builds its message."""
    kind: Any = type(problem)
    if kind.__reduce__ not in (BaseException.__reduce__, OSError.__reduce__):
        return True
    try:
        return str(kind(*problem.__reduce__()[1])) == str(problem)
    except Exception:
        return False


class WithoutConstructor:
    """Is unpickled as the exception, with its `args` and attributes."""

    def __init__(self, problem: BaseException) -> None:
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_exception, (type(self._problem), self._problem.args), vars(self._problem)


def rebuild_exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    problem = kind.__new__(kind)
    problem.args = arguments
    return problem
