"""Finds and runs the native command, through which the package does all but compute."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import Error, Refused

PathLike = str | os.PathLike[str]
Process = subprocess.Popen[str]
STDIN = "-"

# A node's own Python comes first, and then the caller's if the node has it.
ON_A_NODE = 'exec "${TROUPE_PYTHON:-$(command -v "$0" || echo python3)}" "$@"'


def home() -> Path:
    """The native tree: a wheel's own, or in a checkout that of `./dev build`."""
    package = Path(__file__).resolve().parent
    tree = Path(os.environ.get("TROUPE_BUILD", package.parents[1] / "build"))
    for candidate in (package / "_native", tree):
        if (candidate / "bin/troupe").exists():
            return candidate
    raise Error(f"{package} lacks troupe's command; install it with pip, or run ./dev build in its checkout")


def program() -> Path:
    return home() / "bin/troupe"


def load_extension(name: str, file: str) -> ModuleType:
    """Puts an extension module, which lies in the native tree, in the place of the module `name`."""
    spec = importlib.util.spec_from_file_location(name, home() / "lib/troupe" / file)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


def as_yaml(value: object) -> str:
    def plain(other: Any) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "tolist"):  # NumPy's and PyTorch's numbers
            return other.tolist()
        raise Refused(f"a setting must be a number, text, a list or a dict, and not a {type(other).__name__}")

    return json.dumps(value, default=plain, ensure_ascii=False)


@contextmanager
def started(
    *arguments: object, job: Mapping[str, Any] | None = None, on_terminal: bool = False
) -> Iterator[Process]:
    """The command does not outlive the block, or us. A terminal's Ctrl-C reaches it only through us."""
    text = "" if job is None else as_yaml(job)
    with subprocess.Popen(
        [program(), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if on_terminal else subprocess.PIPE,
        env={**os.environ, "TROUPE_CALLER": str(os.getpid())},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:  # it says why it did not read
                process.stdin.write(text)
            process.stdin = None
            yield process
        finally:
            if process.poll() is None:
                stop(process)


def stop(process: Process) -> None:
    """Waits for a last checkpoint, for as long as that makes progress. Another Ctrl-C kills."""
    process.send_signal(signal.SIGINT)
    try:
        process.communicate()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        process.communicate()
        raise
    finally:
        process.kill()


def failure(status: int, errors: str) -> Error:
    message = re.sub(r"^(troupe|-(:\d+)?): ", "", errors.strip(), flags=re.MULTILINE)
    return (Refused if status == 2 else Error)(message or f"troupe exited with status {status}")


def ask(*arguments: object, job: Mapping[str, Any] | None = None) -> str:
    """Returns what the command printed."""
    with started(*arguments, job=job) as process:
        output, errors = process.communicate()
    if process.returncode != 0:
        raise failure(process.returncode, errors)
    sys.stderr.write(errors)
    return output


def relay(process: Process) -> str:
    """Shows its output wherever sys.stdout and sys.stderr lead, as in a notebook. Returns the last errors."""
    printer = threading.Thread(target=sys.stdout.writelines, args=[process.stdout], daemon=True)
    printer.start()
    tail = ""
    for line in process.stderr or ():
        sys.stderr.write(line)
        tail = tail[-16384:] + line
    process.wait()
    printer.join()
    return tail


def is_on_terminal() -> bool:
    return sys.stderr is sys.__stderr__ and os.isatty(2)
