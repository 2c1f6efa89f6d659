"""tests/layers.py and its real table, on small trees that break one rule each."""

import json
import subprocess
import sys
from pathlib import Path

import layers
import pytest


def calling(name, *callees):
    """A source that declares what it calls, so no include gives it away."""
    declarations = "".join(f"void {callee}(void);\n" for callee in callees)
    calls = "".join(f"{callee}();" for callee in callees)
    return f"{declarations}void {name}(void) {{{calls}}}\n"


@pytest.fixture
def check(tmp_path):
    """Writes and compiles the files, runs the check as `./dev layers` does, and returns its complaints."""

    def check(files):
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
        (tmp_path / "build").mkdir()
        entries = []
        for number, (name, text) in enumerate({"base/error.c": calling("fail"), **files}.items()):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            if path.suffix == ".c":
                command = f"cc -o build/{number}.o -c {name}"
                subprocess.run(command.split(), cwd=tmp_path, check=True)
                entries.append({"directory": str(tmp_path), "command": command, "file": str(path)})
        (tmp_path / "build/compile_commands.json").write_text(json.dumps(entries))

        command = [sys.executable, layers.__file__, "build"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (1 if done.stderr else 0)
        return done.stderr.splitlines()

    return check


def test_includes_and_calls_that_point_down_pass(check):
    files = {
        "worker/loop/loop.h": '#include "worker/elastic/vote.h"\n#include <stdio.h>\n',
        "worker/loop/loop.c": calling("fit", "step", "vote"),
        "worker/loop/step.c": calling("step", "vote", "fail"),
        "worker/elastic/vote.h": "",
        "worker/elastic/vote.c": calling("vote", "fail"),
        "tests/anywhere/test.c": calling("test", "fit"),
    }
    assert check(files) == []


@pytest.mark.parametrize("spelling", ['"worker/loop/loop.h"', "<worker/loop/loop.h>", '"../loop/loop.h"'])
def test_an_include_that_points_up_fails(check, spelling):
    assert check({"worker/loop/loop.h": "", "worker/elastic/vote.h": f"\n#include {spelling}\n"}) == [
        "worker/elastic/vote.h:2: includes worker/loop/loop.h, but worker/elastic may not use worker/loop"
    ]


@pytest.mark.parametrize(
    ("user", "used"),
    [
        ("worker/model", "worker/elastic"),
        ("worker/elastic", "worker/model"),
        ("worker/elastic", "worker/optim"),
        ("worker/elastic", "worker/data"),
        ("worker/node", "scheduler/core"),
        ("scheduler/service", "worker/node"),
        ("scheduler/storage", "scheduler/state"),
        ("scheduler/core", "rpc/proto"),
        ("plugins/models", "base"),
    ],
)
def test_layers_that_are_kept_apart(check, user, used):
    files = {
        f"{user}/a.h": f'#include "{used}/b.h"',
        f"{user}/a.c": calling("a", "b"),
        f"{used}/b.h": "",
        f"{used}/b.c": calling("b"),
    }
    assert check(files) == [
        f"{user}/a.h:1: includes {used}/b.h, but {user} may not use {used}",
        f"{user}/a.c: uses b of {used}/b.c, but {user} may not use {used}",
    ]


def test_a_circle_between_folders_fails_though_no_include_shows_it(check):
    files = {"worker/loop/loop.c": calling("fit", "vote"), "worker/elastic/vote.c": calling("vote", "fit")}
    assert check(files) == [
        "worker/elastic/vote.c: uses fit of worker/loop/loop.c, but worker/elastic may not use worker/loop"
    ]


def circle_in(folder):
    return {f"{folder}/{name}.c": calling(name, callee) for name, callee in ["ab", "bc", "ca"]}


@pytest.mark.parametrize("folder", ["worker/elastic", "scheduler/service"])
def test_a_circle_between_files_fails_and_is_spelt_out(check, folder):
    heading, *steps = check(circle_in(folder))
    assert heading == f"{folder}: its files use each other in a circle:"
    assert sorted(steps) == [
        f"    {folder}/{name}.c uses {callee} of {folder}/{callee}.c" for name, callee in ["ab", "bc", "ca"]
    ]


def test_the_schedulers_core_may_have_a_circle(check):
    assert check(circle_in("scheduler/core")) == []


@pytest.mark.parametrize("folder", ["novel", "worker/novel", "worker/loop/novel"])
def test_a_folder_that_the_table_does_not_know_fails(check, folder):
    assert check({f"{folder}/a.c": calling("a")}) == [
        f"{folder}/a.c: its folder is in no layer; add it to LAYERS in tests/layers.py"
    ]


def test_a_librarys_header_stays_in_its_wrapper(check):
    files = {name: "#include <grpc/grpc.h>" for name in ("rpc/transport/a.h", "rpc/client/a.h")}
    assert check(files) == ["rpc/client/a.h:1: <grpc/grpc.h> belongs in rpc/transport"]


def test_a_build_of_other_sources_does_not_pass(check, tmp_path):
    check({})
    (tmp_path / "build/compile_commands.json").write_text("[]")
    assert "has no object file" in layers.check(tmp_path, tmp_path / "build")[0]


def test_the_table_lists_each_layer_once_and_excludes_only_layers():
    paths = [layer.path for layer in layers.LAYERS]
    assert len(set(paths)) == len(paths)
    for layer in layers.LAYERS:
        for place in (*(layer.only or ()), *layer.never):
            assert layers.layer_of(place) or any(Path(path).is_relative_to(place) for path in paths), place
