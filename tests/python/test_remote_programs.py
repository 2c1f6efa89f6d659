"""Whole programs of actors and tasks, on their own clusters and on shared ones, and what their ends leave."""

import signal

import pytest
from clusters import Cluster
from harness import ROOT, wait_until
from remote_cases import PROGRAMS, await_idle, await_output, start_program, start_python, stores_of


@pytest.fixture
def two_hosts(project, network):
    """A node in each of two namespaces. The scheduler and the program are beside the first."""
    cluster = Cluster(project)
    cluster.prefix = network.add_host("a")
    cluster.start_scheduler("--listen", f"{network.address('a')}:0")
    cluster.add_node("a", 1)
    cluster.add_node("b", 1, prefix=network.add_host("b"))
    yield cluster
    cluster.shut_down()


@pytest.mark.parametrize("name", ["ray_core.py", "ray_patterns.py"])
def test_a_ray_program_passes_on_one_node(project, name):
    assert start_python(project, PROGRAMS / name, "troupe").finish().stdout == "ok\n"
    assert not list((project.folder / "tmp").iterdir())


@pytest.mark.parametrize("name", ["ray_core.py", pytest.param("ray_patterns.py", marks=pytest.mark.slow)])
def test_a_ray_program_passes_across_two_namespaces(two_hosts, name):
    assert start_python(two_hosts, PROGRAMS / name, "troupe").finish().stdout == "ok\n"
    await_idle(two_hosts)


def test_the_example_of_batch_inference(project):
    run = start_python(project, ROOT / "examples/actors/batch_inference.py", "--rows", 2000).finish()
    assert "2000 rows" in run.stdout and "the same as in one process: True" in run.stdout


BUSY = """
    import numpy as np

    @troupe.remote
    class Holder:
        def __init__(self, array):
            self.array = array
            print("to stdout"), print("to stderr", file=sys.stderr), os.system("echo from a child")

    @troupe.remote
    def nested(depth, array):
        if depth:
            troupe.get(nested.remote(depth - 1, array + 1))
        Path("started").touch()
        os.system("sleep 600")

    troupe.init(num_cpus=2)
    holder, ref = Holder.remote(troupe.put(np.ones(10**6))), nested.remote(1, np.ones(10**6))
    troupe.get(holder.__ray_ready__.remote())
    until("started")
    print("busy", flush=True)
    until("end")
"""


@pytest.mark.parametrize("end", ["return", signal.SIGKILL])
def test_a_programs_own_cluster_ends_with_it(project, end):
    run = start_program(project, BUSY)
    await_output(run, "busy")
    assert len(stores_of(run)) > 1
    if end == "return":
        (project.folder / "end").touch()
        run.finish()
        assert (
            sorted(run.stdout.splitlines()) == ["busy", "from a child", "to stdout"]
            and run.stderr == "to stderr\n"
        )
    else:
        run.process.send_signal(end)
        wait_until(
            lambda: run.process.poll() is not None and not run.processes(), "all its processes are gone"
        )
    assert not list((project.folder / "tmp").iterdir())


def test_a_killed_program_leaves_only_its_detached_actors(cluster):
    node = cluster.add_node("a", 2)
    service = """
    @troupe.remote(lifetime="detached", name="service", max_restarts=1, max_task_retries=1)
    class Service:
        def __init__(self, base):
            self.base = base

        def add(self, value):
            return troupe.get(troupe.remote(lambda base: base + value).remote(self.base))
    """
    run = start_program(cluster, service + "Service.remote(10)\n    troupe.shutdown()" + BUSY)
    await_output(run, "busy")
    assert stores_of(node)
    run.kill_all()
    wait_until(
        lambda: [each["name"] for each in cluster.json("actors", "--state=running")] == ["service"],
        "it is alone",
    )
    assert len(stores_of(node)) == 1  # the detached actor's own

    later = """
    actor = troupe.get_actor("service")
    troupe.kill(actor, no_restart=False)
    print(troupe.get(actor.add.remote(1)))
    troupe.kill(actor)
    """
    assert start_program(cluster, later).finish().stdout == "11\n"
    await_idle(cluster)


def test_a_value_moves_between_nodes_once_and_is_lost_with_its_node(two_hosts):
    run = start_program(
        two_hosts,
        """
        import numpy as np
        from troupe.exceptions import ActorDiedError, ObjectLostError

        @troupe.remote(num_cpus=0)
        def place(array):
            (line,) = (each for each in open("/proc/self/maps") if "troupe-store" in each and "rw-p" in each)
            return int(array.sum()), line.split()[2:5]

        @troupe.remote
        def outlast(first):
            if troupe.get_runtime_context().get_node_id() == first:
                Path("started").touch()
                time.sleep(600)
            return "retried"

        make = troupe.remote(lambda: np.arange(10**6), num_cpus=0, **on("b"))
        copied, lost = make.remote(), make.remote()
        places = [troupe.get(place.options(**on(node)).remote(copied)) for node in "aab"]
        assert places[0] == places[1] != places[2] and places[0][0] == places[2][0] == 499999500000, places

        blocker = troupe.remote(dict, num_cpus=1, **on("a")).remote()
        actor = troupe.remote(dict, **on("b")).remote()
        troupe.get([each.__ray_ready__.remote() for each in (blocker, actor)])
        running = outlast.remote("b")
        troupe.wait([lost])
        until("started")
        del blocker
        print("ready", flush=True)

        assert troupe.get(running) == "retried"
        assert "lost with its store, on node b" in raised(ObjectLostError, lost)
        raised(ObjectLostError, place.remote(lost))
        assert "node b" in raised(ActorDiedError, actor.__ray_ready__.remote())
        assert [node["Alive"] for node in troupe.nodes()] == [True, False]
        """,
    )
    await_output(run, "ready")
    assert stores_of(two_hosts.nodes["b"])
    two_hosts.nodes["b"].process.kill()
    run.finish()
    await_idle(two_hosts)


def test_calls_go_on_while_the_scheduler_is_down_and_tasks_after_it_is_back(cluster):
    cluster.add_node("a", 1)
    run = start_program(
        cluster,
        """
        @troupe.remote
        def parent():
            return troupe.get(troupe.remote(lambda: print("waiting") or until("back")).remote())

        actor, waiting = troupe.remote(dict).remote(), parent.remote()
        troupe.get(actor.__ray_ready__.remote())
        print("connected", flush=True)
        until("down")
        print("answered", troupe.get(actor.__ray_ready__.remote()), flush=True)
        troupe.get([waiting, troupe.remote(lambda: print("later")).remote()])
        """,
    )
    for text in ("connected", "waiting"):
        await_output(run, text)
    cluster.kill_scheduler()
    (cluster.project.folder / "down").touch()
    await_output(run, "answered True")
    cluster.start_scheduler()
    (cluster.project.folder / "back").touch()
    assert run.finish().stdout.count("waiting") == 1 and "later" in run.stdout


def test_a_working_dir_is_uploaded_and_a_node_that_cannot_start_workers_is_named(cluster):
    node = cluster.add_node("a", 1)
    cluster.add_node("broken", 1, "--label=python=none", env={"TROUPE_PYTHON": "/nowhere/python"})
    (code := cluster.project.folder / "code").mkdir()
    (code / "helper.py").write_text("VALUE = 42")
    run = start_program(
        cluster,
        """
        troupe.init(runtime_env={"working_dir": "code"})
        print(troupe.get(troupe.remote(lambda: __import__("helper").__file__, **on("a")).remote()))
        misplaced = troupe.remote(print, label_selector={"python": "none"})
        print(raised(troupe.exceptions.TaskUnschedulableError, misplaced.remote()))
        """,
    ).finish()
    path, error = run.stdout.splitlines()
    assert path.startswith(str(cluster.home)) and node.process.poll() is None
    assert "did not start" in error and "status 127" in error and "/nowhere/python" in run.stderr


@pytest.mark.parametrize("tasks", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_many_tasks_leave_memory_flat(project, tasks):
    """The benchmark `tasks` has the sizes."""
    run = start_python(project, ROOT / "tests/bench/many_tasks.py", tasks).finish()
    growth = dict(line.split() for line in run.stdout.splitlines())
    assert set(growth) >= {"driver_objects", "worker_objects", "scheduler_jobs", "store_bytes"}
    assert int(growth["driver_objects"]) < 2000 > int(growth["worker_objects"]), growth
    assert int(growth["scheduler_jobs"]) < 30 and int(growth["store_bytes"]) < 16 << 20, growth


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_random_kills_of_workers_change_no_result_and_leave_no_value(project, cluster, is_shared):
    cluster.add_nodes("ab", 2)
    run = start_program(
        cluster if is_shared else project,
        """
        import random, threading
        import numpy as np
        from troupe._remote import current

        @troupe.remote(max_retries=-1)
        def tree(depth, array):
            Path(f"pid-{os.getpid()}").touch()
            if depth == 0:
                return array + 1
            return sum(troupe.get([tree.remote(depth - 1, array) for _ in range(2)]))

        quick = troupe.remote(lambda value: value + 1, max_retries=-1)

        def kill_workers():
            while not is_done.wait(random.uniform(0, 0.8)):
                if paths := list(Path().glob("pid-*")):
                    (path := random.choice(paths)).unlink()
                    os.system(f"grep -qs _remote /proc/{path.name[4:]}/cmdline && kill -9 {path.name[4:]}")

        troupe.init(num_cpus=3)
        is_done = threading.Event()
        threading.Thread(target=kill_workers, daemon=True).start()
        for round in range(30):
            trees = [tree.remote(2, np.full(size, round)) for size in (1, 50_000)]
            sums = [quick.remote(quick.remote(each)) for each in range(2000)]
            assert troupe.get(sums) == list(range(2, 2002))
            assert all((array == 4 * (round + 1)).all() for array in troupe.get(trees))
        is_done.set()

        del trees
        shared = current.runtime.references.shared
        while shared or troupe.available_resources() != troupe.cluster_resources():
            time.sleep(0.01)
        """,
    )
    assert "killed by signal 9" in run.finish().stderr
    await_idle(cluster)


@pytest.mark.slow
def test_a_suspended_program_keeps_its_own_cluster(project):
    text = """
    def call():
        return troupe.get([actor.__ray_ready__.remote(), troupe.remote(troupe.get).remote([troupe.put(1)])])

    actor = troupe.remote(dict).remote()
    call()
    os.system(f"kill -STOP {os.getpid()}; sleep 40; kill -CONT {os.getpid()}")  # past gRPC's keepalive
    time.sleep(2)  # in which a lost lease would end the actor
    print(call())
    """
    assert start_program(project, text).finish().stdout == "[True, [1]]\n"


def test_an_owners_tasks_keep_to_its_limit_and_leave_a_drained_node(cluster):
    cluster.add_node("a", 2, "--no-isolation")
    ann = cluster.add_owner("ann")
    cluster.troupe("owner", "ann", "cpus=1")
    run = start_program(
        ann,
        """
        @troupe.remote
        def alone():
            Path("running").mkdir()
            time.sleep(0.05)
            Path("running").rmdir()

        @troupe.remote(max_restarts=1, max_task_retries=-1)
        class Where:
            def node(self):
                return node_id(), bytes(1 << 20)

        def node_id():
            return troupe.get_runtime_context().get_node_id()

        troupe.get([alone.remote() for _ in range(6)])
        print(raised(troupe.exceptions.TaskUnschedulableError, alone.options(num_cpus=2).remote()))
        where = Where.remote()
        troupe.get(where.__ray_ready__.remote())
        print("started", flush=True)
        while troupe.get(troupe.remote(node_id).remote()) != "b":
            time.sleep(0.01)
        print("still on", troupe.get(where.node.remote())[0], flush=True)
        until("left")
        print("then on", troupe.get(where.node.remote())[0])
        """,
    )
    await_output(run, "started")
    cluster.add_node("b", 1, "--no-isolation")
    cluster.troupe("drain", "a")
    await_output(run, "still on a")
    cluster.nodes["a"].process.terminate()
    cluster.nodes["a"].finish()
    (cluster.project.folder / "left").touch()
    assert "it needs 2 CPUs, and ann may hold 1" in run.finish().stdout and "then on b" in run.stdout
