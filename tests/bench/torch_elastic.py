"""torchrun recovery: SIGKILL a worker or an agent, and time the next step. Prints one JSON line last.

./isolated.sh python torch_elastic.py --kill worker|agent|host-agent
"""

import argparse
import contextlib
import gzip
import itertools
import json
import os
import sys
import tempfile
import time

import psutil


def worker(args):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def read_idx(name, header):
        with gzip.open(os.path.join(args.data, name)) as f:
            return torch.frombuffer(bytearray(f.read()), dtype=torch.uint8, offset=header)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = read_idx("train-images-idx3-ubyte.gz", 16).view(-1, 784).float().div_(255)
    y = read_idx("train-labels-idx1-ubyte.gz", 8).long()
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    net = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    model = nn.parallel.DistributedDataParallel(net)
    opt = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=1e-3)
    path, done = os.path.join(args.worker_dir, "checkpoint.pt"), 0
    if os.path.exists(path):
        saved = torch.load(path)
        net.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        done = saved["step"]
    log, save_ms = open(os.path.join(args.worker_dir, "steps.jsonl"), "a", buffering=1), None
    for step in itertools.count(done + 1):
        mine = torch.randint(len(x), (128,), generator=torch.Generator().manual_seed(step)).chunk(world)[rank]
        opt.zero_grad()
        nn.functional.cross_entropy(model(x[mine]), y[mine]).backward()
        opt.step()
        log.write(
            json.dumps(
                dict(t=time.time(), step=step, rank=rank, world=world, pid=os.getpid(), save_ms=save_ms)
            )
            + "\n"
        )
        if step % args.checkpoint_every == 0:
            start = time.perf_counter()
            opt.consolidate_state_dict()
            if rank == 0:
                torch.save(dict(model=net.state_dict(), opt=opt.state_dict(), step=step), path + ".tmp")
                os.replace(path + ".tmp", path)
            save_ms = round(1e3 * (time.perf_counter() - start))


def kill_tree(process):
    """SIGKILL a process that this script started, and its descendants, by pid."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for p in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                p.kill()


def driver(args, folder):
    deadline, log = time.time() + args.timeout, os.path.join(folder, "steps.jsonl")
    open(log, "w").close()

    def launch(nnodes, nproc, is_host):
        conf = ",".join(filter(None, [f"is_host={is_host}", args.rdzv_conf]))
        return psutil.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                f"--nnodes={nnodes}",
                f"--nproc-per-node={nproc}",
                f"--max-restarts={args.max_restarts}",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint=127.0.0.1:{args.port}",
                "--rdzv-id=bench",
                f"--rdzv-conf={conf}",
                "--local-addr=127.0.0.1",
                __file__,
                f"--worker-dir={folder}",
                f"--data={args.data}",
                f"--checkpoint-every={args.checkpoint_every}",
            ],
            stdout=sys.stderr,
        )

    def wait_for(wanted):
        with open(log) as f:
            while time.time() < deadline and any(a.poll() is None for a in agents):
                for event in map(json.loads, f.readlines()):
                    events.append(event)
                    if wanted(event):
                        return event
                time.sleep(0.01)

    events = []
    agents = [launch("1", 2, 1)] if args.kill == "worker" else [launch("1:2", 1, 1), launch("1:2", 1, 0)]
    result = dict(
        kill=args.kill,
        rdzv_conf=args.rdzv_conf,
        recovered=False,
        share_store=os.getenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1",
    )
    try:
        victim = wait_for(lambda e: e["world"] == 2 and e["rank"] == 1 and e["step"] >= args.kill_at)
        if not victim:
            return result | dict(error="never reached the kill step")
        old = {e["pid"] for e in events}
        killed = time.time()
        kill_tree(psutil.Process(victim["pid"]) if args.kill == "worker" else agents[args.kill == "agent"])
        resumed = wait_for(lambda e: e["pid"] not in old)
        if not resumed:
            return result | dict(
                waited_s=round(time.time() - killed, 1), agent_exit_codes=[a.poll() for a in agents]
            )
        last = max(e["step"] for e in events if e["pid"] in old)
        return result | dict(
            recovered=True,
            kill_to_next_step_s=round(resumed["t"] - killed, 2),
            steps_lost=last - resumed["step"] + 1,
            world_after=resumed["world"],
            checkpoint_ms=victim["save_ms"],
        )
    finally:
        for agent in agents:
            kill_tree(agent)


if __name__ == "__main__":
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    ap.add_argument(
        "--kill",
        choices=["worker", "agent", "host-agent"],
        default="worker",
        help="host-agent: the agent that hosts the rendezvous store",
    )
    ap.add_argument("--kill-at", type=int, default=125)
    ap.add_argument("--checkpoint-every", type=int, default=50)
    ap.add_argument("--max-restarts", type=int, default=3)
    ap.add_argument("--rdzv-conf", default="", help="e.g. last_call_timeout=1,keep_alive_interval=1")
    ap.add_argument("--port", type=int, default=29400)
    ap.add_argument("--timeout", type=float, default=75)
    ap.add_argument("--worker-dir", help=argparse.SUPPRESS)
    args = ap.parse_args()
    if args.worker_dir:
        worker(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(driver(args, folder)))
