"""What users type and get."""

import json
import os
import pty
import re

import pytest
import yaml
from harness import probe


@pytest.mark.parametrize("command", ["run", "check", "keys", "doctor"])
def test_help_is_everywhere(project, command):
    assert f"  {command} " in project.command("--help").finish().stdout
    for arguments in ([command, "--help"], [command, "-h"], ["help", command]):
        assert project.command(*arguments).finish().stdout.startswith(f"usage: troupe {command}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: troupe COMMAND"),
        (["rnu"], "did you mean 'run'?"),
        (["run"], "usage: troupe run JOB.yaml"),
        (["run", "job.yaml", "workers=2"], "unexpected 'workers=2'"),
        (["run", "job.yaml", "--ot", "x"], "did you mean '--out'?"),
        (["run", "job.yaml", "--out"], "--out needs a value"),
        (["run", "job.yaml", "--resume", "x"], "--resume: x does not exist"),
        (["run", "-n", "0", "--", "true"], "workers: expected a whole number from 1"),
        (["jobs"], "which cluster?"),
        (["node", "--gpus", "0,0"], "--gpus: expected up to 64 different"),
        (["scheduler", "--state", "s", "--listen", "8000"], "--listen: expected HOST:PORT"),
        (["check", "job.yaml", "--out", "x"], "check has no option '--out'"),
        (["check", "absent.yaml"], "absent.yaml: No such file"),
        (["check", "/dev/zero"], "larger than the limit of 1.0 MiB"),
        (["run", "job.yaml", "--out", "x.npy/run"], "create the folder x.npy"),
        (["_node", "local", "2", "no-gpus"], "not by hand"),
    ],
)
def test_bad_usage_exits_with_2(project, arguments, message):
    run = project.command(*arguments).finish(2)
    assert message in run.stderr
    assert run.stdout == ""


@pytest.mark.parametrize("rate", ["lr: 1e-3x", "lr: nan", "lr: -1", "lrr: 0.01"])
def test_a_bad_rate_is_refused_with_file_line_and_key(project, rate):
    project.job.write_text(project.JOB.replace("lr: 0.01", rate))
    assert project.refusal().startswith(f"job.yaml:7: optimizer.{rate.split(':')[0]}: ")


def test_a_bad_backend_is_blamed_and_sharding_is_not(project):
    project.job.write_text(project.JOB + "backend: Backend.GLOO\n")
    assert project.refusal(trainer__zero_stage=2) == (
        "job.yaml:9: backend: 'Backend.GLOO' is not allowed; did you mean 'gloo'? "
        "(allowed: auto, shm, gloo, nccl)\n"
    )


def test_what_this_machine_lacks_is_refused_and_auto_works(project):
    assert "device: cuda is not available (available: auto, cpu): " in project.refusal(device="cuda")
    assert "backend: nccl needs a GPU (available: auto, shm, gloo)" in project.refusal(backend="nccl")
    assert "TROUPE_KERNELS" in project.refusal(options={"env": {"TROUPE_KERNELS": "mmx"}})

    (membership,) = project.train(device="auto", backend="auto").events("membership")
    assert (membership["backend"], membership["workers"][0]["device"]) == ("shm", "cpu")


def test_faults_of_keys_plugins_and_data_are_listed_together(project):
    text = project.JOB.replace("workers: 2", "workers: two").replace("sizes", "loss: l1, size")
    project.job.write_text(text.replace("val-y", "absent") + "callbacks:\n  - epoch_stat\n")
    places = [": ".join(line.split(": ")[:2]) for line in project.refusal().splitlines()]
    assert sorted(places) == [
        "job.yaml:10: callbacks.0.plugin",
        "job.yaml:2: workers",
        "job.yaml:3: model.loss",
        "job.yaml:3: model.size",
        "job.yaml:3: model.sizes",
        "job.yaml:6: data.val.y",
    ]


@pytest.mark.parametrize("typo", ["loss:mse", "weights:w.safetensors", "los: "])
def test_an_unknown_option_without_a_value_is_refused(project, typo):
    project.job.write_text(project.JOB.replace("sizes", f"{typo}, sizes"))
    assert f"model.{typo.removesuffix(': ')}: unknown option" in project.refusal()


def test_an_empty_option_has_its_default(project):
    assert project.train(model__loss=None).model_bytes() == project.train().model_bytes()


def test_a_glob_that_matches_no_tensor_is_refused(project):
    refusal = project.refusal(optimizer__no_decay=["bias", "*.bias"])
    assert re.findall(r"no_decay: (\S+) matches no", refusal) == ["'bias'"]
    assert "globs are not expanded" in project.refusal(files=["*.npy"])


def test_run_refuses_a_label_or_a_placement_that_this_machine_does_not_suit(project):
    portable = {"env": {"TROUPE_KERNELS": "portable"}}
    refusal = project.refusal(options=portable, labels={"zone": "a"})
    label = re.search(r"needs 'zone=a', and this machine has only troupe.kernels=(portable\S+),", refusal)[1]
    project.train(options=portable, labels={"troupe.kernels": label})
    assert "needs 'troupe.kernels=avx2" in project.refusal(
        options=portable, labels={"troupe.kernels": "avx2"}
    )
    assert "strict_spread needs a node for each" in project.refusal(placement="strict_spread")


def test_closed_or_full_output(project):
    assert len(project.train(options={"preexec_fn": lambda: os.closerange(0, 3)}).weights()) == 4
    with open("/dev/full", "w") as full:
        assert "write to standard output" in project.command("keys", stdout=full).finish(1).stderr


def test_a_model_too_large_for_this_machine_is_refused(project):
    assert "and this machine has" in project.refusal(model__sizes=[4, 700000, 700000, 3])
    assert "limit of 2^40 parameters" in project.refusal(model__sizes=[4, 1 << 24, 1 << 24, 3])


def test_a_job_file_runs_the_same_however_it_was_saved(project):
    expected = project.train().model_bytes()
    shouted = (
        project.JOB.replace("adamw", "AdamW").replace("sizes", "loss: Cross_Entropy, sizes") + "device: CPU\n"
    )
    windows = project.JOB.replace("\n", "\r\n")
    for contents in (windows.encode("utf-8-sig"), windows.encode("utf-16"), shouted.encode()):
        project.job.write_bytes(contents)
        assert project.train().model_bytes() == expected


def test_check_prints_the_resolved_job_and_memory_that_falls_with_the_stage(project):
    totals = []
    for stage in range(4):
        settings = ["workers=4", f"trainer.zero_stage={stage}", "model.sizes=[4, 999, 999, 999, 999, 3]"]
        text = project.command("check", "job.yaml", *(f"--set={s}" for s in settings)).finish().stdout
        assert yaml.safe_load(text)["optimizer"]["eps"] == 1e-8
        totals.append(float(re.search(r"total +([\d.]+) MiB", text)[1]))

    # Parameters, gradients and two moments: whole, a quarter, or a quarter and a layer or two.
    model, layer, activations = 4 * 3_004_995 / 2**20, 4 * 1_002_000 / 2**20, 0.12
    expected = [4 * model, 1.75 * model, model + layer, model + 3 * layer]
    assert totals == pytest.approx([size + activations for size in expected], abs=0.1)


def test_doctor_lists_what_works(project):
    report = project.command("doctor").finish().stdout
    for word in ("cpu", "portable", "BLIS", "shm", "gloo", "memfd", "mlp", "epoch_stats"):
        assert word in report


def test_the_results_folder(project):
    run = project.train(workers=3, trainer__max_steps=6, trainer__log_every=4)
    assert json.loads((run.out / "format.json").read_text())["format"] == 1
    assert sorted(path.name for path in (run.out / "logs").iterdir()) == [f"rank-{i}.log" for i in range(3)]

    events = [event for event in run.events() if event["event"] not in ("profile", "checkpoint")]
    kinds = ["membership", *["step"] * 4, "validation", *["step"] * 2, "validation", "end"]
    assert [event["event"] for event in events] == kinds
    assert all(re.search(r'"time": \d{10}\.\d{6},', line) for line in (run.out / "events.jsonl").open())
    assert events[-1].keys() == {"event", "time", "state"} and events[-1]["state"] == "succeeded"
    assert run.column("epoch") == [0, 0, 0, 0, 1, 1]
    assert sorted(run.column("rank", "profile")) == [0, 1, 2]
    assert len({worker["pid"] for worker in events[0]["workers"]}) == 3

    assert str(run.out) in run.stdout
    assert re.findall(r"^step (\d)/6 .* loss .* samples/s .* left$", run.stderr, re.MULTILINE) == ["4", "6"]


def test_the_resolved_job_runs_again_from_anywhere(project):
    first = project.train(callbacks=[probe(hook="a: b, c")], optimizer__no_decay=["*.bias"])
    out = project.folder / "again"
    second = project.command("run", first.out / "job.yaml", "--out", out, out=out).finish()
    assert second.model_bytes() == first.model_bytes()
    assert (out / "job.yaml").read_text() == (first.out / "job.yaml").read_text()


def test_an_earlier_run_is_never_overwritten(project):
    first = project.train()
    before = {path: path.read_bytes() for path in first.out.rglob("*.*")}
    second = project.command("run", "job.yaml", "--out", first.out, "--set", "trainer.seed=1").finish(2)
    assert "never overwrites" in second.stderr
    assert {path: path.read_bytes() for path in first.out.rglob("*.*")} == before


def test_runs_that_start_together_get_folders_of_their_own(project):
    runs = [project.command("run", "job.yaml", "--set", "name=../a b") for _ in range(8)]
    folders = {run.finish().stdout.split()[-1] for run in runs}
    assert folders == {f"runs/_._a_b-{i}" for i in range(1, 9)}
    assert len({(project.folder / folder / "model.safetensors").read_bytes() for folder in folders}) == 1


def test_a_proxy_in_the_environment_is_not_used(project):
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), "http://127.0.0.1:9")
    assert len(project.train(options={"env": proxies}).events("step")) == 8


def test_a_terminal_gets_a_bar(project):
    ours, theirs = pty.openpty()
    project.train(options={"stderr": theirs, "env": {"TERM": "xterm"}})
    os.close(theirs)
    shown = ""
    with pytest.raises(OSError):  # which is how a terminal says that it has ended
        while True:
            shown += os.read(ours, 65536).decode()
    os.close(ours)
    assert re.search(r"\r\[=+\] step 8/8 .* loss .* samples/s .* left", shown)
    assert shown.endswith("\r\x1b[K")


def test_run_ends_when_its_output_cannot_be_written(project):
    with open("/dev/full", "w") as full:
        run = project.command(
            "run", "-n", 1, "--", "sh", "-c", "echo a; exec sleep 1000", stdout=full
        ).finish(1)
    assert "write to standard output: No space left" in run.stderr

    reader, writer = os.pipe()
    os.close(reader)
    assert "Broken pipe" in project.command("run", "-n", 2, "--", "yes", stdout=writer).finish(1).stderr
    os.close(writer)


def test_a_link_to_a_folder_travels_and_a_package_called_runs_is_uploaded(project, cluster):
    (project.folder / "code/runs").mkdir(parents=True)
    (project.folder / "code/runs/__init__.py").touch()
    (project.folder / "inner").symlink_to(project.folder / "code")
    (project.folder / "outer").symlink_to(cluster.home)
    cluster.add_node("a")
    script = "[ $(readlink inner) = code ] && [ -e inner/runs/__init__.py ] && [ -L outer ]"
    run = cluster.troupe("submit", "-n", 1, "--wait", "--", "sh", "-c", script)
    assert f"outer goes as a link to {cluster.home}" in run.stderr
