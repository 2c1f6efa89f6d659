"""The GPU bundle, packed and rehearsed over the CUDA simulation."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from bundle.stages import PART_SECONDS, STAGES
from gpu_simulation import SIMULATION
from harness import BUILD, ROOT, SANITIZED, wait_until

TORCH_PYTHON = ROOT / "build/torch/bin/python"
pytestmark = pytest.mark.skipif(
    SANITIZED or not SIMULATION.exists(), reason="it packs a release build with CUDA"
)


class Bundle:
    def __init__(self, folder, project):
        self.folder, self._project = folder, project

    def start(self, *arguments, env=None):
        program = [sys.executable, self.folder / "run"]
        env = {"CUDA_VISIBLE_DEVICES": "2,3", **(env or {})}
        return self._project.command(*arguments, program=program, env=env)

    def rehearse(self, *arguments, **options):
        return self.start("--rehearse", SIMULATION, *arguments, **options)

    def report(self):
        return json.loads((self._project.folder / "troupe-gpu-report.json").read_text())

    def results(self, stage):
        return {name: each["result"] for name, each in self.report()["stages"][stage].items()}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([ROOT / "tests/gpu/pack.sh", BUILD, folder / "packed"], check=True)
    yield Path(shutil.move(folder / "packed", folder / "else where"))
    shutil.rmtree(folder)


@pytest.fixture
def bundle(packed, project):
    return Bundle(packed, project)


@pytest.fixture
def add_program(packed):
    """For the stage `kernels`."""

    def add(name, script):
        added.append(packed / f"bin/test_{name}")
        added[-1].write_text(f"#!/bin/sh\n{script}\n")
        added[-1].chmod(0o755)

    added = []
    yield add
    for path in added:
        path.unlink()


def test_each_part_fits_its_time():
    for part in {stage.part for stage in STAGES.values()}:
        assert sum(stage.seconds for stage in STAGES.values() if stage.part == part) <= PART_SECONDS


def test_runs_from_another_folder_add_to_one_report(bundle):
    bundle.rehearse("reference", "--cases", "mlp-three-* nccl x3 stage 2", "--patience=10").finish()
    bundle.rehearse("libraries", "--cases", "[np]*", "--patience=10").finish()

    assert bundle.results("reference") == {"mlp-three-parameters nccl x3 stage 2": "PASS"}
    assert bundle.results("libraries") == {"native": "PASS", "python": "SKIP"}
    report = bundle.report()
    assert "lacks torch" in report["stages"]["libraries"]["python"]["reason"]
    assert [run["is_rehearsal"] for run in report["runs"]] == [True, True]
    assert report["runs"][1]["figures"]["packages"]["numpy"]


def test_it_goes_on_after_a_failure_and_a_hang(bundle, add_program):
    add_program("x1", 'echo "it went wrong with $MY_TOKEN"; exit 3')
    add_program("x2", "setsid sleep 1000 & exec sleep 1000")
    add_program("x3", "exit 0")
    bundle.rehearse("kernels", "--cases=test_x*", "--patience=0.08", env={"MY_TOKEN": "opensesame"}).finish(1)

    assert bundle.results("kernels") == {"test_x1": "FAIL", "test_x2": "FAIL", "test_x3": "PASS"}
    cases = bundle.report()["stages"]["kernels"]
    assert cases["test_x1"]["output"] == "it went wrong with [hidden]\n"
    assert "out of time" in cases["test_x2"]["reason"]


def test_a_run_that_is_stopped_says_where_and_leaves_no_process(bundle, add_program, project):
    add_program("x", f"touch '{project.folder}/begun'; setsid sleep 1000 & exec sleep 1000")
    run = bundle.rehearse("kernels", "--cases=test_x")
    wait_until((project.folder / "begun").exists, "the case has begun")
    run.process.terminate()
    run.finish(143)
    assert "stopped" in bundle.report()["stages"]["kernels"]["test_x"]["reason"]


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
def test_without_a_gpu_nothing_passes(bundle):
    bundle.start(env={"TROUPE_CUDA_MODULE": str(SIMULATION)}).finish(2)
    report = bundle.report()
    assert report["stages"] == {} and "no NVIDIA driver is installed" in str(report["runs"])


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON.exists(), reason="it needs PyTorch")
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_passes_its_rehearsal(bundle, stage):
    run = bundle.rehearse(stage, "--python", TORCH_PYTHON, "--patience=3")
    assert run.process.wait(3 * PART_SECONDS) == 0, run.stdout
    run.finish()
    assert set(bundle.results(stage).values()) == {"SKIP" if stage == "sanitizer" else "PASS"}
