"""What the tests of actors, tasks and tuning share."""

import contextlib
import os
import sys
import textwrap
from pathlib import Path

from clusters import Cluster
from harness import processes_tagged, wait_until

PROGRAMS = Path(__file__).with_name("ray_programs")
PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import troupe
from troupe.util.scheduling_strategies import NodeAffinitySchedulingStrategy

def until(path):
    while not Path(path).exists():
        time.sleep(0.01)

def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}

def raised(kind, ref):
    try:
        troupe.get(ref)
    except kind as problem:
        return str(problem)
    raise AssertionError(f"no {kind}")
"""


def start_python(place, *arguments, **options):
    """`place` is a project, for a program with a cluster of its own, or a cluster."""
    if isinstance(place, Cluster):
        return place.start(*arguments, program=sys.executable, **options)
    (place.folder / "tmp").mkdir(exist_ok=True)
    return place.command(
        *arguments, program=[sys.executable], env={"TMPDIR": str(place.folder / "tmp")}, **options
    )


def start_program(place, text, *arguments):
    project = getattr(place, "project", place)
    path = project.folder / f"program_{len(project.runs)}.py"
    path.write_text(PRELUDE + textwrap.dedent(text))
    return start_python(place, path, *arguments)


def await_output(run, text):
    wait_until(lambda: text in run.stdout or run.process.poll() is not None, f"the program prints {text!r}")
    assert text in run.stdout, run.stderr


def stores_of(*runs):
    """The processes that have a store's memory open or mapped."""
    found = []
    for pid in (pid for run in runs for pid in processes_tagged(run.tag)):
        with contextlib.suppress(OSError):
            names = [os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir()]
            found += [pid] * ("troupe-store" in "".join(names) + Path(f"/proc/{pid}/maps").read_text())
    return found


def await_idle(cluster):
    """Until only the agents are left on the nodes."""
    for name, node in cluster.nodes.items():
        wait_until(
            lambda node=node: set(node.processes()) <= {node.process.pid}, f"node {name} has no workers"
        )
    wait_until(lambda: not cluster.json("actors", "--state=queued,running"), "no actor is live")
