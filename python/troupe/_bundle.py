"""A call that travels to a job's workers as a pickle, and its result. Both last only as long as the job."""

import json
import mmap
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from . import _torch_settings
from .errors import Refused

ABOUT, OBJECTS, RESULT = "about.json", "objects.pt", "result.pt"


def is_local(module: ModuleType) -> bool:
    """Whether it is the user's own source, which nodes may lack."""
    path = vars(module).get("__file__")
    if not isinstance(path, str) or not path.endswith(".py") or module.__name__ == "__main__":
        return False
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    is_ours = Path(path).is_relative_to(Path(__file__).parent)
    return not (is_installed or is_ours or Path(path).is_relative_to(sysconfig.get_path("stdlib")))


@contextmanager
def local_code_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and name == module.__name__
        and name not in registered
        and is_local(module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def mapped_file_of(array: Any) -> Any:
    """The numpy.memmap of which it is a view, unless that has changes which its file lacks."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename and array.mode != "c" else None


def map_again(path: str, offset: int, size: int, start: int, *form: Any) -> Any:
    shape, dtype, strides = form
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c", offset, (size,)), start, strides)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        """A parametrized module refuses, since pickle could not find its class. Here that goes by value."""
        if isinstance(thing, torch.nn.Module) and is_parametrized(thing):
            return object.__new__, (type(thing),), vars(thing)
        return super().reducer_override(thing)


class LocalPickler(Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Workers on this machine can map the same files."""
        if isinstance(thing, np.ndarray) and (whole := mapped_file_of(thing)) is not None:
            start = thing.ctypes.data - whole.ctypes.data
            return map_again, (
                str(whole.filename),
                whole.offset,
                whole.nbytes,
                start,
                thing.shape,
                thing.dtype,
                thing.strides,
            )
        return super().reducer_override(thing)


def dump(value: Any, file: Path | IO[bytes], pickler: type = Pickler) -> None:
    torch.save(value, file, SimpleNamespace(Pickler=pickler, __name__=__name__), 5)


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def save(call: Callable[..., Any], accepted: Sequence[str], folder: Path, is_for_cluster: bool) -> None:
    """`accepted` are the job's keys that the call acts on, beside those of a Loop."""
    path = [] if is_for_cluster else [str(each) for each in sys.path]
    about = {"python": python_version(), "path": path, "accepted": accepted}
    (folder / ABOUT).write_text(json.dumps(about | {"torch": _torch_settings.capture()}))
    try:
        with local_code_by_value() if is_for_cluster else nullcontext():
            dump(call, folder / OBJECTS, Pickler if is_for_cluster else LocalPickler)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as problem:
        raise Refused(f"the module, data and callbacks travel as a pickle: {problem}") from problem


def read_about(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / ABOUT).read_text()))


def load(folder: Path) -> Callable[..., Any]:
    """Tensors are mapped, so the workers of a node share the data."""
    about = read_about(folder)
    if about["python"] != python_version():
        raise Refused(
            f"the job comes from Python {about['python']}, and {sys.executable} is {python_version()}; "
            "start the node from a matching environment, or with TROUPE_PYTHON"
        )
    sys.path[:0] = [*about["path"], str(Path.cwd())]  # where the job's `files` are
    call: Callable[..., Any] = torch.load(folder / OBJECTS, "cpu", weights_only=False, mmap=True)
    return call


def take_result(out: Path) -> Any:
    result = torch.load(out / RESULT, "cpu", weights_only=False)
    (out / RESULT).unlink()
    return result
