"""Random faults on a cluster, from a seed. `./dev chaos` injects many more.

Each job trains until all its faults have been injected, and is then stopped. One worker, with no faults, must
reach the same bytes in as many steps. A rollback is allowed only after a fault that may have taken every copy
of a shard."""

import os
import random
import signal
from collections import Counter
from contextlib import suppress

import pytest
from harness import EXACT, assert_same_events, example, wait_until
from test_recovery import OTHER_POINTS, REGROUP_POINTS, STEP_POINTS

FAULTS = int(os.environ.get("TROUPE_CHAOS_FAULTS", 40))
SEED = int(os.environ.get("TROUPE_CHAOS_SEED", 1))
FAULTS_PER_JOB = 40
ENDLESS = {**EXACT, "schedule": {"warmup_steps": 9}, "trainer__max_epochs": 10**8, "optimizer__lr": 1e-4}


class FaultInjector:
    def __init__(self, cluster, rng, job, mirrors):
        self.cluster, self.rng, self.job, self.mirrors = cluster, rng, job, mirrors
        self.gone = set()  # workers that must not be in the next group
        self.may_roll_back = False

    def await_recovery(self):
        """Until a group without the victims has taken a step, by when every shard has its copies again."""

        def has_recovered():
            status = self.job.status()
            assert status["state"] in ("running", "queued"), status
            last = self.job.last("membership")
            self.group = last["workers"] if last else []
            pids = {worker["pid"] for worker in self.group}
            all_are_running = {(w["pid"], w["state"]) for w in status["workers"]} == {
                (pid, "running") for pid in pids
            }
            return pids and all_are_running and not pids & self.gone and status["step"] > last["step"] + 1

        wait_until(has_recovered, "the job trains again")

    def victims(self, count):
        pids = [worker["pid"] for worker in self.rng.sample(self.group, min(count, len(self.group)))]
        self.gone.update(pids)
        self.may_roll_back = len(pids) > min(self.mirrors, len(self.group) - 1)
        return pids

    def kill(self, count=1):
        for pid in self.victims(count):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_several(self):
        self.kill(self.rng.randint(2, 4))

    def arm(self, pid, points):
        """A step has six micro-batches, so a seventh worker makes no pass."""
        missed = ("data", "forward", "backward") if pid in [w["pid"] for w in self.group[6:]] else ("data",)
        self.cluster.faults.arm(pid, self.rng.choice([point for point in points if point not in missed]))

    def kill_at_a_point(self):
        self.arm(self.victims(1)[0], STEP_POINTS + OTHER_POINTS)

    def kill_during_a_recovery(self):
        first, *rest = self.victims(2)
        for pid in rest:
            self.arm(pid, REGROUP_POINTS[:2])
        self.arm(first, STEP_POINTS[1:])

    def freeze(self):
        os.kill(self.victims(1)[0], signal.SIGSTOP)

    def scale(self):
        self.cluster.troupe("scale", self.job.id, self.rng.randint(2, 7))

    def drain(self):
        name = self.rng.choice(self.group)["node"]
        self.cluster.troupe("drain", name)
        self.cluster.troupe("drain", "--undo", name)

    def replace_a_node(self, number=signal.SIGKILL):
        name = self.rng.choice(self.group)["node"]
        pids = [worker["pid"] for worker in self.group if worker["node"] == name]
        self.gone.update(pids)
        self.may_roll_back = number == signal.SIGKILL and len(pids) > min(self.mirrors, len(self.group) - 1)
        node = self.cluster.nodes[name]
        node.process.send_signal(number)
        wait_until(lambda: node.process.poll() is not None and not node.processes(), "the node is gone")
        self.cluster.add_node(name, 2)

    def shut_a_node_down(self):
        self.replace_a_node(signal.SIGTERM)

    def restart_the_scheduler(self, kills=0):
        self.cluster.kill_scheduler()
        self.kill(kills)
        self.cluster.start_scheduler()
        wait_until(
            lambda: {node["state"] for node in self.cluster.json("nodes")} == {"up"}, "the nodes are back"
        )

    def kill_while_the_scheduler_is_away(self):
        self.restart_the_scheduler(kills=1)

    def inject(self):
        weights = {
            self.kill: 6,
            self.kill_at_a_point: 8,
            self.kill_several: 2,
            self.kill_during_a_recovery: 3,
            self.freeze: 1,
            self.scale: 4,
            self.drain: 2,
            self.replace_a_node: 2,
            self.shut_a_node_down: 1,
            self.restart_the_scheduler: 1,
            self.kill_while_the_scheduler_is_away: 1,
        }
        fault = self.rng.choices(list(weights), list(weights.values()))[0]
        self.may_roll_back, before = False, self.job.last("rollback")
        fault()
        self.await_recovery()
        assert self.may_roll_back or self.job.last("rollback") == before, f"{fault.__name__} lost a step"
        return fault.__name__


@pytest.mark.parametrize("seed", range(SEED, SEED + -(-FAULTS // FAULTS_PER_JOB)))
def test_random_faults_change_no_bit(cluster, project, seed):
    rng, mirrors = random.Random(seed), 1 + seed // 3 % 2
    settings = {**ENDLESS, "trainer__zero_stage": seed % 3, "checkpoint__every_steps": 25}
    callbacks = [example("count_inputs")]
    recovery = {"mirrors": mirrors, "timeout": "3s", "max_restarts": 100}
    if seed % 4 == 0:  # on one node, so through shared memory
        settings["placement"] = "strict_pack"
    cluster.add_nodes("abcd", 2)
    job = cluster.submit(**settings, workers={"min": 1, "max": 7}, recovery=recovery, callbacks=callbacks)

    injector = FaultInjector(cluster, rng, job, mirrors)
    injector.await_recovery()
    injected = Counter(injector.inject() for _ in range(min(FAULTS, FAULTS_PER_JOB)))
    cluster.troupe("cancel", job.id)
    last = job.finish(1).column("step")[-1]

    ending = {**settings, "trainer__max_steps": last + 1, "checkpoint__every_steps": 10**9, "workers": 1}
    reference = project.train(**ending)
    resumed = project.train("--resume", job.out, **ending)
    assert resumed.column("step") == [last + 1]
    assert resumed.model_bytes() == reference.model_bytes()
    assert_same_events(job, reference, last)
    assert {value for _, value in job.metric("inputs")} == {50}
    rollbacks = len(job.events("rollback"))
    print(f"seed {seed}: {injected.total()} faults, {last} steps, {rollbacks} rollbacks: {dict(injected)}")
