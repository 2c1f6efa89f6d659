"""`srun troupe run`, with the variables that srun sets, and a stand-in for scontrol.

tests/slurm has the same under a real Slurm.
"""

import json
import os
import signal

import pytest
from harness import (
    ENDLESS,
    EXACT,
    Results,
    as_flags,
    assert_same_training,
    kill_together,
    parent_of,
    until_exists,
    wait_until,
)
from programs import STEPS, under_shell

QUICK = {"recovery__timeout": "1s"}


class Step(Results):
    """The tasks of one srun."""

    def __init__(self, tasks, out):
        self.tasks, self.out = tasks, out

    @property
    def stderr(self):
        return self.tasks[0].stderr

    def finish(self, status=0):
        """Only the first task tells how the run went, so that srun's status is that one's."""
        self.tasks[0].finish(status)
        for task in self.tasks[1:]:
            assert task.process.poll() == -signal.SIGKILL or task.finish().stderr == ""
        assert not list(self.out.parent.rglob(".slurm-*"))
        return self

    def signal_all(self, number):
        for task in self.tasks:
            task.signal_all(number)

    def kill_all(self):
        kill_together(pid for task in self.tasks for pid in task.processes())
        for task in self.tasks:
            task.kill_all()
            wait_until(lambda task=task: not task.processes(), "the task's processes have gone")

    def nodes(self):
        return [worker["node"] for worker in self.last("membership")["workers"]]


class SlurmJob:
    def __init__(self, project, faults):
        self.project, self.faults, self.id, self.restarts, self.steps = project, faults, 7, 0, 0
        self.requests, self.variables = project.folder / "requests", {}
        scontrol = project.folder / "bin/scontrol"
        scontrol.parent.mkdir()
        scontrol.write_text(f'#!/bin/sh\necho "$@" >>{self.requests}\n')
        scontrol.chmod(0o755)

    def srun(self, *arguments, nodes=2, tasks=None, cpus=2, out="runs/small-1", **settings):
        self.steps += 1
        started = []
        for task in range(tasks or nodes):
            variables = {
                "JOB_ID": self.id,
                "RESTART_COUNT": self.restarts,
                "STEP_ID": self.steps,
                "STEP_NUM_NODES": nodes,
                "STEP_NUM_TASKS": tasks or nodes,
                "PROCID": task,
                "CPUS_ON_NODE": cpus,
                "LAUNCH_NODE_IPADDR": "127.0.0.1",
            }
            env = {f"SLURM_{name}": str(value) for name, value in (variables | self.variables).items()}
            env |= {"SLURMD_NODENAME": f"n{task}", "PATH": f"{self.project.folder}/bin:{os.environ['PATH']}"}
            options = self.faults.options | {"env": self.faults.options["env"] | env}
            started.append(self.project.command("run", *as_flags(settings), *arguments, **options))
        return Step(started, self.project.folder / out)

    def take_requests(self):
        """Whether troupe has asked to be requeued."""
        asked = self.requests.exists() and set(self.requests.read_text().splitlines())
        self.requests.unlink(missing_ok=True)
        assert asked in (False, {f"requeue {self.id}"})
        return bool(asked)

    def requeue(self):
        self.restarts += 1
        return self

    def interrupt_at(self, step, number, *arguments, **settings):
        self.faults.hold(step)
        run = self.srun(*arguments, **settings)
        self.faults.await_held(run, step)
        run.signal_all(number)
        wait_until(lambda: "waiting for the last checkpoint" in run.stderr, "the job is cancelled")
        self.faults.release(step)
        return run.finish(130)


@pytest.fixture
def slurm(project, faults):
    return SlurmJob(project, faults)


@pytest.fixture
def reference(project):
    return project.train(callbacks=["csv_logger"], **EXACT)


def test_the_workers_spread_over_the_nodes(slurm, reference):
    run = slurm.srun("job.yaml", nodes=3, workers=3, **EXACT).finish()
    assert sorted(run.nodes()) == ["n0", "n1", "n2"] and "results in runs/small-1" in run.tasks[0].stdout
    assert_same_training(run, reference)
    assert not slurm.take_requests()


def test_a_command_runs_in_our_folder_and_task_0_shows_all_its_output(slurm):
    script = "echo rank-$RANK-of-$WORLD_SIZE $SLURMD_NODENAME; touch made-$RANK"
    run = slurm.srun("-n", 2, "--", "sh", "-c", script).finish()
    assert sorted(run.tasks[0].stdout.split()) == ["n0", "n1", "rank-0-of-2", "rank-1-of-2"]
    assert (slurm.project.folder / "made-1").exists()


@pytest.mark.parametrize(
    ("number", "nodes", "settings"),
    [(signal.SIGURG, 2, {}), (signal.SIGTERM, 2, {"checkpoint__dir": "saved"}), (signal.SIGUSR1, 1, {})],
    ids=["warned", "preempted", "alone"],
)
def test_a_requeued_job_goes_on_in_its_folder_and_loses_no_step(slurm, reference, number, nodes, settings):
    job = {"nodes": nodes, "callbacks": ["csv_logger"], **EXACT, **settings}
    slurm.interrupt_at(6, number, "job.yaml", **job)
    assert slurm.take_requests() == (number != signal.SIGTERM)

    run = slurm.requeue().srun("job.yaml", **job).finish()
    assert_same_training(run, reference)
    assert run.column("step") == list(range(1, 13)) and run.events("rollback") == []
    assert run.column("state", "end") == ["succeeded"] and "epoch 0 " not in run.stderr
    assert (run.out / "metrics.csv").read_text() == (reference.out / "metrics.csv").read_text()


@pytest.mark.parametrize("number", [signal.SIGURG, signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
def test_a_program_goes_on_even_if_the_signal_kills_its_shell(slurm, program, undisturbed_result, number):
    arguments = ["-n", 2, "--out", "out", "--", *under_shell(program.command(trainer={"exact": True}))]
    program.hold("step4")
    run = slurm.srun(*arguments, out="out")
    program.await_at("step4", 0, 1)
    run.signal_all(number)
    wait_until(lambda: "waiting for the last checkpoint" in run.stderr, "the job is cancelled")
    program.release("step4")
    assert run.finish(130).column("step") == STEPS[:4] and program.reached("exit") == [0, 1]
    assert slurm.take_requests() == (number != signal.SIGTERM)

    run = slurm.requeue().srun(*arguments, out="out").finish()
    assert run.column("step")[-4:] == STEPS[-4:] and run.column("step").count(1) == 1
    assert program.result() == undisturbed_result
    assert run.tasks[0].stdout.count("device cpu") == 2  # and not the first start's again


@pytest.mark.parametrize("number", [signal.SIGURG, signal.SIGUSR1, signal.SIGTERM], ids=lambda n: n.name)
def test_a_command_that_saves_and_exits_at_the_signal_has_not_finished(slurm, number):
    script = "test -e saved-$RANK && exit; trap 'touch saved-$RANK; exit 0' TERM USR1; echo $$; "
    script += until_exists("never")
    run = slurm.srun("-n", 2, "--", "sh", "-c", script, out="runs/sh-1")
    wait_until(lambda: run.tasks[0].stdout.count("\n") == 2, "both ranks run")
    shells = list(map(int, run.tasks[0].stdout.split()))
    supervisors = list(map(parent_of, shells))
    assert set(supervisors) <= {pid for task in run.tasks for pid in task.processes()}
    for pid in supervisors + shells:
        os.kill(pid, number)
    wait_until(lambda: number == signal.SIGURG or not any(map(parent_of, shells)), "they end before the rest")
    run.signal_all(number)
    run.finish(130)
    assert len(list(slurm.project.folder.glob("saved-*"))) == 2

    run = slurm.requeue().srun("-n", 2, "--", "sh", "-c", script, out="runs/sh-1").finish()
    assert "runs/sh-1 goes on" in run.stderr


def test_one_task_of_an_array_does_not_requeue_the_others(slurm):
    slurm.variables = {"ARRAY_JOB_ID": slurm.id, "ARRAY_TASK_ID": 3}
    slurm.interrupt_at(3, signal.SIGURG, "job.yaml")
    assert slurm.requests.read_text() == f"requeue {slurm.id}_3\n"


def test_a_job_that_was_killed_goes_back_to_its_checkpoint(slurm, reference, faults):
    faults.hold(7)
    run = slurm.srun("job.yaml", **EXACT)
    faults.await_held(run, 7)
    wait_until(lambda: run.events("checkpoint"), "the first epoch's checkpoint is complete")
    run.kill_all()
    faults.release(7)

    run = slurm.requeue().srun("job.yaml", **EXACT).finish()
    assert run.column("step", "rollback") == [4]
    assert_same_training(run, reference)


def test_an_elastic_job_goes_on_without_a_lost_node(slurm, reference, faults):
    faults.hold(6)
    run = slurm.srun("job.yaml", workers={"min": 2, "max": 4}, **EXACT)
    faults.await_held(run, 6)
    kill_together(run.tasks[1].processes())
    faults.release(6)

    assert_same_training(run.finish(), reference)
    assert run.nodes() == ["n0", "n0"] and run.events("rollback") == [] and not slurm.take_requests()


def test_a_node_that_alone_gets_sigterm_hands_its_shards_over(slurm):
    run = slurm.srun("job.yaml", workers={"min": 2, "max": 4}, recovery__mirrors=0, **ENDLESS)
    wait_until(lambda: run.last("step"), "the first step")
    run.tasks[1].process.terminate()
    run.tasks[1].finish()
    wait_until(lambda: run.nodes() == ["n0", "n0"], "the job has shrunk")

    run.tasks[0].process.terminate()
    assert run.finish(130).events("rollback") == []


def test_a_job_that_has_too_few_nodes_left_is_requeued(slurm, reference, faults):
    faults.hold(6)
    job = {"cpus": 1, **EXACT, **QUICK}
    run = slurm.srun("job.yaml", **job)
    faults.await_held(run, 6)
    kill_together(run.tasks[1].processes())
    assert "there are too few nodes" in run.finish(1).stderr and slurm.take_requests()

    faults.release(6)
    assert_same_training(slurm.requeue().srun("job.yaml", **job).finish(), reference)


def test_another_node_requeues_the_job_if_the_first_task_dies(slurm, faults):
    faults.hold(2)
    run = slurm.srun("job.yaml")
    faults.await_held(run, 2)
    kill_together(run.tasks[0].processes())
    assert "has lost its scheduler" in run.tasks[1].finish(1).stderr and slurm.take_requests()


def test_each_line_of_a_script_finds_its_own_run(slurm):
    def run(word, status):
        script = f"echo {word} >>ran; test -e {word}"
        return slurm.srun("-n", 1, "--", "sh", "-c", script).finish(status).stderr

    run("job.yaml", 0), run("job.yaml", 0), run("later", 1)
    slurm.requeue()
    (slurm.project.folder / "later").touch()
    assert "runs/sh-1 has already succeeded" in run("job.yaml", 0)
    assert "runs/sh-2 has already succeeded" in run("job.yaml", 0)
    assert "runs/sh-3 goes on" in run("later", 0)
    assert (slurm.project.folder / "ran").read_text().split() == ["job.yaml", "job.yaml", "later", "later"]


def test_runs_differ_by_their_env_and_not_by_how_they_are_watched(slurm):
    def run(*flags):
        return slurm.srun("job.yaml", *flags).finish().stderr

    run("--env=SEED=1", "--trace=trace.json")
    slurm.requeue()
    assert "already" not in run("--env=SEED=2") and "runs/small-1 has already succeeded" in run(
        "--env=SEED=1"
    )


def test_another_slurm_job_never_takes_over_a_folder(slurm):
    before = slurm.srun("job.yaml", "--out", "out", out="out").finish().events()
    slurm.id += 1
    run = slurm.requeue().srun("job.yaml", "--out", "out", out="out").finish(2)
    assert "a run never overwrites" in run.stderr and run.events() == before


def test_a_job_file_that_was_edited_meanwhile_is_refused(slurm):
    before = slurm.interrupt_at(3, signal.SIGTERM, "job.yaml").events()
    slurm.project.job.write_text(slurm.project.JOB.replace("0.01", "0.5"))
    run = slurm.requeue().srun("job.yaml").finish(2)
    assert "the job has changed since it began in runs/small-1" in run.stderr and run.events() == before


def test_a_run_that_gets_nowhere_is_not_requeued_for_ever(slurm):
    for _ in range(3):
        assert "exited with status 1" in slurm.srun("-n", 1, "--", "false").finish(1).stderr
        slurm.requeue()
    assert "3 times in a row" in slurm.srun("-n", 1, "--", "false").finish(1).stderr
    record = json.loads((slurm.project.folder / "runs/false-1/.troupe/slurm.json").read_text())
    assert record["format"] == 1
    assert "exited with status 1" in slurm.requeue().srun("-n", 1, "--", "false").finish(1).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer__lr": "fast"}, "optimizer.lr"),
        (
            {"workers": 5},
            "5 workers need 5 CPUs, and the nodes have 4 in all for this job; ask Slurm for more",
        ),
        ({"workers": 3, "placement": "strict_spread"}, "needs a node for each worker"),
    ],
)
def test_a_refusal_is_told_once_and_ends_every_task(slurm, settings, message):
    run = slurm.srun("job.yaml", **settings).finish(2)
    assert message in run.stderr and run.events() == [] and not slurm.take_requests()


def test_several_tasks_on_a_node_are_refused(slurm):
    for task in slurm.srun("job.yaml", nodes=1, tasks=2).tasks:
        assert "--ntasks-per-node=1" in task.finish(2).stderr
