"""A trial's side of a search: running its function, and reporting from that or from the workers that it
starts."""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import Any

from .. import _rank
from .._remote import current
from .._remote.messenger import Contact
from ..errors import Error, Refused

VARIABLE = "TROUPE_TRIAL"  # where this trial takes reports, its secret, and its folder

Metrics = dict[str, Any]


def running_trial() -> list[str]:
    if VARIABLE not in os.environ:
        raise Error(
            "this is only for a trial of troupe.tune.run, or a process that it has started on its own node"
        )
    return list(json.loads(os.environ[VARIABLE]))


def results_folder() -> Path:
    """The trial's, by its path on the machine that runs the search."""
    folder = Path(running_trial()[2])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def as_plain(metrics: Mapping[str, Any]) -> Metrics:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
            return value.tolist()
        raise Refused(f"a metric must be a number, text, a list or a dict, and not a {type(value).__name__}")

    return dict(json.loads(json.dumps(dict(metrics), default=plain)))


def own_rank() -> int:
    """In a Loop, or else in the program's own process group."""
    distributed = sys.modules.get("torch.distributed")
    return _rank.latest or (distributed.get_rank() if distributed and distributed.is_initialized() else 0)


def report(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Gives the search the trial's latest figures. If the trial is pruned, its processes end here.

    Every worker of a training job may call it. Only rank 0's report counts.
    """
    address, secret, _ = running_trial()
    plain = as_plain({**(metrics or {}), **more})
    if own_rank() > 0:
        return
    with connection.Client(address, authkey=secret.encode()) as trial:
        trial.send(plain)
        trial.recv_bytes()


class TrialActor:
    """A process that no other work has used or will use, so it can be killed."""

    def run(self, function: Callable[[Any], Any], config: Any, folder: str, search: Contact, key: str) -> Any:
        """Returns what the function does, if that is a number or a dict of metrics."""
        runtime = current.require()
        assert runtime.host
        runtime.host.is_trial = True
        address, secret = f"\0troupe-trial-{key}", os.urandom(16).hex()
        listener = connection.Listener(address, backlog=64, authkey=secret.encode())

        def forward_reports() -> None:
            while True:
                with (
                    contextlib.suppress(AuthenticationError, EOFError, OSError),
                    listener.accept() as reporter,
                ):
                    runtime.messenger.ask(search, "report", key, reporter.recv())
                    reporter.send_bytes(b"")

        threading.Thread(target=forward_reports, daemon=True).start()
        os.environ[VARIABLE] = json.dumps([address, secret, folder])
        result = function(config)
        if isinstance(result, Mapping):
            return as_plain({name: value for name, value in result.items() if hasattr(value, "__float__")})
        return float(result) if hasattr(result, "__float__") else None
