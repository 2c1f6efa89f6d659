"""Random faults on a cluster of four machines, each with a network namespace and a disk of its own.

A job runs until all its faults have been dealt. After each, the machines are repaired, and the job must
return to its full size. `./dev chaos` sets the count and the seed.
"""

import os
import random
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from clusters import Cluster
from harness import after, wait_until

NODES, CPUS, MOST = "abcd", 2, 7
DISK_BYTES = 16 << 20
FAULTS_PER_JOB = 25
RECOVERY = {"timeout": "3s", "stall_timeout": "3s", "max_restarts": 1000}


def plans(default_count):
    """Pairs of a seed and its count of faults."""
    count = int(os.environ.get("TROUPE_CHAOS_FAULTS", default_count))
    first = int(os.environ.get("TROUPE_CHAOS_SEED", 1))
    return [
        (first + index, min(FAULTS_PER_JOB, count - done))
        for index, done in enumerate(range(0, count, FAULTS_PER_JOB))
    ]


class Machines(Cluster):
    """Each node finds its own disk at one path, with its work folder, a copy of the data and any defect."""

    def __init__(self, project, network):
        super().__init__(project)
        self.network, self.disk = network, self.home / "disk"
        self.disk.mkdir()
        np.save(self.home / "stale.npy", project.x + 1)
        self.prefix = network.add_host("head")
        self.start_scheduler()
        for name in NODES:
            network.add_host(name)
            self.boot(name)

    def start_scheduler(self):
        return super().start_scheduler("--listen", "0.0.0.0:0")

    def boot(self, name, *commands):
        """The commands run on its disk before its agent starts."""
        mount = f"mount -t tmpfs -o size={DISK_BYTES} none {self.disk} && cd {self.disk}"
        script = " && ".join([mount, f"cp {self.project.folder}/[xy].npy .", *commands])
        prefix = [*self.network.prefix(name), *after(script)]
        env = {"TROUPE_TEST_MACHINE": str(self.disk)}
        self.add_node(name, CPUS, "--work", self.disk / "work", prefix=prefix, env=env)

    def halt(self, name, number):
        node = self.nodes[name]
        node.process.send_signal(number)
        wait_until(lambda: node.process.poll() is not None and not node.processes(), "the node is gone")

    def machine(self, name):
        return Path(f"/proc/{self.nodes[name].process.pid}/root{self.disk}")

    def fill_disk(self, name):
        with suppress(OSError):
            (self.machine(name) / "filler").write_bytes(bytes(DISK_BYTES))

    def await_heard(self):
        def count_heard():
            return sum(node["state"] in ("up", "avoided") for node in self.json("nodes"))

        wait_until(lambda: count_heard() == len(NODES), "every node is heard")

    def repair(self, name):
        self.network.mend(name)
        for file in "defect", "filler":
            (self.machine(name) / file).unlink(missing_ok=True)
        self.troupe("clear", name)


class Chaos:
    """The faults that suit any job. A subclass submits its kind, and says how that must recover."""

    WEIGHTS = {
        "kill": 5,
        "kill_several": 2,
        "freeze": 1,
        "scale": 3,
        "drain": 2,
        "kill_a_node": 2,
        "shut_a_node_down": 1,
        "restart_the_scheduler": 1,
        "kill_while_the_scheduler_is_away": 1,
        "bad_newcomer": 3,
        "device_error": 2,
        "stuck_hook": 2,
        "full_disk": 2,
        "one_way_partition": 2,
        "cancel": 2,
    }
    TROUBLES = {"missing": "rm x.npy", "full": "mkdir work && mount -t tmpfs -o size=4k none work"}

    def __init__(self, cluster, seed):
        self.cluster, self.seed, self.rng = cluster, seed, random.Random(seed)
        self.capacity = len(NODES) * CPUS
        self.target, self.jobs = MOST, []
        self.lost = set()  # the process ids of the workers that the present fault takes

    # For a subclass

    def submit(self, *flags):
        raise NotImplementedError

    def is_working(self, status):
        """Whether the workers in that status have made progress together."""
        raise NotImplementedError

    def newest_checkpoint(self):
        raise NotImplementedError

    def check_recovery(self, checkpoint):
        """`checkpoint` was the newest before the fault."""
        raise NotImplementedError

    # The course of a job

    @property
    def job(self):
        return self.jobs[-1]

    def await_recovery(self, size=None):
        def has_recovered():
            status = self.job.status()
            self.group = status["workers"]
            is_whole = {worker["state"] for worker in self.group} == {"running"}
            is_whole &= size in (None, len(self.group)) and not self.lost & set(self.pids())
            return is_whole and self.is_working(status)

        self.job.until(has_recovered, f"the job has recovered, without {self.lost}")

    def settle(self):
        for name in NODES:
            self.cluster.repair(name)
        self.await_recovery(min(self.target, self.capacity))

    def run(self, count):
        """Cancels the job at the end."""
        self.jobs.append(self.submit())
        self.settle()
        dealt = Counter()
        for fault in self.rng.choices(list(self.WEIGHTS), list(self.WEIGHTS.values()), k=count):
            self.cluster.home.joinpath("latest-fault").write_text(f"{dealt.total()}: {fault}\n")
            self.lost, checkpoint = set(), self.newest_checkpoint()
            getattr(self, fault)()
            self.await_recovery()
            self.settle()
            self.check_recovery(checkpoint)
            dealt[fault] += 1
        self.stop()
        return dealt

    def report(self, kind, dealt, steps, rollbacks=0):
        print(f"\n{kind} seed {self.seed}: {dealt.total()} faults, {steps} steps, {rollbacks} rollbacks")
        print(dict(dealt))

    def stop(self):
        self.cluster.troupe("cancel", self.job.id)
        assert self.job.finish(1).status()["state"] == "cancelled"

    def pids(self, node=None):
        return [worker["pid"] for worker in self.group if node in (None, worker["node"])]

    def choose_workers(self, count):
        pids = self.rng.sample(self.pids(), min(count, len(self.group)))
        self.lost.update(pids)
        return pids

    def choose_node(self):
        return self.rng.choice(self.group)["node"]

    def grow(self):
        """To a size at which every node has a worker."""
        self.scale(MOST)
        self.settle()

    def await_avoiding(self, act):
        """Returns the first event that follows from the act."""
        before = len(self.job.events("avoid"))
        act()
        return self.job.until(lambda: self.job.events("avoid")[before:], "a node is avoided")[0]

    # The faults

    def kill(self, count=1):
        for pid in self.choose_workers(count):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_several(self):
        self.kill(self.rng.randint(2, 4))

    def freeze(self):
        os.kill(self.choose_workers(1)[0], signal.SIGSTOP)

    def scale(self, target=None):
        self.target = target or self.rng.randint(2, MOST)
        self.cluster.troupe("scale", self.job.id, self.target)

    def drain(self):
        name = self.choose_node()
        self.cluster.troupe("drain", name)
        self.cluster.troupe("drain", "--undo", name)

    def kill_a_node(self):
        name = self.choose_node()
        self.lost.update(self.pids(name))
        self.cluster.halt(name, signal.SIGKILL)
        self.cluster.boot(name)

    def shut_a_node_down(self, name=None):
        name = name or self.choose_node()
        self.cluster.halt(name, signal.SIGTERM)
        self.cluster.boot(name)

    def restart_the_scheduler(self, kills=0):
        self.cluster.kill_scheduler()
        self.kill(kills)
        self.cluster.start_scheduler()
        self.cluster.await_heard()

    def kill_while_the_scheduler_is_away(self):
        self.restart_the_scheduler(kills=1)

    def bad_newcomer(self):
        """The job must go on while the node is still bad."""
        self.grow()
        name, trouble = self.choose_node(), self.rng.choice(list(self.TROUBLES))
        self.cluster.halt(name, signal.SIGTERM)
        self.await_recovery(self.capacity - CPUS)
        if trouble == "unreachable":
            self.cluster.network.drop(name, NODES.replace(name, ""))
        assert self.await_avoiding(lambda: self.cluster.boot(name, self.TROUBLES[trouble]))["node"] == name
        self.await_recovery(self.capacity - CPUS)

        self.cluster.halt(name, signal.SIGTERM)
        self.cluster.network.mend(name)
        self.cluster.boot(name)

    def device_error(self):
        self.grow()
        name = self.choose_node()
        self.lost.update(self.pids(name))
        assert self.await_avoiding(lambda: self.cluster.set_defect(name, "device"))["node"] == name

    def cancel(self):
        self.stop()
        self.jobs.append(self.submit("--resume", self.job.id))
        self.target = MOST


class TrainingChaos(Chaos):
    """For native jobs and Loops, which lose no step unless every holder of some shard is lost."""

    TROUBLES = Chaos.TROUBLES | {
        "stale": "cp ../stale.npy x.npy",
        "crashing": "printf crash >defect",
        "unreachable": "true",
    }

    def __init__(self, cluster, seed):
        super().__init__(cluster, seed)
        self.is_exact, self.stage = seed % 2 == 1, seed // 2 % 4
        self.settings = {
            "recovery": {**RECOVERY, "mirrors": 1 + seed // 6 % 2},
            "checkpoint__every_steps": 25,
            "trainer__exact": self.is_exact,
            "trainer__zero_stage": self.stage,
        }
        self.rollbacks = Counter()  # that have been checked, by job

    def is_working(self, status):
        last = self.job.last("membership")
        is_same = last and {worker["pid"] for worker in last["workers"]} == set(self.pids())
        return is_same and status["step"] > last["step"] + 1

    def newest_checkpoint(self):
        return max(self.job.checkpoints(), default=0)

    def check_recovery(self, checkpoint):
        assert self.newest_checkpoint() >= checkpoint
        for rollback, group in list_rollbacks(self.job)[self.rollbacks[self.job.id] :]:
            shards = {shard for worker in group for shard in worker["shards"]}
            left = {shard for worker in group if worker["pid"] not in self.lost for shard in worker["shards"]}
            assert left != shards, f"it rolled back without {self.lost}, though {group} had every shard"
            assert rollback["step"] >= checkpoint
            self.rollbacks[self.job.id] += 1

    def history(self):
        """The steps that count, each once."""
        kept = []
        for event in (event for job in self.jobs for event in job.events()):
            if event["event"] == "rollback":
                kept = [earlier for earlier in kept if earlier["step"] <= event["step"]]
            elif event["event"] == "step":
                kept.append(event)
        assert [event["step"] for event in kept] == list(range(1, len(kept) + 1))
        return kept

    def stuck_hook(self):
        name, before = self.choose_node(), set(self.pids())
        self.cluster.set_defect(name, "hang")

        def list_evicted():
            return before - {w["pid"] for w in self.job.status()["workers"] if w["state"] != "stopping"}

        self.lost = self.job.until(list_evicted, "the stuck worker is evicted")
        assert len(self.lost) == 1 and self.lost <= set(self.pids(name))

    def full_disk(self):
        """Under workers that run, and then under one that starts."""
        name = self.choose_node()
        self.cluster.fill_disk(name)
        self.job.trains(30)
        self.lost = {self.rng.choice(self.pids(name))}
        os.kill(*self.lost, signal.SIGKILL)

    def one_way_partition(self):
        """From one node to all the others, to one of them, or to the scheduler."""
        self.grow()
        name = self.choose_node()
        others = list(NODES.replace(name, ""))
        targets = self.rng.choice([others, [self.rng.choice(others)], ["head"]])
        if targets == ["head"]:
            self.cluster.network.drop(name, targets)
            self.lost = set(self.pids(name))
            self.await_recovery()
            self.cluster.network.mend(name)
            self.cluster.await_heard()
            return

        evicted = self.await_avoiding(lambda: self.cluster.network.drop(name, targets))["node"]
        assert evicted == name or [evicted] == targets
        self.lost = set(self.pids(evicted))

    def cancel(self):
        """Perhaps in the middle of a regroup."""
        if self.rng.random() < 0.5:
            self.kill()
            wait_until(lambda: not self.lost & self.job.pids(), "it is missed")
        super().cancel()
        assert self.jobs[-2].checkpoints()[-1] == self.jobs[-2].step()


def list_rollbacks(job):
    """Each with the workers of the group before it."""
    found, group = [], None
    for event in job.events():
        if event["event"] == "membership":
            group = event["workers"]
        elif event["event"] == "rollback":
            found.append((event, group))
    return found
