"""A DDP script that knows nothing of troupe, on nodes that share no disk."""

import shutil
import sys

import snapshotting
import torch
from harness import wait_until


def test_it_goes_on_from_its_snapshot_as_it_grows_shrinks_and_loses_a_node(cluster, project):
    def train_to(epoch):
        allowed.write_text(str(epoch))
        wait_until(lambda: f"saved {epoch}\n" in job.log(0), f"epoch {epoch} is saved")

    def await_start(world_size, epoch):
        line = f"one of {world_size} goes on from {epoch}\n"
        wait_until(lambda: all(line in job.log(rank) for rank in range(world_size)), line)
        return [worker["node"] for worker in job.status()["workers"]]

    allowed = cluster.home / "allowed"
    allowed.write_text("0")
    shutil.copy(snapshotting.__file__, project.folder)
    cluster.add_machine("z")
    command = sys.executable, "snapshotting.py", allowed
    job = cluster.submit_command("1:3", command, recovery__max_restarts=3)
    train_to(5)

    cluster.add_machine("a")
    cluster.add_machine("b")
    assert await_start(3, 5)[0] == "z"
    train_to(10)

    cluster.nodes["z"].process.terminate()
    cluster.nodes["z"].finish()
    shutil.rmtree(cluster.work("z"))
    first, second = await_start(2, 10)
    train_to(15)

    returned = job.out / "files/snapshot.pt"
    wait_until(lambda: torch.load(returned)["epoch"] == 15, "the scheduler has that snapshot")
    cluster.nodes[first].kill_all()
    shutil.rmtree(cluster.work(first))
    assert await_start(1, 15) == [second]
    train_to(snapshotting.LAST)
    job.finish()

    torch.manual_seed(1)
    model, optimizer = snapshotting.build()
    for epoch in range(1, snapshotting.LAST + 1):
        snapshotting.train_epoch(model, optimizer, epoch)
    torch.testing.assert_close(torch.load(returned)["model"], model.state_dict())
