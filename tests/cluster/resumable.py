"""A command as people write them: its ranks keep in step over TCP, and rank 0 saves where it has come to.

It knows nothing of troupe. It has the defects of plugins/defect.c that suit a command.
"""

import contextlib
import json
import os
import socket
import sys
import time
import zlib
from pathlib import Path

TIMEOUT = 4  # seconds without a word from a peer, as a process group has
SAVE_EVERY = 20
STATE = Path("state.json")


def advance(chain, step):
    return zlib.crc32(str(step).encode(), chain)


def suffer_defects():
    defect = Path(os.environ["TROUPE_TEST_MACHINE"], "defect")
    with contextlib.suppress(FileNotFoundError):
        kind = defect.read_text()
        if kind == "device":
            sys.exit("CUDA error: uncorrectable ECC error encountered")
        if kind == "hang":
            defect.unlink()
            time.sleep(10**6)


def connect(rank, world_size):
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        listener = socket.create_server(address)
        return [listener.accept()[0] for _ in range(world_size - 1)]
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return [socket.create_connection(address)]
        time.sleep(0.05)


def meet(peers):
    """As under NCCL, a peer that is gone shows only as a timeout."""
    try:
        for peer in peers:
            peer.sendall(b".")
        is_whole = all(peer.recv(1) for peer in peers)
    except ConnectionError:
        is_whole = False
    if not is_whole:
        time.sleep(TIMEOUT)
        sys.exit("a peer is gone")


def main():
    rank = int(os.environ["RANK"])
    Path(os.environ["TROUPE_TEST_MACHINE"], "x.npy").read_bytes()
    state = json.loads(STATE.read_text()) if STATE.exists() else {"step": 0, "chain": 0}
    state |= {"resumed": state["step"], "pid": os.getpid()}
    socket.setdefaulttimeout(TIMEOUT)
    peers = connect(rank, int(os.environ["WORLD_SIZE"]))
    while True:
        suffer_defects()
        meet(peers)
        time.sleep(0.02)
        state |= {"step": state["step"] + 1, "chain": advance(state["chain"], state["step"])}
        if rank == 0 and state["step"] % SAVE_EVERY == 0:
            Path("state.draft").write_text(json.dumps(state))
            Path("state.draft").rename(STATE)


if __name__ == "__main__":
    main()
