"""One GPT and its data, under FSDP2 or under troupe.Loop at stage 3. Each worker reports in a file."""

import argparse
import json
import os
import resource
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from torch_models import CONTEXT, GPT, Block

WARMUP = 3  # steps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("way", choices=["fsdp2", "troupe"])
parser.add_argument("report", type=Path, help="a folder")
parser.add_argument("--layers", type=int, required=True)
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--batch", type=int, required=True, help="each worker's")
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(1)
torch.set_flush_denormal(True)
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
rows = torch.randint(256, (args.steps * world, args.batch, CONTEXT + 1))
with torch.device("meta"):
    model = GPT(args.layers, args.width // 32, args.width)
times = []


def initialize(_, module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if isinstance(module, (torch.nn.Linear, torch.nn.Embedding)):
        torch.nn.init.normal_(module.weight, std=0.02)


def loss_of(batch):
    return F.cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten())


def with_fsdp2():
    from torch.distributed.fsdp import fully_shard

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (world,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    for module in model.to_empty(device="cpu").modules():
        initialize("", module)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for batch in rows[rank::world]:
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    report()
    torch.distributed.destroy_process_group()


def with_troupe():
    import troupe

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    loop = troupe.Loop(model, optimizer, list(rows), blocks=Block, initialize=initialize, zero_stage=3)
    for step in loop.steps():
        for batch in step:
            step.backward(loss_of(batch))
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
        if len(times) == args.steps:  # before the last checkpoint, since FSDP2 takes none
            report()


def report():
    tokens = (args.steps - WARMUP) * world * args.batch * CONTEXT
    figures = {
        "tokens_per_s": tokens / (times[-1] - times[WARMUP - 1]),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    (args.report / str(rank)).write_text(json.dumps(figures))
    if rank == 0:
        print(json.dumps(figures))


with_fsdp2() if args.way == "fsdp2" else with_troupe()
