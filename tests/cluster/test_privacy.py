"""No other user of the machines can read a job's secrets, or get into its group."""

import contextlib
import os
import signal
import socket
import stat
from pathlib import Path

import pytest
import yaml
from harness import EXACT, assert_same_training, is_frozen, wait_until

SECRET = "not-a-real-key-7f3a9c"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_all(folder):
    """The files there that any user can reach and read."""
    for path in folder.iterdir() if folder.stat().st_mode & stat.S_IXOTH else []:
        if path.is_dir():
            yield from open_to_all(path)
        elif path.is_file() and path.stat().st_mode & stat.S_IROTH:
            yield path


def showing(text, *folders):
    return [path for folder in folders for path in open_to_all(folder) if text.encode() in path.read_bytes()]


def test_env_values_and_the_token_are_in_no_file_that_others_can_read(cluster, project):
    cluster.add_machine("a")
    fetched = cluster.submit_script(1, 'test -n "$API_KEY"', env={"API_KEY": SECRET}).finish().fetch()
    project.command("run", "-n", 1, "--out", "out", f"--set=env.API_KEY={SECRET}", "--", "true").finish()
    for text in SECRET, yaml.safe_load(cluster.file.read_text())["token"]:
        assert showing(text, cluster.state, cluster.work("a"), fetched, project.folder / "out") == []


def test_a_private_upload_stays_private(cluster, project):
    (project.folder / "patients.csv").write_text(SECRET)
    (project.folder / "patients.csv").chmod(0o600)
    cluster.add_machine("a")
    job = cluster.submit_script(1, "stat -c %a patients.csv", files=["patients.csv"]).finish()
    assert job.log(0) == "600\n"
    assert showing(SECRET, cluster.state, cluster.work("a")) == []


def test_a_file_that_a_command_keeps_private_comes_back_private(cluster):
    cluster.add_node("a")
    out = cluster.submit_script(1, "umask 077; echo key-$((6 * 7)) >key.pem").finish().fetch()
    key = out / "files/key.pem"
    assert (key.read_text(), stat.S_IMODE(key.stat().st_mode)) == ("key-42\n", 0o600)
    assert showing("key-42", cluster.state, out) == []


def test_a_command_is_not_handed_the_nodes_cluster_file(cluster):
    cluster.add_node("a")
    log = cluster.submit_script(1, "env").finish().log(0)
    assert "RANK=0" in log and "TROUPE_CLUSTER=" not in log and str(cluster.file) not in log


def listening_ports(pid):
    """Those of that process alone."""
    own = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(path))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


@pytest.mark.parametrize("stranger", ["hangs up", "says nothing", "talks nonsense"])
def test_a_stranger_at_a_gloo_port_does_not_disturb_the_group(project, faults, undisturbed, stranger):
    faults.arm("one", "listen", action="freeze")  # so that the other rank listens, and waits for this one
    run = project.start(options=faults.options, backend="gloo", recovery__timeout="1h", **EXACT)
    ports = wait_until(
        lambda: [port for pid in run.processes() for port in listening_ports(pid)], "it listens"
    )
    with contextlib.ExitStack() as stack:
        for port in ports:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            if stranger == "hangs up":
                connection.close()
            elif stranger == "talks nonsense":
                connection.sendall(b"GET /health HTTP/1.1\r\n" * 20)
        wait_until(lambda: any(map(is_frozen, run.processes())), "the other rank is frozen")
        run.signal_all(signal.SIGCONT)
        assert_same_training(run.finish(), undisturbed)
    assert len(run.events("membership")) == 1
