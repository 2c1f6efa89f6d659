"""init and shutdown, in a program's driver."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

from .._command import ON_A_NODE
from ..errors import Error, Refused
from . import current, options
from .driver import Driver
from .interrupts import InterruptGuard
from .messenger import Messenger
from .own_cluster import NODE, OwnCluster
from .placement import Demand, Program, Shape, own_import_path
from .runtime import Runtime

MAX_STARTED_AHEAD = 8
PATH: options.Rule = "a path", lambda value: isinstance(value, (str, os.PathLike))
ANYTHING: options.Rule = "anything", lambda value: True
OFF: options.Rule = "False, since troupe does not support it", lambda value: value is False

RULES = {
    "address": PATH,
    "num_cpus": options.count_from(0),
    "num_gpus": options.count_from(0),
    "object_store_memory": (
        "a number of bytes",
        lambda value: isinstance(value, (int, float)) and value >= 1,
    ),
    "object_spilling_directory": PATH,
    "namespace": options.TEXT,
    "runtime_env": options.OF_PROCESS["runtime_env"],
    "ignore_reinit_error": options.FLAG,
    "log_to_driver": options.FLAG,
    "_temp_dir": PATH,
    "include_dashboard": OFF,
    "local_mode": OFF,
    # These are about Ray's own processes and logging, and have nothing to act on.
    **dict.fromkeys(["configure_logging", "logging_level", "logging_format", "_node_ip_address"], ANYTHING),
}

lock = threading.RLock()
resources = contextlib.ExitStack()  # that shutdown releases


class Context:
    """What init returns. At the end of a `with` block, it shuts down."""

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *problem: object) -> None:
        shutdown()


def is_initialized() -> bool:
    return current.runtime is not None


def init(address: Any = None, **given: Any) -> Context:
    """Joins the cluster whose file is `address`, or TROUPE_CLUSTER. With neither, or with "local", it starts
    one of the program's own, which has `num_cpus` and `num_gpus`."""
    given = options.check("init()", {"address": address, **given}, RULES)
    with lock:
        if current.runtime is None:
            try:
                start(given)
            except BaseException:
                shutdown()
                raise
        elif not given.get("ignore_reinit_error"):
            raise Error(
                "init() has already been called; call shutdown() first, or pass ignore_reinit_error=True"
            )
    return Context()


def choose_cluster(address: Any) -> str | None:
    named = os.environ.get("TROUPE_CLUSTER") or None
    if address == "auto" and not named:
        raise ConnectionError(
            'init(address="auto") joins the cluster that TROUPE_CLUSTER names, and that is not set'
        )
    if address not in (None, "auto", "local") and not os.path.exists(address):
        raise Refused(f"address: expected the path of a cluster's cluster.yaml, found {address!r}")
    return None if address == "local" else named if address in (None, "auto") else os.fspath(address)


def start(given: dict[str, Any]) -> None:
    runtime_env = given.get("runtime_env", {})
    env = options.env_of(runtime_env, also={"working_dir": ("a folder", os.path.isdir)})
    folder, spill_folder = runtime_env.get("working_dir"), given.get("object_spilling_directory")
    file, own = choose_cluster(given.get("address")), None
    if file is None:
        own = OwnCluster(given.get("num_cpus"), given.get("num_gpus"), given.get("_temp_dir"))
        resources.callback(own.stop)
        file = own.file

    messenger, id = Messenger(), os.urandom(4).hex()
    resources.callback(messenger.peer.close)
    contact, scheduler, lease, _ = messenger.peer.open_driver(messenger.wakeup, os.fsencode(file))
    program = Program(
        id,
        contact,
        lease,
        python=(sys.executable,) if own else ("sh", "-c", ON_A_NODE, sys.executable),
        python_version=sys.version_info[:2],
        path=((os.path.abspath(folder),) if folder and own else ()) + own_import_path(),
        folder=os.path.abspath(folder or "."),
        uploads_folder=bool(folder) and not own,
        env=env,
        namespace=given.get("namespace"),
        store_bytes=int(given["object_store_memory"]) if "object_store_memory" in given else None,
        spill_folder=spill_folder and os.path.abspath(spill_folder),
    )
    runtime = Runtime(messenger, contact, scheduler, lease, NODE if own else f"(driver {id})", program)
    runtime.has_own_cluster = own is not None
    driver = runtime.driver = Driver(runtime, given.get("log_to_driver", True))
    messenger.guard = InterruptGuard(messenger.lock, lambda signal: messenger.call_later(0, signal))
    messenger.start(contact)
    resources.callback(messenger.guard.remove)
    resources.callback(runtime.close)
    resources.callback(driver.store.close)
    resources.callback(messenger.run, messenger.close)
    resources.callback(driver.stop)

    if own:
        own.await_node(messenger.peer)
    driver.pool.start_ahead(
        Shape(Demand(cpus=1)), min(len(os.sched_getaffinity(0)), MAX_STARTED_AHEAD) if own else 1
    )
    current.runtime = runtime


def shutdown() -> None:
    """Ends the program's actors and tasks, and frees its values. In a task or an actor it does nothing."""
    with lock:
        if current.runtime is None or current.runtime.host is None:
            try:
                resources.close()
            finally:
                current.runtime = None


def forget_in_child() -> None:
    """A forked child must not end its parent's cluster when it exits."""
    global lock
    lock = threading.RLock()
    inherited.append(resources.pop_all())


inherited: list[contextlib.ExitStack] = []
atexit.register(shutdown)
os.register_at_fork(after_in_child=forget_in_child)
