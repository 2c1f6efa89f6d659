"""A real Slurm on one machine: munged, slurmctld and three slurmd, on loopback in their own namespace."""

import os
import re
import socket
import subprocess
import uuid

from harness import ROOT, TROUPE, kill_together, parent_of, processes_tagged, wait_until

NODES = ["n1", "n2", "n3"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillOnBadExit=1
NodeName=n[1-3] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.name = folder, f"slurm{uuid.uuid4().hex[:8]}"
        self.daemons = {}
        self.env = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{TROUPE.parent}:{ROOT}/build/torch/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "python"),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def start(self):
        folder = self.folder
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no IPv4 here
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused; v2 would ask for systemd

        self.run("mungekey", "--keyfile", folder / "munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.serve("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged listens")
        self.serve("slurmctld", "slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            self.serve(node, "slurmd", "-D", "-N", node)

        states = ["sinfo", "--Node", "--noheader", "--format=%T"]
        wait_until(
            lambda: self.run(*states, check=False).split() == ["idle"] * len(NODES), "the nodes are up"
        )

    def serve(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            self.daemons[name] = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *command], env=self.env, stderr=log
            )

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            ["ip", "netns", "exec", self.name, *map(str, command)],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def processes(self):
        return set(map(int, subprocess.check_output(["ip", "netns", "pids", self.name]).split()))

    def tasks_on(self, node):
        return self.processes() & processes_tagged(f"SLURMD_NODENAME={node}\0").keys()

    def take_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def crash(self, node):
        """Kills its slurmd, its slurmstepds and its tasks, and does not wait for slurmctld to notice."""
        tasks = self.tasks_on(node)
        kill_together(self.processes() & {*tasks, *map(parent_of, tasks), self.daemons[node].pid})
        self.daemons[node].wait()
        self.take_down(node)

    def stop(self):
        kill_together(self.processes())
        for daemon in self.daemons.values():
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def sbatch(self, folder, *arguments):
        script = ROOT / "examples/deploy/slurm.sh"
        return BatchJob(self, self.run("sbatch", "--parsable", script, *arguments, cwd=folder), folder)


class BatchJob:
    def __init__(self, slurm, printed, folder):
        self.slurm, self.id, self.folder = slurm, printed.strip(), folder

    @property
    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    def show(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm.run("scontrol", "show", "job", self.id))[1]

    def await_end(self):
        """Returns its state."""
        wait_until(lambda: self.show("JobState") not in ("PENDING", "RUNNING", "COMPLETING"), "the job ends")
        return self.show("JobState")
