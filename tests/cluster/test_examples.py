"""The examples, as they stand."""

import re
import shutil
import subprocess
import sys

import memory
import pytest
import yaml
from harness import ROOT, SANITIZED, TROUPE, example

DEPLOY = ROOT / "examples/deploy"
FASHION = ROOT / "examples/fashion/job.yaml"
full_size = pytest.mark.skipif(SANITIZED, reason="sanitizers multiply time and memory")


@full_size
def test_fashion_mnist_reaches_86_percent(project):
    out = project.folder / "out"
    run = project.command("run", FASHION, "--out", out, out=out).finish()
    assert run.column("samples", "validation") == [10000] * 3
    assert run.column("val_accuracy", "validation")[-1] >= 0.86


@full_size
@pytest.mark.parametrize("backend", ["shm", pytest.param("gloo", marks=pytest.mark.slow)])
def test_memory_falls_with_each_stage(backend):
    pss = [memory.summed_pss(str(TROUPE), backend, stage) for stage in (0, 1, 2)]
    assert pss[1] <= 0.72 * pss[0]
    assert pss[2] <= 0.9 * pss[1]


def test_the_table_example_names_new_figures(project):
    job = ROOT / "examples/table/job.yaml"
    project.command("run", job, "--out", "shapes").finish()
    found = project.command(
        "predict", job, "--weights", "shapes", "--input", job.with_name("new.csv")
    ).finish()
    assert re.findall(r"^\w+", found.stdout, re.M) == ["prediction", "square", "circle", "triangle"]


@full_size
def test_the_fortunes_example_starts_to_learn(project):
    out = project.folder / "out"
    settings = ["--set=trainer.max_steps=20", "--set=schedule.warmup_steps=2"]
    run = project.command(
        "run", ROOT / "examples/fortunes/job.yaml", "--out", out, *settings, out=out
    ).finish()
    assert run.last("validation")["val_loss"] < 3.6  # from ln 256, which is 5.5


@full_size
@pytest.mark.slow
def test_the_image_gpt_needs_less_memory_at_each_stage(project):
    script = shutil.copytree(ROOT / "examples/image-gpt", project.folder / "copy") / "stages.py"
    shown = (
        project.command(
            script, TROUPE, "--set=model.layers=3", "--set=model.context=49", program=[sys.executable]
        )
        .finish()
        .stdout
    )
    first, second, third = map(int, re.findall(r"(\d+) MiB", shown))
    assert first > second > third


def test_the_example_callback_builds_as_the_guide_says_and_stops_the_job(project):
    guide = (ROOT / "docs/plugins.md").read_text()
    assert (ROOT / "examples/callback/good_enough.c").read_text() in guide
    command = re.search(r"^cc .*", guide, re.MULTILINE)[0].replace("-o ", f"-o {project.folder}/")
    subprocess.run(command, shell=True, cwd=ROOT, check=True)

    run = project.train(callbacks=[{"plugin": "./libgood_enough.so", "loss": 0.6}], trainer__max_epochs=100)
    means = run.column("value", "metric")
    assert means[0] == pytest.approx(sum(run.column("loss")[:4]) / 4)
    assert means[-1] < 0.6 <= min(means[:-1])


@pytest.mark.parametrize(
    ("guide", "source"),
    [
        ("plugins.md", "callback/plateau.cc"),
        ("plugins.md", "callback/count_inputs.c"),
        ("plugins.md", "model/residual.c"),
        ("actors.md", "actors/counter.c"),
        ("actors.md", "actors/count.c"),
    ],
)
def test_a_guides_code_is_the_examples(guide, source):
    assert (ROOT / "examples" / source).read_text() in (ROOT / "docs" / guide).read_text()


def test_the_example_in_cpp_halves_the_rate_on_a_plateau(project):
    val = project.source("wrong-", project.x, (project.y + 1) % 3)
    run = project.train(callbacks=[example("plateau", patience=1)], data__val=val, trainer__max_epochs=6)
    losses, rates = run.column("val_loss", "validation"), run.column("lr")[::4]
    halvings = [sum(losses[i] >= min(losses[:i]) for i in range(1, epoch)) for epoch in range(6)]
    assert rates == [0.01 / 2**count for count in halvings] and halvings[-1] > 0


def test_the_example_model_learns_alike_on_any_number_of_workers(project):
    job = {"model": example("residual", inputs=4, width=8, classes=3), "trainer__max_epochs": 30}
    one, three = project.train(workers=1, **job), project.train(workers=3, trainer__zero_stage=2, **job)
    assert three.column("loss") == pytest.approx(one.column("loss"), rel=1e-3)
    assert one.column("val_accuracy", "validation")[-1] >= 0.9


def unit(name):
    """Its settings. Of a repeated one, the last."""
    return dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / f"troupe-{name}.service").read_text(), re.M))


def pod(name):
    manifests = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    templates = [each["spec"]["template"] for each in manifests if "template" in each["spec"]]
    return next(each["spec"] for each in templates if each["metadata"]["labels"]["app"] == f"troupe-{name}")


@pytest.mark.parametrize("name", ["scheduler", "node"])
def test_the_commands_of_the_units_and_manifests_parse(project, name):
    for program, *arguments in (unit(name)["ExecStart"].split(), pod(name)["containers"][0]["command"]):
        assert program == "troupe"
        assert f"usage: troupe {name}" in project.command(*arguments, "--help").finish().stdout


def test_the_units_outlast_failures_and_allow_a_handover():
    scheduler, node = unit("scheduler"), unit("node")
    assert int(scheduler["RestartSec"]) > 2 and int(node["RestartSec"]) > 2  # systemd allows 5 starts in 10 s
    assert (node["OOMPolicy"], node["LimitMEMLOCK"], node["KillMode"]) == ("continue", "infinity", "mixed")
    assert int(node["TimeoutStopSec"]) == pod("node")["terminationGracePeriodSeconds"] > 120 + 30


def test_the_manifests_use_the_image_that_the_docs_build(project):
    version = project.command("--version").finish().stdout.split()[1]
    for path in (DEPLOY / "Containerfile", ROOT / "docs/deploy.md"):
        assert f"examples/deploy/Containerfile --tag troupe:{version} build/dist" in path.read_text()
    assert {pod(name)["containers"][0]["image"] for name in ("scheduler", "node")} == {f"troupe:{version}"}


def test_a_nodes_pod_has_shared_memory():
    node = pod("node")
    mounts = {mount["mountPath"]: mount["name"] for mount in node["containers"][0]["volumeMounts"]}
    assert {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory"}} in node["volumes"]
