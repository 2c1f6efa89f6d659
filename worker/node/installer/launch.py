"""Finds or builds the layer for a job's requirements, and becomes the job's command in it."""

from __future__ import annotations

import argparse
import errno
import hashlib
import os
import pwd
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

import base_python
import layer
import local_files
import uv_command
from cache import Cache, Entry
from failures import NodeFailure, Unmet, say

REPORT_FD = 3
PACKAGES, PINS = "TROUPE_INSTALL_PACKAGES", "TROUPE_INSTALL_PINS"
SECRETS = ("_PASSWORD", "_USERNAME", "_TOKEN")  # which may change, and decide nothing about what is installed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--cache-home")
    parser.add_argument("--file")
    parser.add_argument("--digest", help="of the requirements' text")
    parser.add_argument("--path", action="append", default=[], help="one that the requirements name")
    parser.add_argument("--is-python", action="store_true", help="the command's program is this Python")
    parser.add_argument("command", nargs="+")
    end = sys.argv.index("--")  # argparse would drop a later one too
    arguments = parser.parse_args(sys.argv[1 : end + 2])
    arguments.command = sys.argv[end + 1 :]
    return arguments


def positive_setting(name: str, default: float) -> float:
    try:
        if 0 < (value := float(os.environ.get(name) or default)) < 1e9:
            return value
    except ValueError:
        pass
    raise Unmet(f"{name}: expected a number above 0, found {os.environ[name]!r}")


def limit_time(seconds: float) -> None:
    def give_up(*_: object) -> NoReturn:
        raise Unmet(f"they were not installed within {seconds:g} s; TROUPE_REQUIREMENTS_TIMEOUT allows more")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def key_of(arguments: argparse.Namespace) -> str:
    """Of all that decides what is installed, but for what an index offers."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("UV_"))
    facts = (
        arguments.digest,
        [(name, value) for name, value in settings if not name.endswith(SECRETS)],
        local_files.digest(arguments.path),
        base_python.identity(),
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]


def listed(versions: dict[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def obtain(arguments: argparse.Namespace) -> Entry:
    if arguments.file and not os.path.isfile(arguments.file):
        raise Unmet(f"{arguments.file}: there is no such file there")
    limit = positive_setting("TROUPE_REQUIREMENTS_CACHE_GIB", 10) * 2**30
    cache = Cache(Path(arguments.cache_home or Path(pwd.getpwuid(os.getuid()).pw_dir, ".cache")))
    key, pins = key_of(arguments), os.environ[PINS]

    with cache.locked(key, lambda: say("waiting for another worker to install the requirements")):
        entry = cache.find(key, dict(pin.split("==") for pin in pins.split()))
        outcome = "reused" if entry else "installed"
        if not entry:
            say("installing the requirements")
            with cache.adding(key) as entry:
                layer.build(entry.folder, arguments.file, os.environ[PACKAGES], pins, arguments.path)
    packages = " ".join(listed(layer.versions(entry.folder))) or "no packages"
    say(f"{outcome} {packages}, over {sys.executable}")
    if outcome == "installed":
        cache.evict(limit)
    return entry


def environment_for(folder: Path) -> dict[str, str]:
    """From the one that we were started with, since Python has changed its own locale."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    variables = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
    del variables[PACKAGES], variables[PINS], variables[uv_command.SECRET_NAMES]
    return layer.activated(folder, variables)


def report(outcome: str, text: str) -> None:
    with open(REPORT_FD, "w", encoding="utf-8", errors="replace") as agent:
        agent.write(f"{outcome}\n{text}")


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    """As the C library's execvp, which gives a script with no #! line to the shell."""
    try:
        os.execvpe(command[0], command, variables)
    except OSError as problem:
        if problem.errno == errno.ENOEXEC:
            script = shutil.which(command[0], path=variables["PATH"]) or command[0]
            os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], variables)
        sys.exit(f"troupe: start {command[0]}: {problem.strerror}")


def main() -> NoReturn:
    arguments = parse_arguments()
    try:
        limit_time(positive_setting("TROUPE_REQUIREMENTS_TIMEOUT", 2 * 3600))
        folder = obtain(arguments).folder
        signal.setitimer(signal.ITIMER_REAL, 0)
        variables, command = environment_for(folder), arguments.command
        if arguments.is_python:
            command[0] = str(layer.python_of(folder))
        if not shutil.which(command[0], path=variables["PATH"]):
            raise NodeFailure(f"they are installed, but there is no program {command[0]}")
    except (Unmet, NodeFailure, OSError) as problem:
        report("unmet" if isinstance(problem, Unmet) else "failed", str(problem))
        sys.exit(1)

    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    report("installed", "".join(f"{pin}\n" for pin in listed(layer.versions(folder))) + "\n")
    become(command, variables)
