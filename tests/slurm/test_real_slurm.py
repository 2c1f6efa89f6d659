"""examples/deploy/slurm.sh under Debian's Slurm. `./dev slurm` runs these, as root."""

import tempfile
from pathlib import Path

import pytest
from harness import Project, Results, as_flags, assert_same_training, wait_until
from slurm_cluster import Slurm

# Long enough to be disturbed. It takes no checkpoint but the one that a signal asks for.
JOB = {
    "model__sizes": [4, 300, 300, 3],
    "trainer": {"max_steps": 6000, "batch_size": 16, "micro_batch_size": 4, "exact": True, "log_every": 1000},
    "checkpoint__every_steps": 10**6,
}

SIGNALLING = [["scancel", "--signal=URG"], ["scancel", "--signal=USR1"], ["scontrol", "requeue"]]

PROGRAM = """
import torch, troupe

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(4096, 8), torch.randn(4096, 1))
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True, num_workers=1)
loop = troupe.Loop(model, optimizer, loader, batches_per_step=4, exact=True)
for epoch in loop.epochs(3):
    for step in loop.steps():
        for x, y in step:
            step.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
loop.print("weights", b"".join(value.numpy().tobytes() for value in model.state_dict().values()).hex())
"""


@pytest.fixture
def slurm():
    with tempfile.TemporaryDirectory() as folder:  # pytest's would make too long a path for a socket
        slurm = Slurm(Path(folder))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.stop()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("reference")).train(workers=1, device="cpu", **JOB)


def begin(slurm, project, *arguments):
    """Returns the job and its results, once it trains."""
    job, results = slurm.sbatch(project.folder, *arguments), Results()
    results.out = project.folder / f"results-{job.id}"
    wait_until(lambda: (results.last("step") or {"step": 0})["step"] > 20, "the job trains")
    return job, results


def nodes_of(membership):
    return sorted({worker["node"] for worker in membership["workers"]})


def assert_resumed_once(job, results):
    assert (job.await_end(), job.show("Restarts")) == ("COMPLETED", "1"), job.output
    first, second = results.events("membership")
    assert len(nodes_of(first)) == len(nodes_of(second)) == 2 and second["step"] > 20
    steps = results.column("step")
    assert steps == list(range(1, len(steps) + 1)) and steps[-1] > second["step"]


@pytest.mark.parametrize("command", SIGNALLING, ids=" ".join)
def test_a_job_on_two_nodes_is_signalled_and_requeued(slurm, project, reference, command):
    job, results = begin(slurm, project, "job.yaml", *as_flags(JOB))
    slurm.run(*command, job.id)
    assert_resumed_once(job, results)
    assert_same_training(results, reference)
    assert not slurm.tasks_on("n1") and not slurm.tasks_on("n2")


@pytest.mark.parametrize("command", SIGNALLING, ids=" ".join)
def test_so_is_a_pytorch_program_with_a_shell_and_loader_workers(slurm, project, command):
    (project.folder / "train.py").write_text(PROGRAM)
    job, results = begin(slurm, project, "-n", 2, "--", "sh", "-c", "python train.py; exit")
    slurm.run(*command, job.id)
    assert_resumed_once(job, results)
    assert slurm.run("python", "train.py", cwd=project.folder) in job.output


@pytest.mark.parametrize("how", [Slurm.crash, Slurm.take_down])
def test_an_elastic_job_goes_on_when_a_node_is_lost(slurm, project, reference, how):
    job, results = begin(slurm, project, "job.yaml", *as_flags(JOB | {"workers": {"min": 2, "max": 4}}))
    how(slurm, "n2")
    assert (job.await_end(), job.show("Restarts")) == ("COMPLETED", "0"), job.output
    assert nodes_of(results.last("membership")) == ["n1"] and results.events("rollback") == []
    assert_same_training(results, reference)


@pytest.mark.parametrize("node", ["n1", "n2"], ids=["the first", "one that it needs"])
def test_a_job_moves_to_other_nodes_when_it_cannot_do_without_one(slurm, project, reference, node):
    flags = as_flags(JOB | {"workers": 4, "checkpoint__every_steps": 20, "recovery__timeout": "2s"})
    job, results = begin(slurm, project, "job.yaml", *flags)
    slurm.crash(node)
    assert (job.await_end(), job.show("Restarts")) == ("COMPLETED", "1"), job.output
    assert "n3" in nodes_of(results.last("membership"))
    assert_same_training(results, reference)


def test_a_bad_job_fails_at_once_with_its_error(slurm, project):
    job = slurm.sbatch(project.folder, "job.yaml", "--set=optimizer.lr=fast")
    assert (job.await_end(), job.show("ExitCode")) == ("FAILED", "2:0")
    assert job.output.count("optimizer.lr") == 1
