"""What must work of an installed tree, far from the checkout."""

import os
import subprocess

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(mine C)
find_package(troupe 0.1 REQUIRED)
add_library(enough MODULE good_enough.c)
target_link_libraries(enough PRIVATE troupe::plugin)
add_executable(count count.c)
target_link_libraries(count PRIVATE troupe::client)
"""


def shell(script, folder, **env):
    clean = {key: value for key, value in os.environ.items() if key not in ("TROUPE_BUILD", "PYTHONPATH")}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=clean | env, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def assert_usable(prefix, folder):
    """An example trains, and plugins and clients build in each of the three ways."""
    (folder / "CMakeLists.txt").write_text(PROJECT)
    shown = shell(
        """
        cp "$EXAMPLES"/{callback/good_enough.c,actors/count.c} .
        cmake -B built . -DCMAKE_PREFIX_PATH="$PREFIX" >&2 && cmake --build built >&2
        cc -shared -fPIC $(pkg-config --cflags troupe) good_enough.c -o other.so
        cc count.c $(pkg-config --cflags --libs troupe) -o count
        troupe run "$EXAMPLES/table/job.yaml" --set "callbacks=[$PWD/built/libenough.so, $PWD/other.so]"
        troupe plugin new fresh && make -C fresh run
        """,
        folder,
        PREFIX=str(prefix),
        EXAMPLES=str(prefix / "share/doc/troupe/examples"),
        PATH=f"{prefix}/bin:{os.environ['PATH']}",
        PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"),
    )
    assert "results in runs/shapes-1" in shown and "results in runs/fresh-1" in shown
