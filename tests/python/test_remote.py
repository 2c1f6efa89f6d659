"""Actors and tasks, in the test's own process and on its own cluster. ray_programs/ has what Ray does too."""

import ctypes
import multiprocessing
import os
import random
import re
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import troupe
from harness import PATIENCE, wait_until
from troupe import exceptions
from troupe._remote.arena import Arena, whole_pages
from troupe._remote.messenger import Link
from troupe.util import placement_group

STORE_BYTES = 4 << 20


@pytest.fixture(scope="module", autouse=True)
def runtime(tmp_path_factory):
    spill = tmp_path_factory.mktemp("spill")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
        with troupe.init(
            "local", num_cpus=2, num_gpus=2, object_store_memory=STORE_BYTES, object_spilling_directory=spill
        ):
            yield spill


def run(function, *arguments, **options):
    return troupe.get(troupe.remote(function, **options).remote(*arguments))


def nothing():
    pass


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: troupe.remote(resources={"TPU": 1})(nothing), "the option 'resources' of a task"),
        (lambda: troupe.remote(nothing).options(num_cpu=1), "did you mean 'num_cpus'"),
        (lambda: troupe.remote(nothing, num_gpus=1.5), "num_gpus: expected a whole number, or a fraction"),
        (lambda: troupe.remote(nothing, num_cpus=float("nan")), "num_cpus: expected a number from 0"),
        (lambda: troupe.remote(nothing, runtime_env={"pip": ["a"]}), "the option 'pip'"),
        (lambda: troupe.remote(nothing, num_returns="dynamic"), "num_returns: expected"),
        (lambda: troupe.remote(dict, concurrency_groups={"io": 1}), "'concurrency_groups' of an actor"),
        (lambda: troupe.remote(3), "takes a function or a class"),
        (lambda: troupe.init(dashboard_port=1), "the option 'dashboard_port' of init()"),
        (lambda: troupe.init(), "has already been called"),
        (lambda: troupe.get([1]), "this one has a int"),
        (lambda: troupe.wait([ref := troupe.put(1), ref]), "each reference once"),
        (lambda: troupe.put(troupe.put(1)), "was given an ObjectRef"),
        (lambda: placement_group([{"CPU": 1}, {"CPU": 2}]), "bundles that differ"),
        (lambda: placement_group([{"TPU": 1}]), "the resource 'TPU'"),
        (lambda: run(lambda: threading.Lock()), "travel as pickles: cannot pickle '_thread.lock'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(action, message):
    with pytest.raises(troupe.Error, match=re.escape(message)):
        action()


def test_work_that_the_programs_own_cluster_can_never_hold_fails():
    with pytest.raises(exceptions.TaskUnschedulableError, match="too small: it needs 1 worker with 3 CPUs"):
        run(lambda: None, num_cpus=3)
    with pytest.raises(exceptions.ActorDiedError, match="too small"):
        troupe.get(troupe.remote(dict, num_gpus=3).remote().__ray_ready__.remote())
    assert not placement_group([{"CPU": 1}] * 3).wait()


def test_a_task_sees_only_its_gpus():
    def visible():
        return troupe.get_gpu_ids()

    assert (run(visible), run(visible, num_gpus=2), run(visible, num_gpus=0.5)) == ([], [5, 7], [5])


def test_an_exception_keeps_its_class_whatever_its_constructor_takes():
    class Built(Exception):
        def __init__(self, code, *, where):
            super().__init__(f"{code} at {where}")
            self.code = code

    def fail(which):
        if which == "built":
            raise Built(3, where="home")
        if which == "unpicklable":
            raise KeyError(threading.Lock())
        open("/nowhere")

    with pytest.raises(Built, match="3 at home") as caught:
        run(fail, "built")
    assert (caught.value.code, caught.value.args) == (3, ("3 at home",))
    with pytest.raises(exceptions.RayTaskError, match="KeyError: <unlocked"):
        run(fail, "unpicklable")
    with pytest.raises(FileNotFoundError) as caught:
        run(fail, "file")
    assert (caught.value.errno, caught.value.filename) == (2, "/nowhere")


def test_a_failure_ends_the_wait_for_a_list_and_is_printed_if_nobody_gets_it(capsys):
    def fail(key):
        raise KeyError(key)

    fail, endless = troupe.remote(fail), troupe.remote(lambda: threading.Event().wait()).remote()
    with pytest.raises(KeyError, match="first"):
        troupe.get([endless, fail.remote("first"), fail.remote("second")])
    troupe.cancel(endless)
    troupe.wait([fail.remote("unseen")])

    printed = []
    wait_until(
        lambda: printed.append(capsys.readouterr().err) or "unseen" in "".join(printed), "it is printed"
    )
    assert "".join(printed).count("nobody got the result") == 1


def test_a_crash_fails_only_its_own_task_among_those_that_were_sent_together(tmp_path):
    def work(index, path):
        if index == 300:
            with open(path, "a") as file:
                file.write("x")
            os._exit(3)
        return index

    task = troupe.remote(work, max_retries=1)
    refs = [task.remote(index, str(tmp_path / "tries")) for index in range(600)]
    with pytest.raises(exceptions.WorkerCrashedError, match="on try 2 of 2: .*exited with status 3"):
        troupe.get(refs.pop(300))
    assert troupe.get(refs) == [*range(300), *range(301, 600)]
    assert (tmp_path / "tries").read_text() == "xx"


def test_a_reference_whose_owner_has_died_says_so():
    class Owner:
        def make(self):
            return [troupe.put(1)]

    owner = troupe.remote(Owner).remote()
    (ref,) = troupe.get(owner.make.remote())
    troupe.kill(owner)
    wait_until(lambda: ref.link.ending, "the owner is gone")
    with pytest.raises(exceptions.OwnerDiedError):
        troupe.get(ref)


def place_of(array):
    """The file in which it lies."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(each, 16) for each in line.split()[0].split("-"))
        if begin <= array.ctypes.data < end:
            return line.split(maxsplit=5)[5]


def test_a_full_store_spills_and_then_refuses(runtime):
    def make(value):
        return np.full(STORE_BYTES * 3 // 8, value, np.uint8)

    refs = [troupe.put(make(0)), *(troupe.remote(make).remote(value) for value in (1, 2, 3))]
    arrays = troupe.get(refs)
    assert [set(array) for array in arrays] == [{0}, {1}, {2}, {3}]
    assert sum("troupe-store" in place_of(array) for array in arrays) == 2
    assert sum(str(runtime) in place_of(array) for array in arrays) == 2 and not list(runtime.iterdir())

    runtime.rmdir()
    with pytest.raises(exceptions.ObjectStoreFullError, match="cannot be spilled to .*No such file"):
        run(make, 4)
    del refs, arrays
    for value in range(8):  # each in the room of the one before
        assert "troupe-store" in place_of(troupe.get(troupe.put(make(value))))


def test_a_write_that_goes_around_the_flag_reaches_no_other_reader():
    ref = troupe.put(np.zeros(1 << 18, np.uint8))
    array = troupe.get(ref)
    ctypes.memset(array.ctypes.data, 1, array.nbytes)
    assert array.all() and not troupe.get(ref).any()


def test_an_arena_gives_out_each_page_once_and_joins_what_is_freed():
    capacity, rng, held = whole_pages(1) * 64, random.Random(0), {}
    arena = Arena(os.memfd_create("test"), capacity)
    for _ in range(2000):
        size = rng.randint(1, capacity // 8)
        if rng.random() < 0.5 and held:
            arena.free(begin := rng.choice(list(held)), held.pop(begin))
        elif (begin := arena.allocate(size)) is not None:
            assert all(begin + size <= other or other + length <= begin for other, length in held.items())
            held[begin] = size
    for begin, size in held.items():
        arena.free(begin, size)
    assert (arena.allocate(capacity), arena.allocate(1)) == (0, None)
    arena.close()


def test_ctrl_c_between_sending_a_task_and_noting_it_loses_nothing(monkeypatch):
    send, task, refs = Link.send, troupe.remote(abs), []

    def send_and_interrupt(link, name, *arguments):
        send(link, name, *arguments)
        if name == "call" and threading.current_thread() is threading.main_thread():
            monkeypatch.setattr(Link, "send", send)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Link, "send", send_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        while True:
            refs.append(task.remote(task.remote(-1)))
            troupe.get(refs[-1])
    assert troupe.get(refs, timeout=PATIENCE) == [1] * len(refs)
    wait_until(lambda: troupe.available_resources().get("CPU") == 2, "no worker is held")


def test_a_generator_that_is_dropped_keeps_nothing():
    def count():
        yield from range(100)

    generator = troupe.remote(count).remote()
    items, end = generator._items, generator.completed()
    del generator
    troupe.get(end)
    assert not items.refs


def test_a_forked_child_is_told_that_it_has_no_runtime():
    def child():
        with pytest.raises(troupe.Error, match="a forked process"):
            run(nothing)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    process.join()
    assert process.exitcode == 0 and run(lambda: 1) == 1


def test_a_task_trains_on_the_cpus_that_it_was_holding(project):
    def train(job):
        submitted = troupe.Client().submit(job)
        return submitted.wait()["state"], [
            len(each["workers"]) for each in submitted.events() if "workers" in each
        ]

    assert run(train, project.job) == ("succeeded", [2])
