"""What a plugin's author works with: TROUPE_PLUGIN_PATH, backtraces, gdb and `troupe plugin`."""

import os
import re
import shutil
import subprocess

import pytest
from clusters import Job
from harness import BUILD, PATIENCE, SANITIZED, faulty, require, wait_until

STOCK = sorted(path.stem for path in (BUILD / "lib/troupe/callbacks").glob("*.so"))
needs_plain_build = pytest.mark.skipif(SANITIZED, reason="the sanitizers report a crash themselves")


@pytest.fixture
def plugin_path(project):
    """Two folders of plugins, outside the job's."""
    first, second = (
        project.folder.parent / f"{project.folder.name}-a",
        project.folder.parent / f"{project.folder.name}-b",
    )
    for folder, name, source in [
        (first, "libcounter.so", "examples/count_inputs.so"),
        (first, "ema.so", "tests/plugins/faulty.so"),
        (first, "libnothing.so", "CMakeCache.txt"),
        (second, "counter.so", "tests/plugins/faulty.so"),
        (second, "net.so", "lib/troupe/models/mlp.so"),
    ]:
        folder.mkdir(exist_ok=True)
        shutil.copy(BUILD / source, folder / name)
    return {"TROUPE_PLUGIN_PATH": f"../{first.name}::{second}"}


def plugin_test(project, *arguments, status=0):
    return (
        project.command("plugin", "test", *arguments, env={"TMPDIR": str(project.folder)})
        .finish(status)
        .stdout
    )


# Finding


def test_a_bare_name_is_a_stock_plugin_or_the_first_in_the_path(project, plugin_path):
    run = project.train(options={"env": plugin_path}, callbacks=["counter", "ema"], model__plugin="net")
    assert run.metric("inputs") == [(4, 50), (8, 50)] and (run.out / "ema.safetensors").exists()
    message = project.refusal(options={"env": plugin_path}, callbacks=["countr"])
    assert "nor in TROUPE_PLUGIN_PATH" in message and "did you mean 'counter'" in message


def test_list_shows_what_is_found_and_what_is_hidden(project, plugin_path):
    rows = [
        line.split()
        for line in project.command("plugin", "list", env=plugin_path).finish().stdout.splitlines()[1:]
    ]
    assert [row[0] for row in rows if row[1:] == ["callback", row[2], "stock"]] == STOCK
    found = [(row[0], row[1], "hidden" in row) for row in rows if row[3] != "stock"]
    assert found == [
        ("ema", "callback", True),
        ("counter", "callback", False),
        ("counter", "callback", True),
        ("net", "model", False),
    ]


def test_what_is_found_in_the_path_goes_with_a_job_and_its_rerun(cluster, project, plugin_path):
    cluster.add_nodes("ab")
    submitted = cluster.troupe(
        "submit", "job.yaml", "--set=callbacks=[counter]", "--set=model.plugin=net", env=plugin_path
    )
    shutil.rmtree(plugin_path["TROUPE_PLUGIN_PATH"].rpartition(":")[2])
    job = Job(cluster, submitted.stdout.strip())
    assert (
        job.finish().metric("inputs") == cluster.rerun(job.id).finish().metric("inputs") == [(4, 50), (8, 50)]
    )

    program = [str(BUILD / "bin/troupe"), "plugin", "inspect", "counter"]
    job = Job(cluster, cluster.troupe("submit", "-n", "1", "--", *program, env=plugin_path).stdout.strip())
    assert "callback count_inputs" in job.finish().log(0)


# Debugging


@needs_plain_build
@pytest.mark.parametrize(
    ("fault", "function"),
    [("crashes", "store_nowhere"), ("overflows", "recurse"), ("calls_nowhere", "count_step")],
)
def test_a_crash_logs_its_backtrace(project, fault, function):
    run = project.start(callbacks=[faulty(fault=fault)], workers=1, recovery__max_restarts=0).finish(1)
    heading = "callback faulty: hook on_train_batch_end crashed with SIGSEGV"
    assert re.search(rf"{heading}\n  {function}\S* in faulty.so, at faulty.c:\d+\n", run.log(0))
    assert "SIGSEGV" in run.last("end")["error"]


@needs_plain_build
def test_gdb_can_stop_a_worker_in_a_hook(project):
    require("gdb", "-batch", "-ex", "run", "true")
    options = {"env": {"TROUPE_WAIT_FOR_DEBUGGER": "1"}}
    run = project.start(options=options, callbacks=[faulty()], workers=1, recovery__timeout="1h")
    pid = wait_until(lambda: re.search(r"gdb -p (\d+)", run.stderr), "the worker waits")[1]
    commands = ["set breakpoint pending on", "break count_step", "continue", "detach"]
    gdb = ["gdb", "-batch", "-p", pid, *(f"-ex={each}" for each in commands)]
    assert "Breakpoint 1, count_step" in subprocess.check_output(gdb, text=True, timeout=PATIENCE)
    assert len(run.finish().column("step")) == 8


# troupe plugin test


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=() if each in ("ema", "best_model") else pytest.mark.slow) for each in STOCK],
)
def test_every_stock_callback_passes(project, name):
    shown = plugin_test(project, name)
    assert "kill: the same (3 killed" in shown and "resize: the same (1 killed; groups of 3, 2" in shown
    assert shown.endswith(f"callback {name} passed\n") and not list(project.folder.glob("troupe-*"))


def test_state_that_was_left_out_is_found(project):
    shown = plugin_test(project, faulty()["plugin"], "fault=forgets", status=1)
    for scenario in "kill", "resume":
        assert re.search(
            rf"{scenario}: DIFFERS .*\n    the metric mean_loss is .* at step \d+, and not ", shown
        )
    assert "on_save_checkpoint has left out some state" in shown


def test_tensor_state_that_depends_on_its_parts_is_found(project):
    shown = plugin_test(project, faulty()["plugin"], "fault=ignores_first", status=1)
    assert re.search(r"unpartitioned: DIFFERS .*\n    its tensor state differs\n\n.*weights.first", shown)


def test_training_that_cannot_be_compared_does_not_pass(project):
    shown = plugin_test(project, faulty()["plugin"], "fault=is_random", status=1)
    assert "training must be the same in every run" in shown


def test_collectives_that_differ_by_rank_are_found(project):
    shown = plugin_test(project, faulty()["plugin"], "fault=collectives", status=1)
    assert shown.startswith("undisturbed: failed") and "troupe_all_reduce (mean) of callback faulty" in shown


@needs_plain_build
@pytest.mark.parametrize(("fault", "scenario"), [("crashes", "undisturbed"), ("crashes_on_load", "kill")])
def test_a_crash_is_found(project, fault, scenario):
    shown = plugin_test(project, faulty()["plugin"], f"fault={fault}", status=1)
    assert f"{scenario}: failed" in shown and "crashed with SIGSEGV" in shown and "store_nowhere" in shown


def test_bad_arguments_are_refused(project):
    assert "unknown option; did you mean 'decay'" in plugin_test(project, "ema", "decai=0.5", status=2)
    assert (
        "expected a callback plugin"
        in project.command("plugin", "test", BUILD / "lib/troupe/models/mlp.so").finish(2).stderr
    )
    assert "chooses workers" in project.command("plugin", "test", "ema", "--set=workers=4").finish(2).stderr
    assert "as in patience=2" in project.command("plugin", "test", "ema", "decay").finish(2).stderr
    assert "usage:" in project.command("plugin", "test").finish(2).stderr


@needs_plain_build
def test_a_new_project_tests_itself_and_the_sanitizers_find_an_overrun(project):
    def make(target):
        command = ["make", "-C", project.folder / "mine", target]
        return subprocess.run(
            command,
            env={**os.environ, "TMPDIR": str(project.folder)},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    project.command("plugin", "new", "mine").finish()
    assert "callback mine passed" in make("test").stdout
    source = project.folder / "mine/mine.c"
    source.write_text(source.read_text().replace("< state->target", "< state[1].target"))
    assert re.search(r"heap-buffer-overflow.* in end_epoch", make("sanitize").stdout, re.DOTALL)
    listing = project.command("plugin", "list", env={"TROUPE_PLUGIN_PATH": "mine/sanitized:mine"}).finish()
    assert re.search(r"sanitized, but it could not be loaded\nmine +callback", listing.stdout)
