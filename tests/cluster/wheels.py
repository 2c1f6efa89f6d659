"""Tiny Python packages, and a Python of the test's own to install them over."""

import hashlib
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

# A build back end that needs nothing, and litters as setuptools does. It first notes that it has begun, and
# waits, if the job has a GATE.
BACK_END = """
import os, pathlib, time, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if gate := os.environ.get("GATE"):
        with open(gate + ".builds", "a") as builds:
            builds.write(f"{os.getpid()}\\n")
        while not os.path.exists(gate):
            time.sleep(0.01)
    pathlib.Path("litter").write_text("")
    with zipfile.ZipFile(f"{wheel_directory}/own-1-py3-none-any.whl", "w") as wheel:
        wheel.write("own.py")
        wheel.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: own\\nVersion: 1\\n")
        wheel.writestr("own-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("own-1.dist-info/RECORD", "")
    return "own-1-py3-none-any.whl"
"""
PYPROJECT = """
project = {name = "own", version = "1"}
build-system = {requires = [], build-backend = "back_end", backend-path = ["."]}
"""


def make_wheel(folder, name, version, needs=(), value=None, script=False):
    """Its module has VALUE, by default the version. With `script`, the command show-NAME prints that of the
    module that its argument names."""
    folder.mkdir(parents=True, exist_ok=True)
    record, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    files = {
        f"{name}.py": f"import sys\nVALUE = {value or version!r}\n"
        "def show(): print(__import__(sys.argv[1]).VALUE)\n",
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {each}\n" for each in needs),
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/entry_points.txt": f"[console_scripts]\nshow-{name} = {name}:show\n" if script else "",
    }
    files[f"{record}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{record}/RECORD"])
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def hash_option(wheel):
    return f"--hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}"


def make_source_tree(folder, value="1"):
    """Of the package `own`."""
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "back_end.py").write_text(BACK_END)
    (folder / "own.py").write_text(f"VALUE = {value!r}\n")


class Base:
    """A virtual environment with `heavy` 1, which stands for PyTorch. No index has that version."""

    UV = Path(sys.executable).with_name("uv")

    def __init__(self, folder):
        self.folder, self.bin, self.python = folder, folder / "bin", folder / "bin/python"
        venv.create(folder, symlinks=True)
        (self.bin / "uv").symlink_to(self.UV)
        self.install("heavy", "1", script=True)

    def install(self, name, version, **options):
        wheel = make_wheel(self.folder / "wheels", name, version, **options)
        command = [self.UV, "pip", "install", "-q", "--no-cache", "--no-index", "-p", self.python, wheel]
        subprocess.run(command, check=True)

    def files(self):
        return {
            path: path.lstat().st_mtime_ns
            for path in self.folder.rglob("*")
            if not path.is_dir() and "__pycache__" not in path.parts
        }
