"""A program's own Loop on machines that fail, one by one and under the random faults of chaos.py."""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from chaos import MOST, TrainingChaos, plans
from harness import wait_until
from looping import assert_no_step_lost, classifier, plain, train_step
from torch.utils.data import DataLoader, TensorDataset

BATCHES_PER_STEP = 4


def machine():
    return Path(os.environ.get("TROUPE_TEST_MACHINE", "."))


def wait_for_a_lock():
    time.sleep(10**6)


class Samples(TensorDataset):
    """Its loading can hang."""

    def __getitem__(self, index):
        with contextlib.suppress(FileNotFoundError):
            if (machine() / "defect").read_text() == "hang in loader":
                (machine() / "defect").unlink()
                wait_for_a_lock()
        return super().__getitem__(index)


def suffer_defects():
    """Those of plugins/defect.c."""
    with contextlib.suppress(FileNotFoundError):
        kind = (machine() / "defect").read_text()
        if kind == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "device":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if kind == "hang":
            (machine() / "defect").unlink()
            wait_for_a_lock()
        if kind.startswith("download"):
            (machine() / "defect").unlink()
            with socket.create_connection(("127.0.0.1", int(kind.split()[1]))) as connection:
                while connection.recv(1 << 16):
                    pass


def on_local_data(make, steps=None, pace=0.01, source="tensors"):
    x = torch.from_numpy(np.load(machine() / "x.npy"))
    y = torch.arange(len(x)) % 3
    loader = DataLoader(
        {"tensors": TensorDataset, "loaded": Samples}.get(source, TensorDataset)(x, y), batch_size=4
    )
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    loop = make(
        model, optimizer, list(loader) if source == "stream" else loader, batches_per_step=BATCHES_PER_STEP
    )
    losses = []
    for _ in loop.epochs(10**8):
        for step in loop.steps():
            suffer_defects()
            time.sleep(pace)
            train_step(step, model, optimizer)
            losses.append(step.loss)
            if loop.rank == 0:
                (machine() / "step").touch()
            if loop.global_step == steps:
                return losses, model.state_dict()


def errors_of(job, rank):
    path = job.out / f"logs/rank-{rank}.err"
    return path.read_text() if path.exists() else ""


def add_machines(cluster, project, names, change=None):
    for name in names:
        cluster.machine(name).mkdir()
        np.save(cluster.machine(name) / "x.npy", change(name, project.x) if change else project.x)
        cluster.add_machine(name)


@pytest.mark.parametrize(("source", "row"), [("tensors", -1), ("stream", 0)])
def test_a_node_with_a_stale_file_is_left_out(programs, cluster, project, source, row):
    def change(name, x):
        return x + np.float32(name == "a") * np.eye(len(x), dtype=np.float32)[row, :, None]

    add_machines(cluster, project, "abc", change)
    job = cluster.submit_command("2:3", programs.command(on_local_data, {"source": source}))
    job.await_avoiding("a")
    job.trains_on("bc").stop_with_no_step_lost()
    np.testing.assert_allclose(
        job.column("loss")[:3], plain(on_local_data, steps=3, source=source)[0], rtol=1e-5
    )


@pytest.mark.parametrize(("source", "defect"), [("tensors", "hang"), ("loaded", "hang in loader")])
def test_a_stuck_worker_is_evicted_with_its_python_stack(programs, cluster, project, source, defect):
    add_machines(cluster, project, "abc")
    command = programs.command(on_local_data, {"source": source})
    job = cluster.submit_command("2:3", command, recovery__stall_timeout="2s").trains_on("abc")
    rank = job.nodes().index("b")
    cluster.set_defect("b", defect)
    assert "was stuck" in job.await_avoiding("b")["reason"]
    job.until(lambda: " in wait_for_a_lock" in errors_of(job, rank), "its stack is logged")
    job.trains()
    job.stop_with_no_step_lost()


def test_a_worker_that_downloads_stays(programs, cluster, project):
    add_machines(cluster, project, "ab")
    job = cluster.submit_command("1:2", programs.command(on_local_data), recovery__stall_timeout="2s")
    job.trains_on("ab")
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster.set_defect("a", f"download {server.getsockname()[1]}")
        with server.accept()[0] as connection:
            job.until(
                lambda: connection.send(bytes(8192)) and "is stuck" in errors_of(job, job.nodes().index("a")),
                "it is named",
            )
    job.trains()
    assert len(job.events("membership")) == 1
    job.stop_with_no_step_lost()


def test_an_exception_on_one_node_costs_its_worker_and_on_all_the_job(programs, cluster, project):
    add_machines(cluster, project, "abc")
    job = cluster.submit_command("1:3", programs.command(on_local_data)).trains_on("abc")
    cluster.set_defect("a", "device")
    job.trains_on("bc")
    assert "RuntimeError: CUDA error" in job.last("avoid")["reason"]

    for name in "bc":
        cluster.set_defect(name, "device")
    assert "RuntimeError: CUDA error" in job.finish(1).status()["error"]
    assert_no_step_lost(job)


def test_survivors_go_on_while_the_scheduler_is_down(programs, cluster, project):
    add_machines(cluster, project, "abc")
    job = cluster.submit_command("2:3", programs.command(on_local_data), recovery__timeout="3s").trains_on(
        "abc"
    )
    cluster.kill_scheduler()
    os.kill(job.workers()[0], signal.SIGKILL)
    wait_until((cluster.machine(job.nodes()[1]) / "step").exists, "the next rank 0 has taken a step")
    cluster.start_scheduler()
    job.until(lambda: len(job.events("membership")) > 1, "the scheduler regroups")
    job.trains_on("abc").stop_with_no_step_lost()


def test_a_program_that_fails_before_it_makes_its_loop_is_tried_on_another_node(cluster):
    cluster.set_defect("b", "none")
    cluster.add_machine("a")
    cluster.add_machine("b", 2)
    program = "import os, troupe; open(os.environ['TROUPE_TEST_MACHINE'] + '/{}')"
    job = cluster.submit_command(1, [sys.executable, "-c", program.format("defect")]).finish()
    assert job.column("node", "avoid") == ["a"] and "FileNotFoundError" in job.last("avoid")["reason"]

    job = cluster.submit_command(1, [sys.executable, "-c", program.format("absent")]).finish(1)
    assert "FileNotFoundError" in job.status()["error"] and job.status()["exit_code"] == 1


def saves_at_its_end(make, in_last_epoch=False):
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters())
    loop = make(model, optimizer, DataLoader(TensorDataset(torch.ones(8, 4), torch.zeros(8).long())))
    for _ in loop.epochs(1):
        for step in loop.steps():
            train_step(step, model, optimizer)
        if loop.is_main and in_last_epoch:
            raise FileNotFoundError("no folder to save in")
    if loop.is_main:
        suffer_defects()
    return loop.global_step


def test_a_programs_end_that_fails_on_one_node_is_run_on_another(programs, cluster):
    cluster.set_defect("a", "device")
    cluster.add_machine("a", 2)
    cluster.add_machine("b")
    job = cluster.submit_command("1:3", programs.command(saves_at_its_end)).finish()
    assert job.column("node", "avoid") == ["a"] and job.nodes() == "b"
    assert torch.load(job.out / "files/result.pt") == job.step()


def test_a_save_that_fails_in_the_last_epoch_is_not_passed_over(programs, cluster):
    cluster.add_machines("ab")
    job = cluster.submit_command("1:2", programs.command(saves_at_its_end, {"in_last_epoch": True}))
    assert "no folder to save in" in job.finish(1).status()["error"]


class LoopChaos(TrainingChaos):
    def __init__(self, cluster, seed, programs):
        super().__init__(cluster, seed)
        self.command = programs.command(on_local_data)

    def submit(self, *flags):
        return self.cluster.submit_command(
            f"1:{MOST}", self.command, *flags, **self.settings, files=["y.npy"]
        )


@pytest.mark.parametrize(("seed", "count"), plans(6))
def test_chaos(machines, programs, seed, count):
    chaos = LoopChaos(machines, seed, programs)
    dealt = chaos.run(count)
    history = chaos.history()

    given = {"steps": len(history), "pace": 0}
    settings = {**chaos.settings, "checkpoint__every_steps": 10**9}
    reference = programs.train(on_local_data, 1, given=given, **settings)
    tolerance = 0 if chaos.is_exact else 1e-4
    np.testing.assert_allclose([step["loss"] for step in history], reference.column("loss"), 0, tolerance)
    chaos.report("Loop", dealt, len(history), chaos.rollbacks.total())
