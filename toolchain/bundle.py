"""Prepares an unpacked wheel, and the conda libraries that it needs, for auditwheel to bundle.

usage: bundle.py UNPACKED_WHEEL LIBRARY_FOLDER CONDA_PREFIX...
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CXX_RUNTIME, PRIVATE_CXX_RUNTIME = "libstdc++.so.6", "libtroupec++.so.6"
FROM_THE_SYSTEM = {"libgcc_s.so.1", "libz.so.1"}  # conda has them too, but manylinux promises them


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def needed_by(path: Path) -> list[str]:
    return output("patchelf", "--print-needed", path).split()


def find_libraries(users: list[Path], prefixes: list[Path]) -> dict[str, Path]:
    """All in the prefixes that those files need, directly or not."""
    found: dict[str, Path] = {}
    pending = list(users)
    while pending:
        for name in set(needed_by(pending.pop())) - found.keys() - FROM_THE_SYSTEM:
            if path := next(filter(Path.exists, (prefix / "lib" / name for prefix in prefixes)), None):
                found[name] = path
                pending.append(path)
    return found


def replace_bytes(path: Path, replacements: dict[bytes, bytes]) -> None:
    contents = path.read_bytes()
    for old, new in replacements.items():
        assert len(old) == len(new)
        contents = contents.replace(old, new)
    path.write_bytes(contents)


def forget_folder(path: Path, folder: Path) -> None:
    """On a user's machine anybody might own the folder that we built in. OpenSSL, for one, would read its
    configuration from there, and load the code that it names."""
    replace_bytes(path, {bytes(folder): b"/dev/null".ljust(len(bytes(folder)), b"/")})


def set_run_path(path: Path, folder: Path) -> None:
    """To the folder, where auditwheel is to find what the file needs. A CUDA module needs nothing there, and
    keeps the entries that lead to PyTorch's libraries."""
    if any((folder / name).exists() for name in needed_by(path)):
        entries = [str(folder)]
    else:
        entries = [
            entry
            for entry in output("patchelf", "--print-rpath", path).strip().split(":")
            if entry.startswith("$ORIGIN/../")
        ]
    output("patchelf", "--remove-rpath", path)
    if entries:
        output("patchelf", "--force-rpath", "--set-rpath", ":".join(entries), path)


def make_cxx_runtime_private(runtime: Path, others: list[Path]) -> None:
    """gRPC needs a newer libstdc++ than old systems have, and PyTorch loads the system's into the same
    process. Two copies that share some symbols can corrupt each other's locales. So ours gets other names for
    the file, its symbols and their versions."""
    symbols = output("x86_64-conda-linux-gnu-nm", "--dynamic", "--defined-only", runtime)
    names = sorted(set(re.findall(r"^\w+ [^A] ([^@\n]+)", symbols, re.MULTILINE)))
    users = [path for path in others if CXX_RUNTIME in needed_by(path)]
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} troupe_{name}\n" for name in names)
        renames.flush()
        for path in [runtime, *users]:
            replace_bytes(path, {b"GLIBCXX_3.": b"TRPECXX_3.", b"\0CXXABI_": b"\0TRPABI_"})
            output("patchelf", "--rename-dynamic-symbols", renames.name, path)

    for path in users:
        output("patchelf", "--replace-needed", CXX_RUNTIME, PRIVATE_CXX_RUNTIME, path)
    output("patchelf", "--set-soname", PRIVATE_CXX_RUNTIME, runtime)
    runtime.rename(runtime.with_name(PRIVATE_CXX_RUNTIME))


def copy_licences(libraries: list[Path], prefixes: list[Path], folder: Path) -> None:
    for prefix in prefixes:
        for record in sorted(prefix.glob("conda-meta/*.json")):
            package = json.loads(record.read_text())
            if not any(prefix / name in libraries for name in package["files"]):
                continue
            destination = folder / f"{package['name']}-{package['version']}"
            destination.mkdir(parents=True)
            (destination / "SPDX").write_text(package["license"] + "\n")
            if (texts := Path(package["extracted_package_dir"], "info/licenses")).exists():
                shutil.copytree(texts, destination, dirs_exist_ok=True)


def main(tree: Path, folder: Path, *conda: Path) -> None:
    prefixes = [prefix.absolute() for prefix in conda]
    ours = [path for path in tree.rglob("*") if path.is_file() and is_elf(path)]
    libraries = find_libraries(ours, prefixes)
    copy_licences(
        [path.resolve() for path in libraries.values()],
        prefixes,
        next(tree.glob("*.dist-info")) / "licenses/bundled",
    )

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, path in libraries.items():
        output("x86_64-conda-linux-gnu-strip", "--strip-unneeded", "-o", folder / name, path)

    files = [*ours, *folder.iterdir()]
    for path in files:
        set_run_path(path, folder)
        forget_folder(path, prefixes[0].parent)
    make_cxx_runtime_private(folder / CXX_RUNTIME, files)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
