"""What actors, tasks and values cost a Python program, on Ray or on troupe. Prints one JSON line last.

./isolated.sh python ray_core_costs.py ray|troupe
"""

import importlib
import json
import socket
import sys
import time
from statistics import median

import numpy as np

SECONDS, WINDOW, LARGE_BYTES = 2, 1000, 100_000_000


def timed(action):
    start = time.perf_counter()
    value = action()
    return time.perf_counter() - start, value


def rate(action, count=1):
    """After as long again to warm up."""
    for _ in range(2):
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            action()
            done += count
    return done / (time.perf_counter() - start)


class Counter:
    count = 0

    def bump(self):
        self.count += 1
        return self.count


def nothing():
    pass


def first_result(ray):
    """The store is small, so that Ray soon writes to pages that it has touched before."""
    quiet = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    ray.init(address="local", num_cpus=2, object_store_memory=4 * LARGE_BYTES, **quiet)
    ray.get(ray.remote(nothing).remote())


def large_values(ray):
    array, puts, gets, sums = np.ones(LARGE_BYTES, np.uint8), [], [], []
    for _ in range(20):
        seconds, ref = timed(lambda: ray.put(array))
        puts.append(seconds)
        seconds, copy = timed(lambda ref=ref: ray.get(ref))
        gets.append(seconds)
        sums.append(timed(copy.max)[0])
        del ref, copy
    return {"first_put_s": puts[0], "put_s": median(puts), "get_s": median(gets), "read_s": median(sums)}


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this under isolated.sh")

    ray = importlib.import_module(sys.argv[1])
    out = {"first_result_s": timed(lambda: first_result(ray))[0]}
    try:
        actor = ray.remote(num_cpus=0, enable_task_events=False)(Counter).remote()
        task = ray.remote(enable_task_events=False)(nothing)
        out["sync_calls_per_s"] = rate(lambda: ray.get(actor.bump.remote()))
        out["async_calls_per_s"] = rate(lambda: ray.get([actor.bump.remote() for _ in range(WINDOW)]), WINDOW)
        out["sync_tasks_per_s"] = rate(lambda: ray.get(task.remote()))
        out["async_tasks_per_s"] = rate(lambda: ray.get([task.remote() for _ in range(WINDOW)]), WINDOW)
        out |= large_values(ray)
    finally:
        ray.shutdown()
    print(json.dumps(out))


if __name__ == "__main__":
    main()
