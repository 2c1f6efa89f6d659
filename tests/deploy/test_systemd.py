"""The units, under systemd-analyze, and under a systemd that boots Debian in namespaces of its own."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import after, wait_until
from hosts import ENDLESS, Client, Host
from images import DEPLOY, output_of

UNITS = sorted(DEPLOY.glob("*.service"))
NODE, SCHEDULER = "troupe-node", "troupe-scheduler"


def objections(debian, unit):
    """It exits with 0 after a mere warning, so whatever it prints counts."""
    script = f"""
        mount -t tmpfs none {debian}/usr/local
        install -D /bin/true {debian}/usr/local/bin/troupe
        cp {unit} {debian}/usr/local
        mount -t proc proc {debian}/proc
        chroot {debian} systemd-analyze verify /usr/local/{unit.name} 2>&1 || echo failed
    """
    return output_of("unshare", "--mount", "sh", "-ec", script)


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)
def test_systemd_analyze_has_no_objection(store, unit):
    assert objections(store.debian, unit) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "objection"),
    [
        ("OOMPolicy=continue", "OOMPolicy=go-on", "go-on"),
        ("LimitMEMLOCK", "LimitMemlock", "Unknown key"),
        ("ExecStart=troupe", "ExecStart=troop", "not executable"),
    ],
)
def test_systemd_analyze_objects_to_a_broken_unit(store, tmp_path, right, wrong, objection):
    unit = tmp_path / f"{NODE}.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace(right, wrong))
    assert objection in objections(store.debian, unit)


class Machine(Host):
    """It is set up as docs/deploy.md says, with the image's /opt/troupe."""

    def __init__(self, project, name, prefix, debian, image, cgroup):
        folder = project.folder / "machines" / name
        units = folder / "upper/etc/systemd/system"
        units.mkdir(parents=True)
        for unit in UNITS:
            shutil.copy(unit, units)
        for unwanted in ("getty.target", "timers.target"):
            (units / unwanted).symlink_to("/dev/null")

        cgroup.mkdir()
        prefix = [*after(f"echo $$ >{cgroup}/cgroup.procs"), *prefix]
        mounts = {"/opt/troupe": image.root / "opt/troupe", **image.mounts}
        more = f"mount -t cgroup2 none sys/fs/cgroup; echo {name} >etc/hostname"
        command = ["setpriv", "--bounding-set=-sys_boot,-sys_module,-sys_time,-sys_rawio,-mknod,-syslog"]
        command += ["env", "-i", "container=other", "/lib/systemd/systemd"]
        super().__init__(project, folder, name, prefix, debian, mounts, command, more)

    def set_up(self):
        def has_booted():
            assert self.run.process.poll() is None, self.run.stderr
            if Path(f"/proc/{self.first_process()}/comm").read_text() != "systemd\n":
                return False
            question = self.inside("systemctl is-active multi-user.target")
            return subprocess.run(question, capture_output=True).returncode == 0

        wait_until(has_booted, f"{self.name} has booted")
        self.shell("ln -s /opt/troupe/bin/troupe /usr/local/bin && useradd --system troupe")

    def inside(self, script):
        return ["nsenter", "--all", f"--target={self.first_process()}", "sh", "-ec", script]

    def shell(self, script, **options):
        return output_of(*self.inside(script), env={"PATH": "/usr/sbin:/usr/bin"}, **options)

    def show(self, unit, key):
        return self.shell(f"systemctl show --value --property={key} {unit}")

    def start(self, unit, line):
        self.shell(f"systemctl enable --now {unit}")
        invocation = f"_SYSTEMD_INVOCATION_ID={self.show(unit, 'InvocationID')}"
        wait_until(lambda: line in self.shell(f"journalctl {invocation}"), f"{unit} says {line!r}")

    def join(self, cluster_file):
        install = "install -D -o troupe -m 600 /proc/self/fd/0 /etc/troupe/cluster.yaml"
        self.shell(install, input=cluster_file.read_text())
        self.start(NODE, "has joined")


@pytest.fixture
def machines(project, network, store, image):
    hierarchy = output_of("findmnt", "--types=cgroup2", "--first-only", "--noheadings", "--output=TARGET")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    cgroup = Path(f"{hierarchy}{own}/troupe-{uuid.uuid4().hex[:8]}")
    cgroup.mkdir()
    machines = []
    try:
        for name in "ab":
            machines.append(
                Machine(project, name, network.add_host(name), store.debian, image, cgroup / name)
            )
            machines[-1].set_up()
        yield machines
    finally:
        for machine in machines:
            machine.kill()
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "the cgroup is empty")
        for path, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(path)


@pytest.fixture
def client(project, network, image, machines):
    """The scheduler is on the first machine, and both are nodes."""
    machines[0].start(SCHEDULER, "listens")
    state = machines[0].written / "var/lib/troupe"
    for machine in machines:
        machine.join(state / "cluster.yaml")
    return Client(project, image, network.add_host("laptop"), state, state / "cluster.yaml")


def test_the_units_train_a_pytorch_job_with_a_requirement(client, machines):
    assert f"weight 1.00, extra 7, user {machines[0].shell('id -u troupe')}" in client.train_with_pytorch()


def test_a_node_outlives_a_killed_worker(client, machines):
    job = client.submit(**ENDLESS | {"recovery__mirrors": 1}).trains_on("ab")
    agent = machines[1].show(NODE, "MainPID")
    (victim,) = [worker["pid"] for worker in job.status()["workers"] if worker["node"] == "b"]
    machines[1].shell(f"kill -KILL {victim}")
    job.until(lambda: len(job.events("membership")) >= 3, "it is replaced")
    job.trains_on("ab").stop_with_no_step_lost()
    assert machines[1].show(NODE, "MainPID") == agent and machines[1].show(NODE, "OOMPolicy") == "continue"


def test_stop_hands_over(client, machines):
    job = client.submit(**ENDLESS).trains_on("ab")
    machines[1].shell(f"systemctl stop {NODE}")
    assert machines[1].show(NODE, "Result") == "success"
    job.trains_on("a").stop_with_no_step_lost()


def test_a_unit_that_allows_no_handover_loses_steps(client, machines):
    job = client.submit(**ENDLESS).trains_on("ab")
    machines[1].shell(f"sed -i s/^KillMode=.*/KillSignal=SIGKILL/ /etc/systemd/system/{NODE}.service")
    machines[1].shell(f"systemctl daemon-reload; systemctl stop {NODE}")
    job.until(lambda: job.events("rollback"), "it goes back")


def test_a_node_beside_the_scheduler_hands_over_before_that_stops(client, machines):
    job = client.submit(**ENDLESS).trains_on("ab")
    target = "[Unit]\nRequires=basic.target\nAllowIsolate=yes\n"  # stops both at once, as a shutdown does
    machines[0].shell("cat >/etc/systemd/system/idle.target; systemctl isolate idle.target", input=target)
    wait_until(lambda: machines[0].show(SCHEDULER, "ActiveState") == "inactive", "the scheduler has stopped")
    machines[0].start(SCHEDULER, "listens")
    job.trains_on("b").stop_with_no_step_lost()


def test_the_scheduler_is_restarted_however_often_it_fails(machines):
    machine = machines[0]
    machine.shell("install -d -o troupe /var/lib/troupe; mkdir /var/lib/troupe/troupe.db")
    machine.shell(f"systemctl start {SCHEDULER}")
    wait_until(lambda: int(machine.show(SCHEDULER, "NRestarts")) > 5, "it has failed six times")
    machine.shell("rmdir /var/lib/troupe/troupe.db")
    wait_until((machine.written / "var/lib/troupe/cluster.yaml").exists, "it listens")
