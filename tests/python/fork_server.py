"""Starts Python programs with PyTorch already imported, which saves each worker of a test three seconds.

fork_server.py serve SOCKET MODULE...   imports those too, and prints a line when it is ready
fork_server.py SOCKET PROGRAM ARG...    stands for the program: each gets the other's signals and end
"""

import json
import os
import select
import signal
import socket
import sys

NAMESPACES = "/proc/self/ns/net", "/proc/self/ns/mnt"


def stand_in(path, arguments):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(path)
    request = json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()
    namespaces = [os.open(path, os.O_RDONLY) for path in NAMESPACES]
    socket.send_fds(connection, [request], [0, 1, 2, *namespaces])
    pid = int(connection.recv(32))
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda number, _: os.kill(pid, number))

    status = int(connection.recv(32))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def supervise(connection, pid):
    try:
        connection.send(b"%d" % pid)
        if connection in select.select([connection, os.pidfd_open(pid)], [], [])[0]:
            os.killpg(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.killpg(pid, signal.SIGKILL)  # as troupe does with what a command leaves behind
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def enter_namespaces(descriptors):
    """Those of the stand-in, which may be on one of a test's machines."""
    import ctypes

    for path, descriptor in zip(NAMESPACES, descriptors, strict=True):
        if not os.path.samestat(os.stat(path), os.fstat(descriptor)):
            assert ctypes.CDLL(None).setns(descriptor, 0) == 0
        os.close(descriptor)


def serve(path, modules):
    """Returns in each program's process."""
    import gc
    import importlib

    import looping  # noqa: F401
    import torch._dynamo  # noqa: F401
    import torch._functorch.aot_autograd  # noqa: F401
    import torch._inductor.compile_fx  # noqa: F401
    import troupe.loop  # noqa: F401

    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print("ready", flush=True)
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 3 + len(NAMESPACES))
    if pid := os.fork():
        os.setpgid(pid, pid)
        supervise(connection, pid)

    connection.close()
    listener.close()
    enter_namespaces(descriptors[3:])
    for number, stream in enumerate(descriptors[:3]):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv[:], folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


def run_program():
    """As Python would, but without tearing PyTorch down, which takes longer than most tests."""
    import atexit
    import runpy

    status = 0
    try:
        if sys.argv[:2] == ["-P", "-m"]:
            del sys.argv[:2]
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException as problem:
        status, sys.last_value = 1, problem
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] != "serve":
        stand_in(sys.argv[1], sys.argv[2:])
    serve(sys.argv[2], sys.argv[3:])
    run_program()
