"""Ray core actor costs. Prints one JSON line last.

./isolated.sh python ray_actors.py
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import time

import psutil


def memory():
    """The driver and all it started. RSS counts shared pages once per process; PSS does not."""
    me, infos = psutil.Process(), []
    for p in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            infos.append((p.memory_full_info(), p.num_threads()))
    return dict(
        processes=len(infos),
        threads=sum(n for _, n in infos),
        rss_mb=sum(m.rss for m, _ in infos) >> 20,
        pss_mb=sum(m.pss for m, _ in infos) >> 20,
    )


def timed(action):
    start = time.perf_counter()
    value = action()
    return round(time.perf_counter() - start, 4), value


class Counter:
    count = 0

    def bump(self):
        self.count += 1
        return self.count

    def pid(self):
        return os.getpid()


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--sync-calls", type=int, default=3000)
    ap.add_argument("--async-calls", type=int, default=10000)
    ap.add_argument("--window", type=int, default=1000, help="pipelined calls in flight")
    ap.add_argument("--actors", type=int, default=50)
    args = ap.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        ap.error("run this under isolated.sh")

    out = {}
    out["import_s"], ray = timed(lambda: __import__("ray"))
    out["init_s"], _ = timed(
        lambda: ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    )
    try:
        time.sleep(2)
        out["idle"] = memory()
        Actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Counter)
        Plain = ray.remote(num_cpus=0)(Counter)

        def spawn(kind, n=1):
            actors = [kind.remote() for _ in range(n)]
            ray.get([a.pid.remote() for a in actors])
            return actors

        # The first actors take prestarted workers; the later ones need a new process.
        created = [timed(lambda: spawn(Plain)[0]) for _ in range(5)]
        out["create_to_reply_s"], actor = [s for s, _ in created], created[0][1]
        ray.get([actor.bump.remote() for _ in range(500)])
        seconds, _ = timed(lambda: [ray.get(actor.bump.remote()) for _ in range(args.sync_calls)])
        out["sync_calls_per_s"] = round(args.sync_calls / seconds)
        rounds = args.async_calls // args.window
        seconds, _ = timed(
            lambda: [ray.get([actor.bump.remote() for _ in range(args.window)]) for _ in range(rounds)]
        )
        out["async_calls_per_s"] = round(rounds * args.window / seconds)

        actor, restarts = spawn(Actor)[0], []
        for _ in range(3):
            ray.get([actor.bump.remote() for _ in range(10)])
            os.kill(ray.get(actor.pid.remote()), signal.SIGKILL)
            seconds, out["count_after_restart"] = timed(lambda: ray.get(actor.bump.remote()))
            restarts.append(seconds)
        out["restart_s"], out["restarts_s"] = statistics.median(restarts), restarts

        before = memory()
        seconds, crowd = timed(lambda: spawn(Plain, args.actors))
        out["many"] = dict(
            actors=len(crowd), start_s=seconds, added={k: v - before[k] for k, v in memory().items()}
        )
    finally:
        ray.shutdown()
    print(json.dumps(out))


if __name__ == "__main__":
    main()
