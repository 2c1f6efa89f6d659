"""Trains mlp.yaml in two network namespaces that a link of 1 Gbit/s joins. It needs root."""

import argparse
import json
import os
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from running import JOB, PATIENCE, WARMUP, spread

BITS_PER_SECOND, STEPS = 10**9, 200
PAYLOAD_SHARE = 1448 / 1514  # of a frame: the rest is headers
PARAMETER_BYTES = 4 * (785 * 512 + 513 * 512 + 513 * 10)


def call(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


@contextmanager
def linked_hosts() -> Iterator[list[str]]:
    """The namespaces' names."""
    hosts = [f"troupe-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            call(f"ip netns add {host}")
            stack.callback(call, f"ip netns delete {host}")
        call(f"ip -n {hosts[0]} link add eth0 type veth peer name eth0 netns {hosts[1]}")
        for number, host in enumerate(hosts, 1):
            call(f"ip -n {host} address add 10.77.0.{number}/24 dev eth0")
            call(f"ip -n {host} link set eth0 up")
            call(f"ip -n {host} link set lo up")
            call(f"tc -n {host} qdisc add dev eth0 root tbf rate {BITS_PER_SECOND} burst 70kb latency 20ms")
        yield hosts


def bytes_sent(host: str) -> int:
    return int(json.loads(call(f"tc -n {host} -s -j qdisc show dev eth0"))[0]["bytes"])


@contextmanager
def daemon(command: list[str], ready: bytes) -> Iterator[None]:
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while ready not in os.pread(log.fileno(), 1 << 16, 0):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


@contextmanager
def cluster(troupe: str, hosts: list[str], home: Path) -> Iterator[list[str]]:
    """Its command. The scheduler is on the first host, and each has a node for two workers."""
    commands = [
        ["ip", "netns", "exec", host, "env", f"TROUPE_CLUSTER={home}/cluster.yaml", troupe] for host in hosts
    ]
    with ExitStack() as stack:
        stack.enter_context(
            daemon([*commands[0], "scheduler", f"--state={home}", "--listen=10.77.0.1:0"], b"listens")
        )
        for host, command in zip(hosts, commands, strict=True):
            flags = f"--name={host}", "--cpus=2", f"--work={home}/{host}"
            stack.enter_context(daemon([*command, "node", *flags], b"has joined"))
        yield commands[0]


def step_seconds(troupe: list[str], home: Path, workers: int) -> float:
    settings = f"workers={workers}", "placement=spread", f"trainer.max_steps={STEPS}", "data.val=null"
    submit = [*troupe, "submit", str(JOB), "--wait", *(f"--set={each}" for each in settings)]
    subprocess.run(submit, check=True, capture_output=True, timeout=PATIENCE)
    newest = max(home.glob("jobs/*"), key=lambda path: int(path.name))
    events = map(json.loads, (newest / "events.jsonl").read_text().splitlines())
    times = [event["time"] for event in events if event["event"] == "step"]
    return float(times[-1] - times[WARMUP - 1]) / (len(times) - WARMUP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    # In a step, each node sends half of the gradient and half of the parameters.
    least = 8 * PARAMETER_BYTES / BITS_PER_SECOND
    print(f"A step's bytes take {least * 1e3:.1f} ms, or with headers {least / PAYLOAD_SHARE * 1e3:.1f} ms")
    with linked_hosts() as hosts, tempfile.TemporaryDirectory() as home:
        with cluster(args.troupe, hosts, Path(home)) as troupe:
            for workers in 2, 4:
                before = bytes_sent(hosts[0])
                seconds = [step_seconds(troupe, Path(home), workers) for _ in range(args.rounds)]
                sent = (bytes_sent(hosts[0]) - before) / args.rounds / STEPS / PARAMETER_BYTES
                step = spread([each * 1e3 for each in seconds], ".1f")
                share = spread([least / each for each in seconds], ".1%")
                print(f"{workers} workers: {step} ms, {share} of the limit; a node sends {sent:.2f} models")


if __name__ == "__main__":
    main()
