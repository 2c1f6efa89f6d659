"""usage: many_tasks.py COUNT

Runs that many tasks, of which one in a hundred takes and returns a large value and a reference. Prints how
much each measure has grown since the first tenth of them.
"""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import troupe
from troupe._remote import current

WINDOW = 1000


@troupe.remote
def empty():
    pass


@troupe.remote
def relay(array, refs):
    return array + troupe.get(refs[0]), [troupe.put(0)]


def resident(pid):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) << 10


def own_use():
    gc.collect()
    return sys.getallocatedblocks(), resident(os.getpid())


def measure():
    runtime = current.require()
    (scheduler,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    worker_objects, worker_bytes = np.max(troupe.get([troupe.remote(own_use).remote() for _ in range(4)]), 0)
    driver_objects, driver_bytes = own_use()
    return {
        "driver_objects": driver_objects,
        "driver_bytes": driver_bytes,
        "worker_objects": worker_objects,
        "worker_bytes": worker_bytes,
        "scheduler_jobs": int(troupe.remote(dict).remote()._actor_id),
        "scheduler_bytes": resident(scheduler),
        "store_bytes": os.fstat(runtime.driver.store.memory.fd).st_blocks * 512,
    }


def run(count):
    array = np.zeros(200_000, np.uint8)
    for _ in range(count // WINDOW):
        large = [relay.remote(array, [troupe.put(1)]) for _ in range(WINDOW // 100)]
        troupe.get(large + [empty.remote() for _ in range(WINDOW - len(large))])


def main():
    count = int(sys.argv[1])
    troupe.init("local", num_cpus=2)
    run(count // 10)
    before = measure()
    run(count - count // 10)
    for name, value in measure().items():
        print(name, value - before[name])


if __name__ == "__main__":
    main()
