"""A failure that stays on one node costs that node's workers. One that follows the work is the job's."""

import os
import shutil
import signal

import numpy as np
import pytest
from harness import (
    ENDLESS,
    EXACT,
    after,
    assert_same_training,
    defective,
    mounting,
    probe,
    unshared,
    wait_until,
)

ELASTIC = {"min": 2, "max": 3}
PACED = {**ENDLESS, "callbacks": [defective()], "workers": ELASTIC}


@pytest.fixture
def data(project):
    """The job's training data, at an absolute path."""
    folder = project.folder / "data"
    folder.mkdir()
    return {name: str(shutil.copy(project.folder / f"{name}.npy", folder)) for name in "xy"}


def without_data(project):
    return mounting(project.folder / "data")


def with_stale_data(project):
    stale = project.folder / "stale"
    stale.mkdir(exist_ok=True)
    np.save(stale / "x.npy", project.x + 1)
    np.save(stale / "y.npy", project.y)
    return [*without_data(project), *after(f"cp {stale}/* {project.folder}/data")]


def with_full_disk(cluster, name):
    cluster.work(name).mkdir()
    (cluster.project.folder / "large").write_bytes(bytes(2 << 20))
    return mounting(cluster.work(name), "1m")


@pytest.mark.parametrize("bad", ["a", "c", "ab"])
@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("missing", "x.npy: No such file"),
        ("stale", "have not loaded the same job"),
        ("full", "No space left"),
    ],
)
@pytest.mark.matrix
def test_a_job_starts_without_its_bad_nodes(cluster, project, data, undisturbed, bad, trouble, reason):
    names = "abcde"[: 2 * len(bad) + 1]
    for name in names:
        prefixes = {
            "missing": lambda: without_data(project),
            "stale": lambda: with_stale_data(project),
            "full": lambda name=name: with_full_disk(cluster, name),
        }
        cluster.add_machine(name, prefix=prefixes[trouble]() if name in bad else None)
    files = ["large"] if trouble == "full" else []
    job = cluster.submit(
        **EXACT, workers={"min": 2, "max": len(names)}, data__train=data, files=files
    ).finish()

    assert_same_training(job, undisturbed)
    assert set(job.column("node", "avoid")) == set(bad) and not set(job.nodes()) & set(bad)
    assert reason in job.last("avoid")["reason"]
    assert f"node {bad[0]} was avoided: rank" in cluster.troupe("status", job.id).stdout


def test_a_job_of_fixed_size_moves_to_a_node_that_has_its_data(cluster, project, data):
    cluster.add_machine("a", 2, prefix=without_data(project))
    cluster.add_machine("b", 3)
    job = cluster.submit(data__train=data, backend="shm", recovery__max_restarts=0).finish()
    assert job.column("node", "avoid") == ["a"] and job.nodes() == "bb"


def test_two_nodes_that_disagree_about_the_data_fail_the_job(cluster, project, data):
    cluster.add_machine("a", prefix=with_stale_data(project))
    cluster.add_machine("b")
    job = cluster.submit(workers={"min": 1, "max": 2}, data__train=data).finish(1)
    assert "have not loaded the same job: data.train" in job.status()["error"] and not job.events("step")


def test_a_file_that_no_node_has_fails_the_job(cluster):
    cluster.add_machines("abcdef")
    job = cluster.submit(workers=1, data__train={"x": "/absent/x.npy", "y": "/absent/y.npy"}).finish(1)
    assert "/absent/x.npy: No such file" in job.status()["error"] and len(job.events("avoid")) == 1


@pytest.mark.parametrize("prefix", [without_data, with_stale_data])
def test_bad_newcomers_do_not_harm_the_group(cluster, project, data, prefix):
    cluster.add_machine("a", 2)
    job = cluster.submit(**PACED, data__train=data, recovery__max_restarts=0).trains_on("aa")
    pids = job.workers()
    for name in "bc":
        cluster.add_machine(name, prefix=prefix(project))
        job.await_avoiding(name)
    cluster.add_machine("d")
    assert job.trains_on("aad").workers()[:2] == pids
    job.stop_with_no_step_lost()


def test_a_device_error_costs_one_worker_until_its_node_is_cleared(cluster):
    cluster.add_machines("abc")
    job = cluster.submit(**PACED, recovery__timeout="5m").trains_on("abc")
    for name, others in ("a", "bc"), ("b", "ac"):  # the same error again is no fault of the job's
        cluster.set_defect(name, "device")
        job.trains_on(others)
        assert f"ECC error encountered (on node {name})" in job.last("membership")["reason"]
        assert f"node {name}: avoided by job {job.id} for " in cluster.troupe("nodes").stdout
        assert "ECC error" in cluster.node_info(name)["reason"]

        cluster.set_defect(name, None)
        cluster.troupe("clear", name)
        job.trains_on("abc")
        assert "reason" not in cluster.node_info(name)
    job.stop_with_no_step_lost()
    assert "there is no node 'z'" in cluster.troupe("clear", "z", status=1).stderr


@pytest.mark.parametrize(("rank", "hook"), [(-1, "on_train_batch_start"), (0, "on_train_epoch_end")])
def test_an_error_that_follows_the_work_is_the_jobs(cluster, rank, hook):
    cluster.add_machines("abcde")
    fails = probe(hook=hook, rank=rank, step=3, action="fail")
    job = cluster.submit(**ENDLESS, workers={"min": 1, "max": 3}, callbacks=[fails]).finish(1)
    assert f"callback probe: hook {hook}: as asked" in job.status()["error"]
    assert 1 <= len(job.events("avoid")) <= 2


def test_two_nodes_that_fail_at_once_are_both_left_out(cluster):
    cluster.add_machines("abcde")
    cluster.faults.hold(15)
    job = cluster.submit(**{**PACED, "workers": {"min": 2, "max": 5}}, recovery__mirrors=2)
    cluster.faults.await_held(job, 15)
    for name in "bd":
        cluster.set_defect(name, "device")
    cluster.faults.release(15)
    job.trains_on("ace").stop_with_no_step_lost()


def test_an_error_after_the_last_step_is_not_passed_over(cluster):
    cluster.add_machines("abcd")
    job = cluster.submit(workers=ELASTIC, callbacks=[probe(hook="on_train_end", rank=0, action="fail")])
    assert "hook on_train_end: as asked" in job.finish(1).status()["error"] and len(job.events("avoid")) == 1


def test_an_error_on_a_node_that_the_job_cannot_do_without_fails_it_and_names_the_node(cluster):
    cluster.add_machines("ab")
    job = cluster.submit(**{**PACED, "workers": 2}).trains_on("ab")
    cluster.set_defect("b", "missing")
    assert job.finish(1).status()["error"].endswith("No such file or directory (on node b)")


def test_a_node_whose_workers_keep_crashing_is_avoided_for_longer_each_time(cluster):
    cluster.add_machine("a", 2)
    job = cluster.submit(**PACED, recovery__max_restarts=0).trains_on("aa")
    cluster.set_defect("b", "crash")
    cluster.add_machine("b")
    job.await_avoiding("b", times=3)
    assert job.column("seconds", "avoid") == [1, 2, 4] and job.status()["restarts"] == 5
    assert "was killed by signal 9" in cluster.node_info("b")["reason"]
    job.stop_with_no_step_lost()


def test_a_checkpoint_that_one_node_cannot_write_goes_by_way_of_the_scheduler(cluster, project, undisturbed):
    folder = project.folder / "shared"
    folder.mkdir()
    cluster.add_machine("a")
    cluster.add_machine("b", prefix=unshared(f"mount -o bind,ro {folder} {folder}"))
    job = cluster.submit(**EXACT, checkpoint__dir=str(folder)).finish()
    assert_same_training(job, undisturbed)
    assert job.column("step", "checkpoint") == [4, 8, 12]
    assert "Read-only file system; the checkpoint goes by way of" in job.log(job.nodes().index("b"))


# Commands

LACKS_FILE = '[ ! -e "$TROUPE_TEST_MACHINE/defect" ] || exit 3; until [ -e {} ]; do sleep 0.02; done'


def test_a_command_that_cannot_start_on_one_node_runs_on_another(cluster):
    cluster.add_machine("a", prefix=with_full_disk(cluster, "a"))
    cluster.add_machine("b", 2)
    job = cluster.submit_script(1, "echo ran").finish()
    assert job.column("node", "avoid") == ["a"] and job.log(0).count("ran\n") == 1


def test_an_elastic_command_goes_on_without_the_node_where_it_fails(cluster):
    cluster.set_defect("b", "missing")
    cluster.add_machines("abc")
    job = cluster.submit_script("2:3", LACKS_FILE.format(cluster.home / "done"))
    assert "exited with status 3" in job.await_avoiding("b")["reason"]
    (cluster.home / "done").touch()
    job.finish()


def test_an_elastic_command_finds_the_bad_node_though_another_rank_exits_first(cluster):
    cluster.add_machines("abc")
    cluster.set_defect("c", "missing")
    broken = f"{cluster.home}/broken-$TORCHELASTIC_RESTART_COUNT"
    script = f"""
        [ ! -e "$TROUPE_TEST_MACHINE/defect" ] || {{ touch {broken}; exec sleep 600; }}
        until [ -e {broken} ] || [ -e {cluster.home}/done ]; do sleep 0.02; done; [ ! -e {broken} ]
    """
    job = cluster.submit_script("2:3", script)
    assert "perhaps because of a rank here" in job.await_avoiding("c")["reason"]
    (cluster.home / "done").touch()
    job.finish()


@pytest.mark.parametrize(("restarts", "avoided"), [(3, []), (0, ["a"])])
def test_a_killed_rank_uses_restarts_first_and_is_not_blamed_on_a_new_node(cluster, restarts, avoided):
    cluster.add_machines("ab")
    job = cluster.submit_script("2:3", "exec sleep 600", recovery__max_restarts=restarts)

    def running(count):
        workers = job.status()["workers"]
        return [w["state"] for w in workers] == ["running"] * count and {w["node"]: w["pid"] for w in workers}

    job.until(lambda: running(2), "it runs")
    cluster.add_machine("c")
    pid = job.until(lambda: running(3), "it has grown")["a"]
    os.kill(pid, signal.SIGKILL)
    job.until(lambda: pid not in job.pids() and running(3 - len(avoided)), "it runs again")
    assert job.column("node", "avoid") == avoided


def test_a_commands_last_restart_is_on_another_node(cluster):
    cluster.set_defect("a", "missing")
    cluster.add_machine("a")
    cluster.add_machine("b", 2)
    job = cluster.submit_script(1, LACKS_FILE.format("/"), recovery__max_restarts=2).finish()
    assert job.status()["restarts"] == 2 and job.column("node", "avoid") == ["a"]


def test_a_command_of_fixed_size_is_not_run_again_unasked(cluster):
    cluster.add_machines("ab")
    job = cluster.submit_script(1, f"echo ran >>{cluster.home}/runs; exit 3").finish(1)
    assert (cluster.home / "runs").read_text() == "ran\n" and job.status()["exit_code"] == 3


def test_a_node_on_which_job_after_job_fails_is_avoided_by_all(cluster):
    cluster.set_defect("a", "missing")
    cluster.add_machine("a")
    cluster.add_machine("b", 2)
    script = LACKS_FILE.format("/")
    for _ in range(3):
        cluster.submit_script(1, script).finish(1)
    assert cluster.node_info("a")["state"] == "avoided"
    assert "3 jobs in a row have failed here" in cluster.node_info("a")["reason"]
    wait_until(lambda: "node a is avoided for 30s" in cluster.scheduler.stderr, "the log says so")
    cluster.submit_script(1, script).finish()

    cluster.troupe("clear", "a")
    cluster.submit_script(1, script).finish(1)
