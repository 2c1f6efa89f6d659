"""The cluster of a program that names none: a scheduler and one node, which end with it. See
cli/own_cluster.c."""

import os
import subprocess
import tempfile
import time

from .._command import failure, program
from ..errors import Error, Refused
from . import native

NODE = "local"
START_TIMEOUT_S = 60


def gpu_list(count: int) -> str:
    """They need not exist, as in Ray."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = visible.split(",") if visible else [str(index) for index in range(count)]
    if count > len(entries):
        raise Refused(f"num_gpus is {count}, and CUDA_VISIBLE_DEVICES has only {len(entries)}")
    return ",".join(entries[:count]) or "none"


class OwnCluster:
    def __init__(self, cpus: int | None, gpus: int | None, folder: str | None) -> None:
        flags = ([] if cpus is None else [f"--cpus={cpus}"]) + (
            [] if gpus is None else [f"--gpus={gpu_list(gpus)}"]
        )
        self._log = tempfile.TemporaryFile("a+", errors="replace")
        self._process = subprocess.Popen(
            [program(), "_cluster", *flags, "--", str(os.getpid()), folder or tempfile.gettempdir()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        assert self._process.stdout
        with self._process.stdout as output:
            self.file = os.fsdecode(output.readline().removesuffix(b"\n"))
        if not self.file:
            problem = failure(self._process.wait(), self._read_log())
            self.stop()
            raise problem

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def await_node(self, peer: native.Peer) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while peer.nodes() == "[]":
            if time.monotonic() > deadline or "troupe: " in self._read_log():
                raise Error(f"the program's own node did not start: {self._read_log().strip()}")
            time.sleep(0.002)

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._log.close()
