"""All that a job writes comes back, or else stays on its node and the job is no success."""

import resource

from clusters import Cluster
from harness import contents, probe, slow_disk, wait_until

MODEL_BYTES = 32 << 20


def test_files_come_back_whatever_their_names_and_dates(cluster, project):
    cluster.add_node("a")
    (project.folder / "start.txt").write_text("1\n")
    job = cluster.submit_script(1, "cp -p start.txt best.txt; echo 1 | tee scores.1.partial scores.partial")
    names = ["best.txt", "scores.1.partial", "scores.partial"]
    assert contents(job.finish().fetch() / "files") == dict.fromkeys(names, "1\n")


def test_what_a_training_job_writes_in_its_folder_comes_back(cluster):
    cluster.add_node("a")
    job = cluster.submit(workers=1, callbacks=[probe(hook="teardown", action="scribble")])
    assert contents(job.finish().fetch() / "files") == {"notes.txt": "scribbled\n"}


def test_files_of_one_name_from_two_nodes_both_come_back(cluster):
    cluster.add_nodes("ab")
    out = cluster.submit_script(2, "echo of rank $RANK >scores.txt").finish().fetch()
    assert contents(out / "files") == {"scores.txt": "of rank 0\n"}
    assert contents(out / "files-by-node") == {"b/scores.txt": "of rank 1\n"}


def test_a_model_comes_back_after_many_small_files(cluster):
    cluster.add_node("a")
    job = cluster.submit_script(
        1, "mkdir cache; (cd cache; seq 10001 | xargs touch); echo precious >model.pt"
    )
    files = job.finish().out / "files"
    assert (files / "model.pt").read_text() == "precious\n"
    assert len(list((files / "cache").iterdir())) == 10001


def test_a_result_that_the_scheduler_cannot_take_stays_on_the_node(project):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

    cluster = Cluster(project).start_scheduler(preexec_fn=limit)
    cluster.add_machine("a")
    job = cluster.submit_script(1, "truncate -s 20G model.pt; echo 1 >small").finish(1)
    (kept,) = cluster.work("a").rglob("model.pt")
    assert kept.stat().st_size == 20 << 30
    assert f"could not return all the job's files, and keeps them in {kept.parent}" in job.status()["error"]
    assert contents(job.out / "files") == {"small": "1\n"}
    cluster.shut_down()
    kept.unlink()


def start_returning(cluster, **settings):
    """Returns a job whose command has exited with 0, while the scheduler is held as it writes model.pt."""
    cluster.stop_scheduler()
    cluster.start_scheduler(env=slow_disk(cluster.state / "jobs"))
    node = cluster.add_machine("a")
    cluster.faults.arm("all", "large-write")
    script = f"echo ran >>{cluster.home}/runs; exec head -c {MODEL_BYTES} /dev/urandom >model.pt"
    job = cluster.submit_script(1, script, **settings)
    cluster.faults.await_holding(cluster.scheduler.process.pid)
    wait_until(lambda: list(node.processes()) == [node.process.pid], "the command has ended")
    return job


def test_results_outlive_an_agent_that_is_killed_as_it_returns_them(cluster):
    job = start_returning(cluster, recovery={"max_restarts": 1, "timeout": "2s"})
    wait_until(lambda: any(cluster.work("a").glob(f"marks/{job.id}-*")), "the agent knows that it has ended")
    cluster.nodes["a"].kill_all()
    cluster.faults.disarm("all", "large-write")
    assert "the node keeps them in its --work folder" in job.finish(1).status()["error"]

    cluster.add_machine("a")
    job.await_file("model.pt")
    assert (job.fetch() / "files/model.pt").stat().st_size == MODEL_BYTES
    assert (cluster.home / "runs").read_text() == "ran\n"


def test_a_command_that_has_ended_well_does_not_run_again_when_its_node_shuts_down(cluster):
    job = start_returning(cluster, recovery__max_restarts=1)
    cluster.nodes["a"].process.terminate()
    cluster.faults.disarm("all", "large-write")
    cluster.nodes["a"].finish()
    cluster.add_machine("b")
    assert (job.finish().out / "files/model.pt").stat().st_size == MODEL_BYTES
    assert (cluster.home / "runs").read_text() == "ran\n"
