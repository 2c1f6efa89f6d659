"""The build back end for `pip install .`, which never installs anything on the system.

Where the system has troupe's libraries, this is scikit-build-core. Elsewhere it makes the self-contained
wheel.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def shell(script: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Outside pip's isolated environment, which would hide the packages of any other Python."""
    return subprocess.run(
        ["bash", "-c", f"source toolchain/toolchain.sh; {script}", "bash", *arguments],
        env={**os.environ, "PYTHONPATH": "", "TROUPE_TOOLCHAIN": "system"},
        stdout=subprocess.PIPE,
        text=True,
    )


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    chosen = os.environ.get("TROUPE_TOOLCHAIN")
    if chosen == "conda" or (not chosen and shell("has_system_libraries").returncode != 0):
        made = shell('toolchain/wheel.sh "$1"', wheel_directory)
        if made.returncode != 0:
            raise SystemExit(made.returncode)  # it has said why
        return Path(made.stdout.strip()).name

    shell("has_cuda_toolkit && need_cudnn_frontend")
    frontend = {"cmake.define.TROUPE_CUDNN_FRONTEND": os.path.abspath("build/cudnn-frontend/include")}
    name: str = build.build_wheel(wheel_directory, frontend | (config_settings or {}), metadata_directory)
    return name
