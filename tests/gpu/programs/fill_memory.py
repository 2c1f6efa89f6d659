"""Makes the file `ready`. Once there is a file `fill`, it holds all but that many MiB of the GPU."""

import signal
import sys
import time
from pathlib import Path

import torch
from gpu_place import DEVICE, IS_EMULATED, report

CHUNK = 32 << 20
left, chunks = int(sys.argv[1]) << 20, [torch.zeros(1, device=DEVICE)]


def free_bytes():
    return left + CHUNK * (len(chunks) == 1) if IS_EMULATED else torch.cuda.mem_get_info()[0]


Path("ready").touch()
while not Path("fill").exists():
    time.sleep(0.01)
while (spare := free_bytes() - left) >= CHUNK:
    chunks.append(torch.empty(max(CHUNK, spare // 2), dtype=torch.uint8, device=DEVICE))
report("filled", free_bytes() >> 20)
signal.pause()
