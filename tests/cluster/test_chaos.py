"""Native jobs and commands under the random faults of chaos.py. tests/python has the same for a Loop."""

import functools
import json
import sys

import numpy as np
import pytest
import resumable
from chaos import CPUS, MOST, NODES, RECOVERY, Chaos, TrainingChaos, plans
from harness import EXACT, defective, example
from test_recovery import OTHER_POINTS, REGROUP_POINTS, STEP_POINTS

ENDLESS = {**EXACT, "schedule": {"warmup_steps": 9}, "trainer__max_epochs": 10**8, "optimizer__lr": 1e-5}


class NativeChaos(TrainingChaos):
    WEIGHTS = TrainingChaos.WEIGHTS | {"kill_at_a_point": 6, "kill_during_a_recovery": 3}

    def __init__(self, cluster, seed):
        super().__init__(cluster, seed)
        self.settings = ENDLESS | self.settings
        if seed % 8 == 0:  # on one node, so through shared memory
            self.settings["placement"], self.capacity = "strict_pack", CPUS
            across_nodes = "bad_newcomer", "device_error", "one_way_partition"
            self.WEIGHTS = {name: weight for name, weight in self.WEIGHTS.items() if name not in across_nodes}

    def submit(self, *flags):
        return self.cluster.submit(
            *flags,
            **self.settings,
            workers={"min": 1, "max": MOST},
            data__train={"x": str(self.cluster.disk / "x.npy"), "y": "y.npy"},
            callbacks=[example("count_inputs"), defective()],
        )

    def arm(self, pid, points):
        """A step has six micro-batches, so a seventh worker makes no pass."""
        missed = ("data", "forward", "backward", "validation") if pid in self.pids()[6:] else ("data",)
        self.cluster.faults.arm(pid, self.rng.choice([point for point in points if point not in missed]))

    def kill_at_a_point(self):
        self.arm(self.choose_workers(1)[0], STEP_POINTS + OTHER_POINTS)

    def kill_during_a_recovery(self):
        first, *rest = self.choose_workers(2)
        for pid in rest:
            self.arm(pid, REGROUP_POINTS[:2])
        self.arm(first, STEP_POINTS[1:])


@pytest.mark.parametrize(("seed", "count"), plans(20))
def test_a_native_job(machines, project, seed, count):
    chaos = NativeChaos(machines, seed)
    dealt = chaos.run(count)
    history = chaos.history()
    assert {value for job in chaos.jobs for _, value in job.metric("inputs")} == {50}

    ending = {**chaos.settings, "trainer__max_steps": len(history) + 1, "checkpoint__every_steps": 10**9}
    reference = project.train(**ending, workers=1)
    resumed = project.train("--resume", chaos.job.out, **ending, workers=1)
    assert resumed.column("step") == [len(history) + 1]
    tolerance = 0 if chaos.is_exact else 1e-4
    np.testing.assert_allclose(
        [step["loss"] for step in history], reference.column("loss")[:-1], 0, tolerance
    )
    for name, weights in resumed.weights().items():
        np.testing.assert_allclose(weights, reference.weights()[name], 0, tolerance)
    chaos.report("native", dealt, len(history), chaos.rollbacks.total())


class CommandChaos(Chaos):
    """A command restarts from the newest state that has reached the scheduler."""

    def submit(self, *flags):
        command = [sys.executable, "-S", resumable.__file__]
        recovery = {**RECOVERY, "stop_timeout": "2s"}
        return self.cluster.submit_command(f"1:{MOST}", command, *flags, recovery=recovery, files=["y.npy"])

    def state(self):
        path = self.job.out / "files/state.json"
        return json.loads(path.read_text()) if path.exists() else {"step": 0, "pid": 0}

    def is_working(self, status):
        return self.state()["pid"] == self.pids()[0]

    def newest_checkpoint(self):
        self.first_rank = self.pids()[0]
        return self.state()["step"]

    def check_recovery(self, checkpoint):
        assert self.state()["step" if self.pids()[0] == self.first_rank else "resumed"] >= checkpoint

    def device_error(self):
        """A node that it has just grown onto may be tried first."""
        self.grow()
        name, before = self.choose_node(), len(self.job.events("avoid"))
        self.lost = set(self.pids())
        self.cluster.set_defect(name, "device")
        self.job.until(lambda: name in self.job.column("node", "avoid")[before:][:2], "that node is avoided")

    def stuck_hook(self):
        """The command's own timeout ends it."""
        self.lost = set(self.pids())
        self.cluster.set_defect(self.choose_node(), "hang")

    def full_disk(self):
        self.lost = set(self.pids())
        self.cluster.fill_disk(self.group[0]["node"])

    def one_way_partition(self):
        """No rank says whom it has lost, so the job may go on only once the network is mended."""
        self.grow()
        self.lost, name = set(self.pids()), self.choose_node()
        self.cluster.network.drop(name, NODES.replace(name, ""))
        self.job.until(lambda: not self.lost & self.job.pids(), "it restarts")
        self.settle()


@pytest.mark.parametrize(("seed", "count"), plans(6))
def test_a_command(machines, seed, count):
    chaos = CommandChaos(machines, seed)
    dealt = chaos.run(count)
    state = chaos.state()
    assert state["chain"] == functools.reduce(resumable.advance, range(state["step"]), 0)
    chaos.report("command", dealt, state["step"])
