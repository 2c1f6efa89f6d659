"""A real scheduler with real nodes, on loopback or in network namespaces of their own."""

import copy
import json
import os
import shutil
import signal
import subprocess
import uuid

import pytest
import yaml
from harness import TROUPE_WITH_FAULTS, Faults, Results, as_flags, wait_until


class Job(Results):
    """Its results are read from the scheduler's folder."""

    def __init__(self, cluster, id):
        self.cluster, self.id, self.out = cluster, id, cluster.state / "jobs" / id

    def status(self):
        return self.cluster.json("status", self.id)

    def await_state(self, state):
        return wait_until(lambda: (s := self.status())["state"] == state and s, f"job {self.id} is {state}")

    def await_workers(self, count):
        """Until that many, newcomers included, have been asked to form a group."""

        def count_ready():
            return sum(worker["state"] == "running" for worker in self.status()["workers"])

        wait_until(lambda: count_ready() == count, f"job {self.id} has {count} workers")

    def await_generation(self, count, step):
        """A stop request travels apart from our release of the workers, so they are let go a step at a time,
        from `step`, until that many groups have formed. Returns the step at which they then wait."""
        while len(self.events("membership")) < count:
            self.cluster.faults.hold(step + 1)
            self.cluster.faults.release(step)
            step += 1
            self.cluster.faults.await_held(self, step)
        return step

    def until(self, condition, what):
        """As wait_until, but the job must not end first."""

        def holds():
            assert not (end := self.last("end")), f"it ended before {what}: {end}"
            return condition()

        return wait_until(holds, what)

    def step(self):
        return (self.last("step") or {"step": 0})["step"]

    def pids(self):
        """Of the workers that it has now, in whatever state."""
        return {worker["pid"] for worker in self.status()["workers"]}

    def nodes(self):
        """Those of the latest generation's workers, by rank."""
        return "".join(worker["node"] for worker in (self.last("membership") or {"workers": []})["workers"])

    def trains(self, steps=3):
        goal = self.step() + steps
        self.until(lambda: self.step() >= goal, f"step {goal}")

    def trains_on(self, nodes):
        self.until(lambda: sorted(self.nodes()) == sorted(nodes), f"the workers are on {nodes}")
        self.trains()
        return self

    def await_avoiding(self, node, times=1):
        """Returns the latest such event."""

        def events():
            return [event for event in self.events("avoid") if event["node"] == node]

        self.until(lambda: len(events()) >= times, f"node {node} is avoided {times} times")
        return events()[-1]

    def stop_with_no_step_lost(self):
        self.cluster.troupe("cancel", self.id)
        assert self.finish(1).status()["state"] == "cancelled"
        assert self.column("step") == list(range(1, self.step() + 1)) and not self.events("rollback")

    def finish(self, status=0):
        self.cluster.troupe("wait", self.id, status=status)
        return self

    def await_log(self, text, rank=0):
        wait_until(lambda: text in self.log(rank), f"rank {rank} of job {self.id} says {text!r}")

    def await_file(self, name):
        wait_until((self.out / "files" / name).exists, f"{name} has reached the scheduler")

    def fetch(self):
        """Returns the folder, which is the same each time."""
        out = self.cluster.home / f"fetched-{self.id}"
        self.cluster.troupe("fetch", self.id, "--out", out)
        return out


class Cluster:
    def __init__(self, project):
        self.project, self.nodes = project, {}
        self.home = project.folder.with_name(f"{project.folder.name}-cluster")
        self.home.mkdir()
        self.state = self.home / "state"
        self.file = self.state / "cluster.yaml"
        self.faults = Faults(self.home / "faults")
        self.env = {"TROUPE_CLUSTER": str(self.file), "TMPDIR": str(self.home), **self.faults.options["env"]}
        self.prefix = []  # of the scheduler's and clients' commands

    def start(self, *arguments, prefix=None, env=None, program=TROUPE_WITH_FAULTS, **options):
        command = [*(self.prefix if prefix is None else prefix), program]
        return self.project.command(*arguments, program=command, env={**self.env, **(env or {})}, **options)

    def troupe(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def json(self, *arguments):
        return json.loads(self.troupe(*arguments, "--json").stdout)

    def start_scheduler(self, *flags, **options):
        self.scheduler = self.start("scheduler", "--state", self.state, *flags, **options)
        wait_until(lambda: "listens" in self.scheduler.stderr or self.scheduler.process.poll(), "it listens")
        assert self.scheduler.process.poll() is None, self.scheduler.stderr
        return self

    def kill_scheduler(self):
        self.scheduler.process.kill()
        self.scheduler.process.wait()

    def stop_scheduler(self):
        self.scheduler.process.terminate()
        self.scheduler.finish()

    def add_node(self, name, cpus=1, *flags, **options):
        node = self.nodes[name] = self.start("node", "--name", name, "--cpus", cpus, *flags, **options)
        wait_until(lambda: "has joined" in node.stderr or node.process.poll(), f"node {name} joins")
        assert node.process.poll() is None, node.stderr
        return node

    def add_owner(self, name, *flags):
        """Returns the cluster as that owner uses it."""
        owner = copy.copy(self)
        owner.file = self.home / f"{name}-{len(self.project.runs)}.yaml"
        owner.env = {**self.env, "TROUPE_CLUSTER": str(owner.file)}
        self.troupe("token", "create", name, "--out", owner.file, *flags)
        return owner

    def token(self):
        return yaml.safe_load(self.file.read_text())["token"]

    def work(self, name):
        return self.home / f"work-{name}"

    def add_machine(self, name, cpus=1, env=None, **options):
        """A node with a work folder of its own, where no other node finds what it has left."""
        self.machine(name).mkdir(exist_ok=True)
        env = {"TROUPE_TEST_MACHINE": str(self.machine(name)), **(env or {})}
        return self.add_node(name, cpus, "--work", self.work(name), env=env, **options)

    def add_machines(self, names, cpus=1):
        for name in names:
            self.add_machine(name, cpus)

    def machine(self, name):
        return self.home / f"machine-{name}"

    def set_defect(self, name, defect):
        """See plugins/defect.c. None repairs the machine."""
        self.machine(name).mkdir(exist_ok=True)
        (self.machine(name) / "draft").write_text(defect or "")
        (self.machine(name) / "draft").rename(self.machine(name) / "defect")

    def node_info(self, name):
        return next(node for node in self.json("nodes") if node["name"] == name)

    def add_nodes(self, names, cpus=1):
        return [self.add_node(name, cpus) for name in names]

    def submit(self, *flags, job="job.yaml", **settings):
        return Job(self, self.troupe("submit", job, *flags, *as_flags(settings)).stdout.strip())

    def submit_command(self, count, command, *flags, **settings):
        run = self.troupe("submit", "-n", count, *flags, *as_flags(settings), "--", *command)
        return Job(self, run.stdout.strip())

    def submit_script(self, count, script, *flags, **settings):
        return self.submit_command(count, ["sh", "-c", script], *flags, **settings)

    def rerun(self, job, *flags, **settings):
        return Job(self, self.troupe("rerun", job, *flags, *as_flags(settings)).stdout.strip())

    def submit_array(self, indices, script, *flags):
        run = self.troupe("submit", "-n", 1, "--array", indices, *flags, "--", "sh", "-c", script)
        return [Job(self, id) for id in run.stdout.split()]

    def shut_down(self):
        """Every daemon that still runs must exit cleanly, and leave nothing."""
        assert self.scheduler.process.poll() in (None, 0, -signal.SIGKILL), self.scheduler.stderr
        for daemon in [*self.nodes.values(), self.scheduler]:
            if daemon.process.poll() is None:
                daemon.process.terminate()
                daemon.finish()


class Network:
    """Namespaces on one bridge, which lies in a namespace too: nothing of the machine's is touched."""

    def __init__(self):
        self.stem, self.names = f"troupe-{uuid.uuid4().hex[:8]}", []
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        try:
            self._add("hub")
            self._ip("hub", "link add name bridge type bridge")
            self._ip("hub", "link set dev bridge up")
        except subprocess.CalledProcessError as problem:
            self.remove()
            pytest.skip(f"no rights to make network namespaces: {problem.stderr}")

    def _add(self, name):
        subprocess.run(["ip", "netns", "add", f"{self.stem}-{name}"], check=True, capture_output=True)
        self.names.append(name)
        self._ip(name, "link set lo up")

    def _ip(self, name, command):
        subprocess.run(["ip", "-n", f"{self.stem}-{name}", *command.split()], check=True, capture_output=True)

    def add_host(self, name):
        """Returns the prefix that runs a command there. The first host is 10.77.0.2."""
        self._add(name)
        self._ip("hub", f"link add to-{name} type veth peer name eth0 netns {self.stem}-{name}")
        self._ip("hub", f"link set to-{name} master bridge up")
        self._ip(name, f"address add {self.address(name)}/24 dev eth0")
        self._ip(name, "link set eth0 up")
        return self.prefix(name)

    def prefix(self, name):
        return ["ip", "netns", "exec", f"{self.stem}-{name}"]

    def address(self, name):
        return f"10.77.0.{self.names.index(name) + 1}"

    def drop(self, source, targets):
        """What the one sends to the others vanishes, since it goes to a card that nobody has."""
        for target in targets:
            self._ip(source, f"neigh replace {self.address(target)} lladdr 02:00:00:00:00:01 dev eth0")

    def mend(self, source):
        self._ip(source, "neigh flush dev eth0 nud permanent")

    def set_cable(self, name, is_plugged):
        self._ip("hub", f"link set to-{name} {'master bridge' if is_plugged else 'nomaster'}")

    def remove(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", f"{self.stem}-{name}"], check=True)
