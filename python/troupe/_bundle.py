"""What travels between the caller and the workers. The bundle lasts only as long as the job."""

import json
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized

from ._data import Data
from ._task import Task, uncompiled
from .errors import Refused

ABOUT, OBJECTS = "about.json", "objects.pt"

# What may come back in the results, beside model.safetensors.
LAST_WEIGHTS, CALLBACK_STATES = "model-after-fit.safetensors", "callbacks.pickle"
EXTRA_STATES = "extra-state.pickle"


@dataclass
class Plan:
    """What is the same on every worker, and known before any starts."""

    stage: str  # "fit" or "validate"
    workers: int  # at most
    seed: int
    precision: str
    batch_size: int
    max_epochs: int | None
    max_steps: int | None
    steps_per_epoch: int = 0
    total_steps: int = 0
    val_batches: int = 0
    val_batch_size: int | None = None  # its DataLoader's, if passes are split for it
    keeps_compiled_names: bool = False  # as the checkpoint does that it resumes from

    # These two are not in the job's keys, so that a checkpoint's can replace them without a refusal.
    torch_seed: int = 0  # the caller's, unless `seed` was given
    shuffle_seed: int = 0  # of a permutation on top of troupe's; 0 for none

    @property
    def worker_seed(self) -> int:
        return self.seed + self.torch_seed

    def stored_name(self, name: str) -> str:
        return name if self.keeps_compiled_names else uncompiled(name)


@dataclass
class Bundle:
    plan: Plan
    task: Task
    train: Data
    val: Data
    callbacks: list[Any]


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


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        """A parametrized module refuses, since pickle could not find its class. Here that goes by value."""
        if isinstance(thing, torch.nn.Module) and is_parametrized(thing):
            return object.__new__, (type(thing),), vars(thing)
        return super().reducer_override(thing)


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def save(bundle: Bundle, folder: Path, is_for_cluster: bool) -> None:
    about = {"python": python_version(), "path": [] if is_for_cluster else [str(each) for each in sys.path]}
    (folder / ABOUT).write_text(json.dumps(about))
    try:
        with local_code_by_value() if is_for_cluster else nullcontext():
            torch.save(bundle, folder / OBJECTS, SimpleNamespace(Pickler=Pickler, __name__=__name__), 5)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as problem:
        raise Refused(f"the module, data and callbacks travel as a pickle: {problem}") from problem


def load(folder: Path) -> Bundle:
    """Tensors are mapped, so the workers of a node share the data."""
    about = json.loads((folder / ABOUT).read_text())
    if about["python"] != python_version():
        raise Refused(
            f"the job comes from Python {about['python']}, and {sys.executable} is {python_version()}; "
            "start the node from a matching environment, or with TROUPE_PYTHON"
        )
    sys.path[:0] = about["path"]
    bundle: Bundle = torch.load(folder / OBJECTS, "cpu", weights_only=False, mmap=True)
    return bundle
