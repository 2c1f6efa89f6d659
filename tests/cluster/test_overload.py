"""The scheduler and the agents go on answering, whatever else asks for their attention."""

import contextlib
import os
import signal
import socket

import pytest
import yaml
from harness import ENDLESS, SANITIZED, TROUPE, defective, slow_disk, until_exists, wait_until

TIMEOUT = 6 if SANITIZED else 2  # seconds


def outlast_a_neighbours_timeout(cluster, neighbour):
    """Returns once another worker there has been evicted for a silence of more than TIMEOUT."""
    job = cluster.submit(
        **ENDLESS, workers=1, recovery={"timeout": f"{TIMEOUT + 2}s", "max_restarts": 0}, files=[]
    )
    job.until(lambda: job.events("membership"), "the other job trains")
    os.kill(job.workers()[0], signal.SIGSTOP)
    assert "was silent" in job.finish(1).status()["error"]
    assert neighbour.status()["state"] == "running"


@pytest.mark.parametrize("point", ["large-write", "remove"])
def test_a_node_is_heard_while_its_disk_holds_up_another_jobs_files(cluster, project, point):
    node = cluster.add_machine("a", 3, env=slow_disk(cluster.work("a")))
    neighbour = cluster.submit_script(1, until_exists(cluster.home / "done"), recovery__timeout=f"{TIMEOUT}s")
    neighbour.await_state("running")
    wait_until(lambda: neighbour.status()["workers"][0]["pid"], "the neighbour has started")

    (project.folder / "large").write_bytes(os.urandom(1 << 20))
    cluster.faults.arm("all", point)
    job = cluster.submit_script(1, "true")
    cluster.faults.await_holding(node.process.pid)
    outlast_a_neighbours_timeout(cluster, neighbour)

    cluster.faults.disarm("all", point)
    (cluster.home / "done").touch()
    job.finish()
    neighbour.finish()


@pytest.mark.parametrize("greeting", [b"", b"\x16"])
def test_idle_connections_do_not_exhaust_the_scheduler(cluster, greeting):
    cluster.stop_scheduler()
    cluster.start_scheduler(prefix=["prlimit", "--nofile=128"])
    cluster.add_machine("a")
    settings = {**ENDLESS, "checkpoint__every_steps": 5}
    job = cluster.submit(**settings, workers=1, callbacks=[defective()]).trains_on("a")

    port = int(yaml.safe_load(cluster.file.read_text())["address"].rpartition(":")[2])
    with contextlib.ExitStack() as connections:
        for _ in range(200):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            with contextlib.suppress(ConnectionError):  # it may be turned away
                connection.send(greeting)
        job.trains(50)
        if not greeting:
            assert job.status()["state"] == "running"

    wait_until(lambda: cluster.start("jobs").process.wait() == 0, "the scheduler answers")
    job.stop_with_no_step_lost()


def test_another_release_is_refused_by_name(cluster):
    release = cluster.troupe("--version").stdout.split()[1]
    other = cluster.home / "bin/troupe"
    other.parent.mkdir()
    other.write_bytes(TROUPE.read_bytes().replace(f"{release}+".encode(), f"9{release[1:]}+".encode()))
    other.chmod(0o755)

    for arguments in ["node", "--name", "new"], ["jobs"]:
        stderr = cluster.troupe(*arguments, program=other, status=1).stderr
        assert f"runs release 9{release[1:]}+" in stderr and f"the server release {release}+" in stderr
    assert "must be of one release" in cluster.scheduler.stderr and cluster.json("nodes") == []
