"""Finds the GPU and its libraries, and describes the machine."""

import json
import os
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from .case import Case, Failure
from .jobs import PYTHON_PACKAGES

FRAMEWORKS = ("lightning", "transformers", "accelerate", "triton")
CUDNN = "libcudnn.so.9"  # which the module opens only when it needs it
TOOLKIT = "/usr/local/cuda/lib64"

DESCRIBE_PYTHON = """
import importlib.metadata, json, pathlib, platform, sys
packages = {each.name: each.version for each in reversed([*importlib.metadata.distributions()])}
folders = [str(each) for path in sys.path for each in sorted(pathlib.Path(path).glob("nvidia/*/lib"))]
print(json.dumps([platform.python_version(), packages, folders]))
"""


def add_to_library_path(case: Case, folder: object) -> None:
    earlier = case.setup.env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH"))
    case.setup.env["LD_LIBRARY_PATH"] = f"{earlier}:{folder}" if earlier else str(folder)


def missing_libraries(case: Case) -> list[str]:
    missing = re.findall(
        r"(\S+) => not found", case.run("ldd", case.setup.root / "lib/troupe/devices/cuda.so")
    )
    try:
        case.run(case.setup.python, "-c", f"import ctypes; ctypes.CDLL({CUDNN!r})")
    except Failure:
        missing.append(CUDNN)
    return missing


def supply_libraries(case: Case, wheels: list[str]) -> dict[str, str | None]:
    """Of those that cuda.so does not find by itself, the folder that the bundle adds, if it finds one."""
    folders = {
        name: next((each for each in [*wheels, TOOLKIT] if Path(each, name).exists()), None)
        for name in missing_libraries(case)
    }
    for folder in dict.fromkeys(filter(None, folders.values())):
        add_to_library_path(case, folder)
    return folders


def describe_driver(case: Case) -> str | None:
    if shutil.which("nvidia-smi"):
        with suppress(Failure):
            fields = "name,driver_version,memory.total,compute_cap,compute_mode"
            return case.run("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader").strip()
    return None


def prepare(case: Case) -> None:
    """Completes the setup, and describes it in the case's figures. It fails if there is no GPU."""
    setup, figures = case.setup, case.figures
    figures["system"] = describe_system()
    figures["commit"] = (setup.root / "commit").read_text().strip()
    add_to_library_path(case, setup.root / "lib/system")

    figures["python"], packages, wheels = json.loads(
        case.run(setup.python, "-c", DESCRIBE_PYTHON).splitlines()[-1]
    )
    by_lower_case = {name.lower(): version for name, version in packages.items()}
    wanted = [*PYTHON_PACKAGES, *FRAMEWORKS, *(each for each in by_lower_case if each.startswith("nvidia"))]
    setup.packages = {name: by_lower_case[name.lower()] for name in wanted if name.lower() in by_lower_case}
    figures["packages"] = setup.packages
    figures["driver"] = describe_driver(case)
    figures["libraries_not_found_by_the_module"] = supply_libraries(case, wheels)

    figures["troupe"] = case.run(setup.troupe, "doctor", "--list").splitlines()
    first = re.search(r"^device +cuda:(\S+)", "\n".join(figures["troupe"]), re.MULTILINE)
    if not first:
        raise Failure("there is no usable GPU here")
    setup.env["CUDA_VISIBLE_DEVICES"] = first[1]


def describe_system() -> dict[str, Any]:
    name = None
    with suppress(OSError):
        name = platform.freedesktop_os_release().get("PRETTY_NAME")
    return {
        "name": name,
        "kernel": platform.release(),
        "glibc": platform.libc_ver()[1],
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30,
    }
