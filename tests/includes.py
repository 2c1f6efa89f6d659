"""Checks that includes point one way, and that each library's headers stay in the part that wraps it."""

import re
import sys
from pathlib import Path

# What each part may include beside itself. The first that fits a file counts.
MAY_INCLUDE = {
    "include/": (),
    "base/": (),
    "plugins/loader/": ("base/",),
    "plugins/": (),
    "examples/": (),
    "rpc/": ("base/",),
    "scheduler/core/": ("base/",),
    "scheduler/": ("base/", "rpc/"),
    "worker/": ("base/", "rpc/", "plugins/loader/"),
    "cli/": ("base/", "rpc/", "plugins/loader/", "scheduler/", "worker/"),
}
CONFINED = {
    r"grpc/": ("rpc/transport/",),
    r"blis\.h": ("worker/device/cpu/blas.c",),
    r"gloo/": ("worker/collective/gloo/mesh.cc",),
    r"cuda|cublas": ("worker/device/cuda/", "worker/collective/nccl/"),
    r"nccl\.h": ("worker/collective/nccl/",),
    r"sqlite3\.h": ("scheduler/store.c",),
    r"event2/": ("scheduler/dashboard/server.c",),
}


def objection(path: str, bracket: str, header: str) -> str | None:
    part = next((part for part in MAY_INCLUDE if path.startswith(part)), None)
    if part is None:
        return None
    if bracket == "<":
        homes = next((homes for pattern, homes in CONFINED.items() if re.match(pattern, header)), None)
        return f"<{header}> belongs in {' or '.join(homes)}" if homes and not path.startswith(homes) else None
    is_allowed = "/" not in header or header.startswith((part, *MAY_INCLUDE[part]))
    return None if is_allowed else f"{part} may not include {header}"


def main() -> None:
    faults = [
        f"{path}:{number}: {why}"
        for path in sys.argv[1:]
        for number, line in enumerate(Path(path).read_text().splitlines(), 1)
        if (found := re.match(r'\s*#\s*include\s*([<"])([^>"]+)', line))
        and (why := objection(path, found[1], found[2]))
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
