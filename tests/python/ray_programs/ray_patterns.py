"""usage: ray_patterns.py ray|troupe [NAME...]

More of what Ray programs rely on than ray_core.py has. It passes on Ray too.
"""

import asyncio
import dataclasses
import importlib
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

ray = importlib.import_module(sys.argv[1])
strategies = importlib.import_module(f"{sys.argv[1]}.util.scheduling_strategies")
queues = importlib.import_module(f"{sys.argv[1]}.util.queue")
errors = ray.exceptions
PATIENCE = 60


def raises(kind, action, *arguments, **keywords):
    try:
        action(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_call(path):
    with open(path, "a") as file:
        file.write("x")
    return len(Path(path).read_text())


@ray.remote
def echo(value=None):
    return value


@ray.remote
def until_exists(path, started=None):
    if started:
        started.touch()
    eventually(path.exists)


@ray.remote
class Box:
    def __init__(self, value=None):
        self.value = value

    def get(self):
        return self.value

    def set(self, value):
        self.value = value

    def pid(self):
        return os.getpid()

    @ray.method(num_returns=2)
    def pair(self):
        return 1, 2

    def leave(self):
        ray.actor.exit_actor()


@dataclasses.dataclass
class Point:
    x: int


class Refusal(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


def test_values_keep_their_types(folder):
    values = [None, "", b"\0" * 300_000, Point(1), {"a": (1, 2.5)}, range(3)]
    assert ray.get([echo.remote(value) for value in values]) == values
    for array in [np.arange(12).reshape(3, 4).T, np.arange(10**6)[::2], np.zeros(0), np.array(["a", None])]:
        copy = ray.get(echo.remote(array))
        assert copy.dtype == array.dtype and np.array_equal(copy, array)


def test_a_value_is_copied_when_it_is_passed(folder):
    small, large = [1], np.zeros(10**6)
    refs = [ray.put(small), ray.put(large), echo.remote(large)]
    small.append(2)
    large += 1
    assert ray.get(refs[0]) == [1] and not ray.get(refs[1]).any() and not ray.get(refs[2]).any()


def test_an_array_outlives_its_reference(folder):
    array = ray.get(ray.put(np.ones(10**6)))
    for _ in range(5):
        ray.put(np.zeros(10**6))
    assert array.all()


def test_references_live_as_long_as_any_holder(folder):
    @ray.remote
    def make():
        return {"inner": [ray.put(np.full(10**5, 7)), echo.remote(8)]}

    box = Box.remote()
    ray.get(box.set.remote(ray.get(make.remote())))
    large, small = ray.get(ray.get(box.get.remote())["inner"])
    assert large[-1] == 7 and small == 8

    captured = ray.put(9)
    assert ray.get(ray.remote(lambda: ray.get(captured)).remote()) == 9
    assert ray.get(echo.remote([captured])) == [captured]
    assert ray.get(pickle.loads(pickle.dumps(captured))) == 9


def test_a_result_outlives_its_actor(folder):
    box = Box.remote(np.ones(10**6))
    ref = box.get.remote()
    ray.wait([ref])
    ray.kill(box)
    assert ray.get(echo.remote(ref)).sum() == 10**6


def test_a_long_chain_passes_on_its_value_or_its_failure(folder):
    @ray.remote
    def increment(value):
        return value + 1

    ends = [0, None]
    for _ in range(1200):
        ends = [increment.remote(ends[0]), increment.remote(ends[1])]
    assert ray.get(ends[0]) == 1200
    raises(TypeError, ray.get, ends[1])


def test_a_task_is_not_stuck_behind_another_of_a_function_that_was_quick(folder):
    @ray.remote
    def step(role):
        if role == "wait":
            eventually((folder / "go").exists)
        elif role == "release":
            (folder / "go").touch()

    ray.get([step.remote(None) for _ in range(200)])
    ray.get([step.remote("wait"), *(step.remote(None) for _ in range(50)), step.remote("release")])


def test_no_more_tasks_run_than_there_are_cpus(folder):
    def most_at_once(cpus, count):
        @ray.remote(num_cpus=cpus)
        def meet(index):
            (running := folder / f"running-{index}").touch()
            at_once = len(list(folder.glob("running-*")))
            (folder / f"{cpus}-{index}").touch()
            eventually(lambda: len(list(folder.glob(f"{cpus}-*"))) >= count)
            running.unlink()
            return at_once

        return max(ray.get([meet.remote(index) for index in range(count + 2)]))

    assert (most_at_once(1, 2), most_at_once(0.5, 4)) == (2, 4)


def test_an_actor_holds_its_cpus_until_its_last_handle_goes(folder):
    boxes = [Box.options(num_cpus=1).remote() for _ in range(2)]
    ray.get([box.get.remote() for box in boxes])
    eventually(lambda: "CPU" not in ray.available_resources())
    ref = echo.remote(1)
    assert ray.wait([ref], timeout=0.2) == ([], [ref])
    del boxes
    assert ray.get(ref) == 1
    eventually(lambda: ray.available_resources().get("CPU") == 2)
    assert ray.get(Box.remote(5).get.remote()) == 5


def test_exceptions(folder):
    @ray.remote
    def fail(problem):
        raise problem

    @ray.remote
    def nested():
        return ray.get(fail.remote(Refusal(7)))

    error = raises(Refusal, ray.get, nested.remote())
    assert error.code == 7 and isinstance(error, errors.RayTaskError) and isinstance(error.cause, Refusal)
    assert "nested" in str(error) and "raise problem" in str(error)
    assert raises(FileNotFoundError, ray.get, ray.remote(lambda: open("/nowhere")).remote()).cause.errno == 2
    raises(TypeError, echo.remote, 1, 2)
    raises(TypeError, echo.remote, threading.Lock())
    raises(TypeError, echo, 1)
    raises(ValueError, ray.get, echo.options(num_returns=2).remote((1, 2, 3))[0])


def test_retries(folder):
    @ray.remote
    def crash(path, times):
        if (count := count_call(path)) <= times:
            os._exit(1)
        return count

    @ray.remote(max_retries=2, retry_exceptions=[KeyError])
    def fail(path, kind):
        raise kind(count_call(path))

    assert ray.get(crash.remote(folder / "a", 2)) == 3
    raises(errors.WorkerCrashedError, ray.get, crash.options(max_retries=1).remote(folder / "b", 9))
    assert (folder / "b").read_text() == "xx"
    assert raises(KeyError, ray.get, fail.remote(folder / "c", KeyError)).cause.args == (3,)
    assert raises(IndexError, ray.get, fail.remote(folder / "d", IndexError)).cause.args == (1,)


def test_max_calls(folder):
    pid = ray.remote(max_calls=1)(lambda: os.getpid())
    assert len({ray.get(pid.remote()) for _ in range(2)}) == 2
    pid = ray.remote(max_calls=4)(lambda: os.getpid())
    pids = ray.get([pid.remote() for _ in range(10)])
    assert max(map(pids.count, pids)) <= 4


def test_an_actor_takes_its_cpus_once_its_arguments_are_ready(folder):
    argument = echo.remote(echo.remote(1))
    boxes = [Box.options(num_cpus=1).remote(argument) for _ in range(2)]
    assert ray.get([box.get.remote() for box in boxes]) == [1, 1]


def test_an_actor_finishes_its_calls_after_its_last_handle_goes(folder):
    @ray.remote
    class Gate:
        def wait(self):
            (folder / "started").touch()
            eventually((folder / "go").exists)
            return "finished"

        def __ray_shutdown__(self):
            (folder / "shut down").touch()

    gate = Gate.options(name="gate").remote()
    ref = ray.get_actor("gate").wait.remote()
    eventually((folder / "started").exists)
    del gate
    assert not ray.wait([ref], timeout=0.1)[0]
    (folder / "go").touch()
    assert ray.get(ref) == "finished"
    eventually((folder / "shut down").exists)


def test_cancelling(folder):
    running = until_exists.remote(folder / "never", folder / "started")
    dependent = echo.remote(running)
    eventually((folder / "started").exists)
    ray.cancel(dependent)
    raises(errors.TaskCancelledError, ray.get, dependent)
    ray.cancel(running, force=True)
    raises((errors.TaskCancelledError, errors.WorkerCrashedError), ray.get, running)

    @ray.remote
    def parent():
        ray.get(until_exists.remote(folder / "never", folder / "child"))

    ref = parent.remote()
    eventually((folder / "child").exists)
    ray.cancel(ref)
    raises(errors.TaskCancelledError, ray.get, ref)
    eventually(lambda: ray.available_resources().get("CPU") == 2)


def test_calls_keep_their_order_behind_a_dependency(folder):
    box = Box.remote()
    box.set.remote(echo.remote(until_exists.remote(folder / "go")))
    box.set.remote("last")
    ref = box.get.remote()
    (folder / "go").touch()
    assert ray.get(ref) == "last"
    assert ray.get(list(box.pair.remote())) == [1, 2]


def test_the_ends_of_actors(folder):
    @ray.remote
    class Broken:
        def __init__(self):
            raise KeyError("in the constructor")

        def get(self):
            pass

    assert "in the constructor" in str(raises(errors.ActorDiedError, ray.get, Broken.remote().get.remote()))
    box = Box.options(max_restarts=-1).remote(1)
    before, leaving = box.get.remote(), box.leave.remote()
    assert ray.get(before) == 1
    raises(errors.RayActorError, ray.get, leaving)
    raises(errors.RayActorError, ray.get, box.get.remote())

    box = Box.options(max_restarts=1, max_task_retries=-1).remote(ray.put(np.ones(10**5)))
    first = ray.get(box.pid.remote())
    ray.kill(box, no_restart=False)
    eventually(lambda: ray.get(box.pid.remote()) != first)
    assert ray.get(box.get.remote()).sum() == 10**5
    ray.kill(box, no_restart=False)
    eventually(lambda: not is_alive(box))


def is_alive(actor):
    try:
        return ray.get(actor.__ray_ready__.remote())
    except errors.RayActorError:
        return False


def test_names(folder):
    box = Box.options(name="box").remote(1)
    raises(ValueError, Box.options(name="box").remote)
    raises(ValueError, ray.get_actor, "other")
    assert ray.get(Box.options(name="box", get_if_exists=True).remote(2).get.remote()) == 1
    assert ray.get(ray.remote(lambda: ray.get(ray.get_actor("box").get.remote())).remote()) == 1
    ray.kill(box)
    eventually(lambda: ray.get(Box.options(name="box", get_if_exists=True).remote(3).__ray_ready__.remote()))


def test_an_actor_that_a_task_makes(folder):
    box = ray.get(ray.remote(lambda: Box.remote(4)).remote())
    assert ray.get(box.get.remote()) == 4


def test_actors_with_threads_and_with_coroutines(folder):
    @ray.remote(max_concurrency=3)
    class Threaded:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            return self.barrier.wait(PATIENCE)

    @ray.remote
    class Signal:
        def __init__(self):
            self.event = asyncio.Event()

        async def wait(self, refs, after=None):
            await self.event.wait()
            return await refs[0]

        def send(self):
            self.event.set()

    threaded, signal = Threaded.remote(), Signal.remote()
    assert sorted(ray.get([threaded.meet.remote() for _ in range(6)])) == [0, 0, 1, 1, 2, 2]
    waiting, cancelled = signal.wait.remote([echo.remote(6)]), signal.wait.remote([])
    ray.cancel(cancelled)
    raises(errors.TaskCancelledError, ray.get, cancelled)
    signal.wait.remote([waiting], waiting)
    signal.send.remote()

    async def gather():
        return await asyncio.gather(waiting, echo.remote(7))

    assert asyncio.run(gather()) == [6, 7] and echo.remote(8).future().result() == 8


def test_generators(folder):
    @ray.remote
    def count():
        yield 0
        eventually((folder / "go").exists)
        yield np.ones(10**5)
        raise KeyError

    refs = count.remote()
    assert ray.get(next(refs)) == 0
    (folder / "go").touch()
    assert ray.get(next(refs)).sum() == 10**5
    raises(KeyError, ray.get, next(refs))
    assert list(refs) == []


def test_threads_of_the_driver(folder):
    box, results = Box.remote(1), []

    def work(index):
        results.append(sum(ray.get(echo.remote(index)) + ray.get(box.get.remote()) for _ in range(50)))

    threads = [threading.Thread(target=work, args=[index]) for index in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(results) == [50, 100, 150, 200]


def test_placement_groups(folder):
    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}], strategy="SPREAD")
    ray.get(group.ready())
    assert group.bundle_specs == [{"CPU": 1}] * 2

    def in_bundle(index):
        return {
            "scheduling_strategy": strategies.PlacementGroupSchedulingStrategy(group, index),
            "num_cpus": 1,
        }

    box, outside = Box.options(**in_bundle(1)).remote(1), echo.remote(2)
    assert ray.get([box.get.remote(), echo.options(**in_bundle(0)).remote(3)]) == [1, 3]
    raises(ValueError, lambda: echo.options(**in_bundle(0) | {"num_cpus": 2}).remote())
    assert ray.wait([outside], timeout=0.1) == ([], [outside])
    ray.util.remove_placement_group(group)
    assert ray.get(outside) == 2
    eventually(lambda: not is_alive(box))


def test_pools_and_queues(folder):
    pool = ray.util.ActorPool([Box.remote(1), Box.remote(1)])
    assert sorted(pool.map_unordered(lambda box, value: echo.remote(value), range(5))) == list(range(5))
    pool.submit(lambda box, value: box.get.remote(), None)
    assert pool.has_next() and pool.get_next() == 1 and not pool.has_next()

    queue = queues.Queue(maxsize=1)
    filling = ray.remote(lambda queue: [queue.put(value) for value in range(3)]).remote(queue)
    assert [queue.get() for _ in range(3)] == [0, 1, 2] and ray.get(filling)
    raises(queues.Empty, queue.get, timeout=0.01)
    queue.put_nowait(1)
    raises(queues.Full, queue.put_nowait, 2)


def test_the_environment(folder):
    read = ray.remote(lambda: (os.environ["FOR_ALL"], os.environ.get("FOR_ONE")))
    assert ray.get(read.options(runtime_env={"env_vars": {"FOR_ONE": "$b"}}).remote()) == ("a", "$b")
    assert ray.get(read.remote()) == ("a", None)
    parent = ray.remote(runtime_env={"env_vars": {"FOR_ONE": "c"}})(lambda: ray.get(read.remote()))
    assert ray.get(parent.remote()) == ("a", "c")
    nowhere = strategies.NodeAffinitySchedulingStrategy("0" * 55 + "1", soft=False)
    raises(errors.TaskUnschedulableError, ray.get, echo.options(scheduling_strategy=nowhere).remote())
    for node in ray.nodes():
        there = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        where = ray.remote(lambda: ray.get_runtime_context().get_node_id()).options(scheduling_strategy=there)
        assert node["Alive"] and ray.get(where.remote()) == node["NodeID"]


if __name__ == "__main__":
    ray.init(num_cpus=2, runtime_env={"env_vars": {"FOR_ALL": "a"}})
    for name in sys.argv[2:] or [name for name in list(globals()) if name.startswith("test_")]:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(scratch))
        print(f"{name}: {time.monotonic() - began:.1f} s", file=sys.stderr)
    print("ok")
