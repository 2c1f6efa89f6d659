"""Runs a program as process 1 of its own namespaces, and jobs on the cluster that such programs form."""

import contextlib
import os
import shlex
import signal
from pathlib import Path

from clusters import Cluster
from harness import PATIENCE, wait_until
from wheels import make_wheel

# It cannot change the machine's settings or reach its devices, and leaves no mount behind.
ENTER = """
mount -t overlay -o lowerdir={lower},upperdir=upper,workdir=work overlay root
cd root
mount -t proc proc proc
mount -o bind,ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom; do cp -a /dev/$device dev; done
mkdir dev/shm
mount -t tmpfs -o size=64m tmpfs dev/shm
{mounts}
echo {name} >/proc/sys/kernel/hostname
: >etc/resolv.conf
mkdir .old
pivot_root . .old
umount --lazy /.old
exec "$@"
"""
NAMESPACES = ["--mount", "--pid", "--uts", "--ipc", "--cgroup"]

# With no mirror, only a handover saves the shard of a worker that leaves.
ENDLESS = {
    "workers": {"min": 1, "max": 2},
    "placement": "strict_spread",
    "recovery__mirrors": 0,
    "trainer": {"max_epochs": 10**9, "batch_size": 16, "zero_stage": 1, "log_every": 1},
    "checkpoint__every_steps": 10**9,
}

TORCH_PROGRAM = """
import os, extra, torch, troupe

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1]), batch_size=8)
loop = troupe.Loop(model, optimizer, loader)
for epoch in loop.epochs(30):
    for step in loop.steps():
        for inputs, targets in step:
            step.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
print(f"weight {model.weight[0, 0]:.2f}, extra {extra.VALUE}, user {os.getuid()}")
"""


class Host:
    """What it writes outside `mounts` is in `written`."""

    def __init__(self, project, folder, name, prefix, lower, mounts, command, more=""):
        self.name, self.written = name, folder / "upper"
        for part in ("upper", "work", "root"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        lines = [
            f"mkdir -p .{at}; mount --bind {shlex.quote(str(path))} .{at}" for at, path in mounts.items()
        ]
        script = ENTER.format(lower=shlex.quote(str(lower)), mounts="\n".join([*lines, more]), name=name)
        program = [*prefix, "unshare", *NAMESPACES, "--fork", f"--wd={folder}", "sh", "-ec", script, "sh"]
        self.run = project.command(*command, program=program)

    def first_process(self):
        pid = self.run.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children")
        return int(wait_until(children.read_text, f"{self.name} has a process"))

    def await_line(self, text):
        wait_until(lambda: text in self.run.stderr or self.run.process.poll() is not None, text)
        assert self.run.process.poll() is None, self.run.stderr

    def kill(self):
        """The kernel then kills all its other processes."""
        if self.run.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.first_process(), signal.SIGKILL)
            self.run.process.wait(PATIENCE)


class Client(Cluster):
    """The wheel's command, for a scheduler that something else has started with its folder at `state`."""

    def __init__(self, project, image, prefix, state, cluster_file):
        super().__init__(project)
        self.command, self.prefix, self.state = image.command, prefix, state
        self.env = {"TROUPE_CLUSTER": str(cluster_file)}

    def start(self, *arguments, **options):
        return super().start(*arguments, program=self.command, **options)

    def train_with_pytorch(self):
        """On two nodes, with a requirement. Returns what the program printed."""
        (self.project.folder / "train.py").write_text(TORCH_PROGRAM)
        make_wheel(self.project.folder / "wheels", "extra", "7")
        settings = {"requirements": ["./wheels/extra-7-py3-none-any.whl"], "files": ["train.py"]}
        job = self.submit_command(2, ["python", "train.py"], placement="strict_spread", **settings)
        return job.finish().log(0)
