"""Searches over functions and job files."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

import optuna
import pytest
import troupe
from harness import ROOT, wait_until
from optuna.trial import TrialState
from remote_cases import await_idle, start_program, start_python
from troupe import tune
from troupe._tune.search import is_stored


def count_states(study):
    return {state.name: count for state in TrialState if (count := len(study.get_trials(states=[state])))}


def test_a_search_survives_a_killed_trial_and_a_killed_caller(project):
    text = """
        import optuna

        def train(config):
            folder = troupe.tune.results_folder()
            if folder.name == "trial-2":
                os.kill(os.getpid(), signal.SIGKILL)
            for epoch in range(3):
                if folder.name == "trial-7" and epoch == 1 and not Path("killed").exists():
                    Path("hanging").touch()
                    time.sleep(600)
                is_bad = folder.name in ("trial-4", "trial-9")
                troupe.tune.report(loss=config["x"] + 100 * is_bad - epoch)
            (folder / "finished").touch()

        pruner = optuna.pruners.ThresholdPruner(upper=50)
        stored = {"storage": "sqlite:///study.db", "study_name": "s", "load_if_exists": True}
        study = optuna.create_study(pruner=pruner, **stored)
        space, parallel = {"x": troupe.tune.uniform(0, 1)}, 1 + Path("killed").exists()
        troupe.tune.run(train, space, metric="loss", trials=12, parallel=parallel, study=study)
    """
    first = start_program(project, text)
    wait_until(lambda: (project.folder / "hanging").exists() or first.process.poll(), "a trial hangs")
    first.process.kill()
    wait_until(lambda: first.process.poll() and not first.processes(), "the search's processes are gone")
    before = optuna.load_study(study_name="s", storage="sqlite:///study.db")
    assert count_states(before) == {"RUNNING": 1, "COMPLETE": 5, "PRUNED": 1, "FAIL": 1}, first.stderr
    earlier = before.trials

    (project.folder / "killed").touch()
    start_program(project, text).finish()
    study = optuna.load_study(study_name="s", storage="sqlite:///study.db")
    assert count_states(study) == {"COMPLETE": 9, "PRUNED": 2, "FAIL": 1}
    assert study.trials[:7] == earlier[:7] and study.trials[7].params == earlier[7].params
    assert "signal 9" in study.trials[2].user_attrs["error"]
    for trial in study.trials:
        is_complete = trial.state == TrialState.COMPLETE
        assert Path(trial.user_attrs["out"], "finished").exists() == is_complete
        assert not is_complete or trial.value == trial.params["x"] - 2


def test_a_search_over_a_job_prunes_at_once_and_ends_its_jobs_when_it_is_killed(cluster):
    cluster.add_node("a", 2)
    text = """
        import optuna

        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.0))
        for lr, epochs in (1e-9, 10**9), (0.3, 2), (0.01, 10**9):
            study.enqueue_trial({"optimizer.lr": lr, "trainer.max_epochs": epochs})
        space = {"optimizer": {"lr": troupe.tune.loguniform(1e-9, 1)}}
        space["trainer.max_epochs"] = troupe.tune.choice([2, 10**9])
        troupe.tune.run("job.yaml", space, trials=2, study=study, out="search")
        print([trial.state.name for trial in study.trials], study.best_value, flush=True)
        study.pruner = optuna.pruners.NopPruner()
        troupe.tune.run("job.yaml", space, trials=3, study=study)
    """
    run = start_program(cluster, text)
    wait_until(lambda: len(cluster.json("jobs")) == 3 or run.process.poll(), "the third trial has begun")
    events = [json.loads(line) for line in Path("search/trial-1/events.jsonl").read_text().splitlines()]
    last = [event["val_loss"] for event in events if event["event"] == "validation"][-1]
    assert (
        run.stdout == f"['PRUNED', 'COMPLETE', 'WAITING'] {last}\n"
        and Path("search/trial-1/model.safetensors").exists()
    )

    run.kill_all()
    await_idle(cluster)
    wait_until(lambda: not cluster.json("jobs", "--state=running,queued"), "its job has ended")
    errors = sorted(job.get("error", "") for job in cluster.json("jobs"))
    assert errors == ["", "its trial was pruned", "the program that started it is gone"]


def test_the_command_shows_a_table_and_continues(project):
    def search(trials, *flags):
        words = [
            "tune",
            "job.yaml",
            "--space",
            "optimizer.name=choice(adam, sgd)",
            "--out=search",
            "--parallel=2",
        ]
        return project.command(
            *words, f"--trials={trials}", "--set=workers=1", *flags, env={"TROUPE_PYTHON": sys.executable}
        )

    first = search(2).finish().stdout.splitlines()
    heading, *rows = search(3).finish().stdout.splitlines()
    assert heading.split() == ["TRIAL", "STATE", "val_loss", "optimizer.name", "RESULTS"]
    cells = [row.split() for row in rows]
    assert len(cells) == 3 and all(line.split() in cells for line in first[1:])
    assert [float(row[2]) for row in cells] == sorted(float(row[2]) for row in cells)
    assert all(f"name: {row[3]}" in Path(row[4], "job.yaml").read_text() for row in cells)
    assert "--space: expected KEY=uniform" in search(3, "--space=a=normal(0,1)").finish(2).stderr


def test_what_is_wrong_with_a_search_is_named(project):
    with troupe.init("local", num_cpus=1):
        with pytest.raises(troupe.Refused, match="optimizer.rl"):
            tune.run("job.yaml", {"optimizer.rl": tune.uniform(0, 1)}, trials=2)
        (trial,) = tune.run("job.yaml", {}, trials=1).trials
        assert "too small: it needs 2 workers" in trial.user_attrs["error"]
        (trial,) = tune.run(lambda config: {"los": 1}, {}, metric="loss", trials=1, out="out").trials
        assert "did you mean 'los'" in trial.user_attrs["error"]
        mended = tune.run(lambda config: {"loss": 1}, {}, metric="loss", trials=1, out="out")
        assert count_states(mended) == {"FAIL": 1, "COMPLETE": 1}

        for keywords, message in (
            ({"metric": "other"}, "metric is 'loss'"),
            ({"metric": "loss", "mode": "max"}, "minimize"),
        ):
            with pytest.raises(troupe.Refused, match=message):
                tune.run(print, {}, out="out", **keywords)
    for action in (
        lambda: tune.loguniform(0, 1),
        lambda: tune.randint(1, 1),
        lambda: tune.choice([]),
        tune.report,
    ):
        with pytest.raises(troupe.Error):
            action()


def test_a_grid_ends_early_and_a_finished_trial_leaves_nothing_running(project):
    def train(config):
        train.actor = troupe.remote(dict, num_cpus=0.5).remote()
        troupe.remote(lambda: time.sleep(600)).remote()
        subprocess.run([sys.executable, "-c", "import troupe; troupe.tune.report(child=True)"], check=True)
        return config["sizes"][0] * config["scale"]()

    space = {"sizes": [tune.choice([1, 2]), 5], "scale": tune.choice([functools.partial(int, 10)])}
    sampler = optuna.samplers.GridSampler({"sizes.0": [1, 2], "scale": ["option 0"]})
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.ThresholdPruner(upper=0))
    with troupe.init("local", num_cpus=2):
        tune.run(train, space, metric="size", trials=5, study=study)
        assert sorted(trial.value for trial in study.get_trials(states=[TrialState.COMPLETE])) == [10, 20]
        assert Path(study.trials[0].user_attrs["out"], "reports.jsonl").read_text() == '{"child": true}\n'
        wait_until(lambda: troupe.available_resources().get("CPU") == 2, "the trials' actors are gone")


def test_a_long_trial_stores_ever_fewer_reports():
    stored = [index for index in range(100_000) if is_stored(index)]
    assert stored[:1001] == list(range(1001)) and len(stored) == 2800


TRAINERS = {
    "troupe": """
        class Report(troupe.Callback):
            def on_train_epoch_end(self, trainer, module):
                troupe.tune.report(workers=trainer.world_size, loss=trainer.current_epoch)

        def train(config):
            trainer = troupe.Trainer(workers=2, max_epochs=1000, batch_size=4, callbacks=[Report()])
            trainer.fit(torch.nn.Linear(2, 1), data, loss=torch.nn.functional.mse_loss)
    """,
    "lightning": """
        import lightning

        class Model(torch.nn.Linear, lightning.LightningModule):
            def training_step(self, batch):
                return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

            def on_train_epoch_end(self):
                troupe.tune.report(workers=self.trainer.world_size, loss=self.current_epoch)

        def train(config):
            trainer = lightning.Trainer(strategy=troupe.lightning.Strategy(workers=2), max_epochs=1000)
            trainer.fit(Model(2, 1), torch.utils.data.DataLoader(data, 2))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trial_trains_on_several_workers_of_which_one_reports(project, trainer):
    before = """
        import optuna, torch

        data = torch.utils.data.TensorDataset(torch.ones(8, 2), torch.ones(8, 1))
    """
    after = """
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.5))
        troupe.tune.run(train, {}, metric="loss", trials=1, study=study, out="search")
    """
    run = start_program(project, before + TRAINERS[trainer] + after).finish()
    reports = list(map(json.loads, Path("search/trial-0/reports.jsonl").read_text().splitlines()))
    assert reports == [{"workers": 2, "loss": epoch} for epoch in range(3)], run.stderr
    assert not list(Path("tmp").glob("troupe-*"))


@pytest.mark.slow
def test_the_example_of_a_search(project):
    run = start_python(project, ROOT / "examples/fashion/search.py", "--trials=2", "--epochs=1").finish()
    assert Path(run.stdout.split()[-1], "model.safetensors").exists()
