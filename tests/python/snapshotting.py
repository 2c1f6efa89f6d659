"""An ordinary DDP script, which saves its snapshot in place after each epoch and loads it if it is there.

It trains as many epochs as the file that its argument names says, and waits for more, until that says LAST.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

LAST, SAMPLES = 20, 12


def build():
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train_epoch(model, optimizer, epoch, rank=0, world_size=1):
    x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(epoch))[rank::world_size]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(int(os.environ["TORCHELASTIC_RESTART_COUNT"]) * 100 + world_size)
    (model, optimizer), done = build(), 0
    if os.path.exists("snapshot.pt"):
        snapshot = torch.load("snapshot.pt")
        model.load_state_dict(snapshot["model"])
        optimizer.load_state_dict(snapshot["optimizer"])
        done = snapshot["epoch"]
    parallel = DistributedDataParallel(model)
    print(f"one of {world_size} goes on from {done}")

    for epoch in range(done + 1, LAST + 1):
        while epoch > int(Path(sys.argv[1]).read_text() or 0):
            time.sleep(0.02)
        train_epoch(parallel, optimizer, epoch, rank, world_size)
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, "snapshot.pt")
            print(f"saved {epoch}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
