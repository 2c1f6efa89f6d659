"""Programs that attach to a submitted job."""

import pytest
import yaml
from harness import until_exists, wait_until
from programs import EXACT, OWN_PROGRAM, STEPS, await_event, description, sizes, under_shell


@pytest.fixture
def submit(cluster, program):
    cluster.add_machine("a", 2)
    cluster.add_machine("b", 1)
    yield lambda count, *flags, **keywords: cluster.submit_command(
        count, under_shell(program.command(**EXACT, **keywords)), *flags
    )
    for hold in program.control.glob("hold-*"):
        hold.unlink()


def test_a_job_shrinks_and_grows_and_returns_its_files(cluster, program, submit, undisturbed_result):
    program.hold("step2", "step4")
    job = submit("1:3")
    first = program.await_at("step2", 0, 1, 2)
    assert job.status()["kind"] == "training"

    cluster.troupe("scale", job.id, 2)
    program.await_at("regrouping", 0, 1, 2)
    program.release("step2")
    program.await_at("exit", 2)
    program.await_at("step4", 0, 1)

    program.forget("regrouping")
    cluster.troupe("scale", job.id, 3)
    program.await_at("regrouping", 0, 1)
    program.release("step4")
    status = job.finish().status()

    assert sizes(job) == [3, 2, 3] and job.workers()[:2] == first[:2] and job.column("step") == STEPS
    assert (status["restarts"], status["exit_code"]) == (0, 0) and "worker 0: " in job.log(0)
    assert (job.fetch() / "files/result").read_bytes() == undisturbed_result


def test_a_job_outlives_its_scheduler(cluster, program, submit, undisturbed_result):
    """Worker 2 attaches to the second scheduler, with a token from the first. A third sees the end."""
    program.hold("start-2", "exit-0")
    job = submit(3)
    wait_until(lambda: job.status()["kind"] == "training", "a program has attached")
    program.await_at("start", 2)
    cluster.kill_scheduler()
    program.release("start-2")
    cluster.start_scheduler()

    program.await_at("exit", 0, 1, 2)
    cluster.kill_scheduler()
    cluster.start_scheduler()
    program.release("exit-0")
    assert job.finish().status()["restarts"] == 0 and sizes(job) == [3] and job.column("step") == STEPS
    assert (job.out / "files/result").read_bytes() == undisturbed_result


def test_a_job_that_loses_every_worker_goes_on_and_another_resumes_it(program, submit, undisturbed_result):
    program.hold("step5")
    job = submit(3)
    await_event(job, "checkpoint", 3)
    program.kill_at("step5", 0, 1, 2)
    program.release("step5")
    assert job.finish().column("step", "rollback") == [3]
    assert (job.out / "files/result").read_bytes() == undisturbed_result

    assert submit(2, "--resume", job.fetch()).finish().column("step") == [7, 8]

    folder = program.control / "checkpoints"
    resumed = submit(1, "--resume", job.id, checkpoint={"dir": str(folder)}).finish()
    assert resumed.column("step") == [7, 8] and description(resumed)["checkpoint"]["dir"] == str(folder)
    assert (resumed.fetch() / "files/result").read_bytes() == undisturbed_result


def test_a_job_that_is_preempted_has_not_failed(cluster, program, submit, undisturbed_result):
    program.hold("step5")
    job = submit(3)
    program.await_at("step5", 0, 1, 2)
    urgent = cluster.submit_command(3, ["true"], priority=1)
    program.await_at("stopping", 0, 1, 2)
    program.release("step5")
    urgent.finish()
    assert job.finish().status()["restarts"] == 0 and program.reached("end") == [3, 4, 5]
    assert (job.out / "files/result").read_bytes() == undisturbed_result


def test_a_program_may_not_put_checkpoints_among_other_jobs(cluster, submit):
    job = submit(1, checkpoint={"dir": str(cluster.state / "jobs/9/checkpoints")}).finish(1)
    assert "outside the scheduler's --state" in job.status()["error"]


def test_a_jobs_token_opens_nothing_else_and_ends_with_it(cluster, program, submit):
    ticket, done = program.control / "ticket", program.control / "done"
    job = cluster.submit_script(
        1, f'echo "$TROUPE_WORKER" >{ticket}.new; mv {ticket}.new {ticket}; ' + until_exists(done)
    )
    program.hold("start")
    other = submit(1)
    wait_until(ticket.exists, "the ticket is written")
    version, _, *rest = ticket.read_text().strip().split(" ")
    token, cluster_token = rest[4], yaml.safe_load(cluster.file.read_text())["token"]
    assert token != cluster_token

    file = program.control / "cluster.yaml"
    file.write_text(cluster.file.read_text().replace(cluster_token, token))
    file.chmod(0o600)
    env = {"TROUPE_CLUSTER": str(file)}
    for request in (["jobs"], ["cancel", job.id], ["fetch", other.id, "--out", "taken"]):
        assert "a job's own token does not open this" in cluster.troupe(*request, env=env, status=1).stderr

    others = {"TROUPE_WORKER": " ".join([version, other.id, *rest])}
    attach = program.project.command(program.project.folder, program=[OWN_PROGRAM], env=others)
    assert "a job's own token does not open this" in attach.finish(1).stderr

    done.touch()
    job.finish()
    assert "token is missing or wrong" in cluster.troupe("jobs", env=env, status=1).stderr
