"""The example and the guide's code, as they stand."""

import re
import sys

import pytest
from harness import ROOT


@pytest.mark.slow
def test_the_convolutional_example_learns(project):
    run = project.command(
        ROOT / "examples/pytorch/convnet.py", "--steps=150", program=[sys.executable]
    ).finish()
    assert float(re.search(r"% right\naccuracy (\S+), results in runs/convnet-1", run.stdout)[1]) > 0.7


def test_the_guides_programs_run_as_one(project):
    program = "".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[:-1]
    )
    run = project.command("-c", program, program=[sys.executable]).finish()
    assert "val_loss" in run.stdout and "weight_norm" in run.stdout


def test_the_lightning_guides_program(project):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text(), re.DOTALL)
    run = project.command("run", "-n1:2", "--", sys.executable, "-c", program).finish()
    (best,) = project.folder.glob("lightning_logs/version_0/checkpoints/*")
    assert best.name == "epoch=2-step=87.ckpt" and run.stdout.count(best.name) == 1


def test_the_guides_client(project, cluster):
    cluster.add_node("a", 2)
    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[-1]
    run = project.command(
        "-c", f"import troupe\n{program}", program=[sys.executable], env=cluster.env
    ).finish()
    assert "succeeded" in run.stdout and (project.folder / "runs/fetched/model.safetensors").exists()
