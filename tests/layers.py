"""Checks that dependencies point one way. `./dev layers` runs it.

It reads the #include lines of every source. A shared header can hide a dependency from those, so it also asks
nm which object file defines each symbol, and which ones use it.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Layer:
    path: str  # a folder, without its subfolders, or one file
    subfolders: tuple[str, ...] = ()  # those that belong to this layer
    only: tuple[str, ...] | None = None  # the places that it may use, if not every later layer
    never: tuple[str, ...] = ()  # places that it may not use, though they come later
    file_circles: bool = False  # whether its own files may call each other in a circle


PUBLIC = ("include",)

# A layer may use only those after it. In `only` and `never`, a folder includes its subfolders.
LAYERS = [
    Layer("examples", subfolders=("actors", "callback", "model"), only=(*PUBLIC, "rpc/client/export.c")),
    Layer("plugins/callbacks", only=PUBLIC),
    Layer("plugins/models", only=PUBLIC),
    Layer("plugins/template", only=PUBLIC),
    Layer("plugins/testing", only=PUBLIC),
    Layer("cli"),
    # The worker
    Layer("worker/python", subfolders=("remote",)),
    Layer("worker/program", never=("worker/loop", "worker/model")),
    Layer("worker/loop"),
    Layer("worker/callbacks"),
    Layer("worker/model", never=("worker/elastic",)),
    Layer("worker/elastic", never=("worker/optim", "worker/data")),
    Layer("worker/zero"),
    Layer("worker/telemetry"),
    Layer("worker/optim"),
    Layer("worker/checkpoint"),
    Layer("worker/plugin"),
    Layer("worker/actor"),
    Layer("worker/node"),
    Layer("worker/device/cuda/module.c"),  # it exports the CUDA device together with NCCL
    Layer("worker/collective", subfolders=("common", "gloo", "nccl", "shm")),
    Layer("worker/data", subfolders=("format", "table")),
    Layer("worker/device", subfolders=("cpu", "cuda")),
    Layer("plugins/loader", only=("base", *PUBLIC)),
    # The scheduler
    Layer("scheduler/dashboard"),
    Layer("scheduler"),
    Layer("scheduler/service"),
    Layer("scheduler/driver"),
    Layer("scheduler/dispatch"),
    Layer("scheduler/state"),
    Layer("scheduler/storage"),
    Layer("scheduler/core", only=("base", *PUBLIC), file_circles=True),
    # What both use
    Layer("rpc/client"),
    Layer("rpc/files"),
    Layer("rpc/job"),
    Layer("rpc/transport", file_circles=True),
    Layer("rpc/proto"),
    Layer("base"),
    Layer("include/troupe"),
]

# Nothing in the first folder may use the second, whatever the order above allows.
APART = [("worker", "scheduler")]

# The only places that may include each library's headers.
LIBRARY_USERS = {
    r"grpc/": ("rpc/transport",),
    r"blis\.h": ("worker/device/cpu/blas.c",),
    r"cuda|cublas": ("worker/device/cuda", "worker/collective/nccl"),
    r"cudnn": ("worker/device/cuda/sdpa.cc",),
    r"nccl\.h": ("worker/collective/nccl",),
    r"sqlite3\.h": ("scheduler/storage/statement.c",),
    r"event2/": ("scheduler/dashboard/server.c",),
}

SOURCE_SUFFIXES = (".c", ".cc", ".cu", ".cuh", ".h")


def is_inside(path: str, places: tuple[str, ...]) -> bool:
    return any(PurePosixPath(path).is_relative_to(place) for place in places)


def layer_of(path: str) -> Layer | None:
    folder = os.path.dirname(path)
    of_file = (layer for layer in LAYERS if layer.path == path)
    of_folder = (
        layer
        for layer in LAYERS
        if folder == layer.path or folder in (f"{layer.path}/{name}" for name in layer.subfolders)
    )
    return next(of_file, None) or next(of_folder, None)


def objection(user: str, used: str) -> str | None:
    """Why the first file may not use the second, if it may not."""
    upper, lower = layer_of(user), layer_of(used)
    if upper is None or upper is lower:
        return None  # a file in no layer is reported once, by check_sources
    is_allowed = (
        lower is not None
        and LAYERS.index(upper) < LAYERS.index(lower)
        and (upper.only is None or is_inside(used, upper.only))
        and not is_inside(used, upper.never)
        and not any(is_inside(user, (one,)) and is_inside(used, (other,)) for one, other in APART)
    )
    return None if is_allowed else f"{upper.path} may not use {lower.path if lower else used}"


def find_sources(root: Path) -> list[str]:
    """All but the tests, which may use anything, and what git ignores."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = subprocess.check_output(command, cwd=root, text=True).split("\0")
    return sorted(
        path
        for path in set(paths)
        if path.endswith(SOURCE_SUFFIXES) and not is_inside(path, ("tests",)) and (root / path).exists()
    )


def find_header(root: Path, source: str, header: str, is_quoted: bool) -> str | None:
    """The path of one of our headers from the root, or None for a library's."""
    for folder in [os.path.dirname(source)] * is_quoted + ["", "include"]:
        path = os.path.normpath(os.path.join(folder, header))
        if (root / path).is_file():
            return path
    return header if header.endswith(".pb-c.h") else None  # generated


def check_sources(root: Path, sources: list[str]) -> Iterator[str]:
    for source in sources:
        if layer_of(source) is None:
            yield f"{source}: its folder is in no layer; add it to LAYERS in tests/layers.py"

        for number, line in enumerate((root / source).read_text().splitlines(), 1):
            found = re.match(r'\s*#\s*include\s*([<"])([^>"]+)', line)
            if not found:
                continue
            if header := find_header(root, source, found[2], is_quoted=found[1] == '"'):
                if why := objection(source, header):
                    yield f"{source}:{number}: includes {header}, but {why}"
                continue
            for pattern, users in LIBRARY_USERS.items():
                if re.match(pattern, found[2]) and not is_inside(source, users):
                    yield f"{source}:{number}: <{found[2]}> belongs in {' or '.join(users)}"


def find_objects(root: Path, build: Path, sources: list[str]) -> dict[str, str]:
    """The source of each object file. CMake's list has none that is left over from an older build."""
    by_path = {(root / source).resolve(): source for source in sources}
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        if source := by_path.get(Path(entry["file"]).resolve()):
            objects[os.path.join(entry["directory"], words[words.index("-o") + 1])] = source
    return objects


def find_uses(objects: dict[str, str]) -> dict[tuple[str, str], str]:
    """For each source and each other one that it uses, a symbol that shows it."""
    definers: dict[str, set[str]] = defaultdict(set)
    references = set()
    command = ["nm", "--extern-only", "--portability", "--print-file-name", *objects]
    for line in subprocess.check_output(command, text=True).splitlines():
        path, entry = line.rsplit(": ", 1)
        symbol, kind = entry.split()[:2]
        if kind in "Uvw":  # undefined, strongly or weakly
            references.add((objects[path], symbol))
        else:
            definers[symbol].add(objects[path])
    return {
        (user, used): symbol
        for user, symbol in sorted(references)
        for used in sorted(definers[symbol])
        if used != user
    }


def check_uses(uses: dict[tuple[str, str], str]) -> Iterator[str]:
    """A circle between layers has a use against their order, so this looks for circles only within one."""
    graphs: dict[Layer, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (user, used), symbol in uses.items():
        layer = layer_of(user)
        if why := objection(user, used):
            yield f"{user}: uses {symbol} of {used}, but {why}"
        elif layer and layer is layer_of(used) and not layer.file_circles:
            graphs[layer][user].append(used)

    for layer, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            steps = zip(circle, circle[1:], strict=False)
            lines = [f"\n    {user} uses {uses[user, used]} of {used}" for user, used in steps]
            yield f"{layer.path}: its files use each other in a circle:{''.join(lines)}"


def check(root: Path, build: Path) -> list[str]:
    sources = find_sources(root)
    objects = find_objects(root, build, sources)
    if not objects:
        return [f"{build} has no object file of these sources"]
    return [*check_sources(root, sources), *check_uses(find_uses(objects))]


if __name__ == "__main__":
    sys.exit("\n".join(check(Path.cwd(), Path(sys.argv[1]))) or None)
