"""Finds uv, and runs it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

from failures import NodeFailure, Unmet

DISK_FAULTS = ("No space left on device", "Disk quota exceeded", "Input/output error")
HEAD, TAIL = 1000, 2000  # characters of a long complaint, so that the job's error has room for both
SECRET_NAMES = "TROUPE_INSTALL_SECRETS"
SHORTEST_SECRET = 6  # characters; a shorter value, such as a seed, would be found all over


def find() -> str:
    """The base's own comes first, and then the one that was installed with troupe."""
    with suppress(ImportError, AttributeError, FileNotFoundError):
        return str(import_module("uv").find_uv_bin())

    sites = [folder for folder in Path(__file__).parents if folder.name == "site-packages"]
    folders = [Path(sys.executable).parent, *(site.parents[2] / "bin" for site in sites)]
    found = shutil.which("uv", path=os.pathsep.join([*map(str, folders), *os.get_exec_path()]))
    if not found:
        raise NodeFailure(f"uv is neither beside {sys.executable} nor on the PATH; `pip install uv` there")
    return os.path.abspath(found)


def without_secrets(words: str) -> str:
    """uv shows a URL with its variables filled in, and hides only a password."""
    values = {name: os.environ.get(name, "").rstrip("/") for name in os.environ[SECRET_NAMES].split()}
    for name, value in sorted(values.items(), key=lambda item: -len(item[1])):
        if len(value) >= SHORTEST_SECRET:
            words = words.replace(value, f"${{{name}}}").replace(quote(value), f"${{{name}}}")
    return words


def install(uv: str, python: Path, files: list[str], folder: Path, scratch: Path, stage: Path) -> None:
    """Runs in `folder`, within `stage`. All else that it writes goes into that Python, or into `scratch`.

    It keeps no cache, since that would have no bound, and could hold a stale build of a local package.
    """
    command = [
        *(uv, "pip", "install", f"--python={python}", f"--cache-dir={scratch / 'cache'}"),
        *("--no-system", "--no-editable", "--link-mode=hardlink", "--color=never", "--quiet"),
        *(f"--requirements={file}" for file in files),
    ]
    variables = {**os.environ, "TMPDIR": str(scratch), "PWD": str(folder)}
    variables.pop("UV_SYSTEM_PYTHON", None)  # which many container images set
    with open(scratch / "output", "w+", encoding="utf-8", errors="replace") as output:
        status = subprocess.call(
            command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        output.seek(0)
        words = without_secrets(output.read().replace(str(stage), "").strip())

    if status == 0:
        return
    is_nodes = status < 0 or any(fault in words for fault in DISK_FAULTS)
    if len(words) > HEAD + TAIL:
        print(words, file=sys.stderr)
        words = f"{words[:HEAD]}\n[the log has what is left out here]\n{words[-TAIL:]}"
    ending = f"was killed by signal {-status}" if status < 0 else "could not install them"
    raise (NodeFailure if is_nodes else Unmet)(f"uv {ending}:\n{words}" if words else f"uv {ending}")
