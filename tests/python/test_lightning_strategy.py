"""Lightning's own Trainer with troupe's Strategy, beside the same Trainer in one process."""

import csv
import os
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
import troupe.lightning
from frameworks import Setting, assert_alike, plain, scalars_in
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins import MixedPrecision
from lightning_cases import QUIET, WITHOUT_WARNINGS, Simple, loaders, make_trainer, outcome
from looping import assert_no_step_lost, assert_same_bits, classifier, samples
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

pytestmark = WITHOUT_WARNINGS


# Most of Lightning at once


class Flowers(L.LightningDataModule):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def prepare_data(self):
        with open("prepared", "a") as file:
            file.write("once")
        torch.save(samples(74).tensors, "flowers.pt")

    def setup(self, stage):
        self.train = TensorDataset(*torch.load("flowers.pt"))

    def train_dataloader(self):
        return DataLoader(self.train, 4 * self.scale, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(samples(21, 1), 4), DataLoader(samples(9, 2), 2)]

    def test_dataloader(self):
        return DataLoader(samples(110, 3), batch_size=4)

    predict_dataloader = test_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]


class Thorough(Simple):
    def __init__(self, setting):
        super().__init__(setting)
        kinds = torchmetrics.Precision, torchmetrics.Recall
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.several = torchmetrics.MetricCollection(
            [each("multiclass", num_classes=3, average="macro") for each in kinds]
        )
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.scores, self.labels, self.seen, self.passes = [], [], 0, 0

    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.several.update(scores, batch[1])
        self.correlation.update(scores[:, 0].detach(), batch[0][:, 0])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True, prog_bar=True)
        self.log("highest", scores.max(), reduce_fx="max")
        self.labels.append(batch[1])
        self.seen += len(scores)
        self.passes += 1
        return {"loss": super().training_step(batch, batch_idx), "scores": scores}

    def on_train_epoch_end(self):
        self.log_dict(self.several.compute() | {"correlation": self.correlation.compute()})
        self.log("labels", float(torch.cat(self.labels).sum()), sync_dist=True, reduce_fx="sum")
        self.labels.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", self.loss_of(batch), sync_dist=True)
        self.auroc.update(self(batch[0]), batch[1])
        self.scores.append(self(batch[0]))

    def on_validation_epoch_end(self):
        gathered = self.all_gather(torch.cat(self.scores)).reshape(-1, 3)
        self.log_dict(
            {
                "auroc": self.auroc,
                "rows": float(len(gathered)),
                "sum": gathered.sum() / self.trainer.world_size,
            }
        )
        self.scores.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss_of(batch))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), 0.01, eps=1e-3, momentum=0.5)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Historian(L.Callback):
    """It has no state_dict."""

    def __init__(self):
        self.history, self.norms = [], []

    def on_after_backward(self, trainer, module):
        self.norms.append(module.net[0].weight.grad.norm().item())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.history.append(
            [
                batch_idx,
                len(batch[0]),
                float(outputs["loss"]),
                float((outputs["scores"] * batch[0][:, :3]).sum()),
            ]
        )


def rows_of(path):
    with open(path) as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def thorough(setting):
    monitor, historian = "val_loss/dataloader_idx_0", Historian()
    best = callbacks.ModelCheckpoint(monitor=monitor, save_top_k=2, save_last=True)
    stopping = callbacks.EarlyStopping(monitor, min_delta=0.3, patience=7)
    trainer = make_trainer(
        setting,
        [best, stopping, callbacks.LearningRateMonitor(), historian, callbacks.TQDMProgressBar()],
        max_epochs=9,
        accumulate_grad_batches=2,
        gradient_clip_val=0.3,
        val_check_interval=3,
        logger=[loggers.CSVLogger("logs"), loggers.TensorBoardLogger("board")],
        log_every_n_steps=1,
        enable_checkpointing=True,
        enable_progress_bar=True,
    )
    trainer.fit(module := Thorough(setting), datamodule=(data := Flowers(setting.scale)))
    result = outcome(
        setting,
        trainer,
        history=historian.history,
        norms=historian.norms,
        counts=[module.seen, module.passes],
    )
    result["weights"] = {name: each.clone() for name, each in result["weights"].items()}
    result["test"] = trainer.test(datamodule=data, ckpt_path="best", verbose=False)
    result["predictions"] = trainer.predict(module, datamodule=data)
    if trainer.is_global_zero:
        stored = torch.load(best.best_model_path)
        result["best"] = [
            os.path.relpath(best.best_model_path),
            stored["state_dict"],
            stored["optimizer_states"][0]["state"],
        ]
        result["files"] = sorted(str(each) for each in Path("logs").rglob("*.*"))
        result["rows"] = rows_of("logs/lightning_logs/version_0/metrics.csv")
        result["board"] = scalars_in("board/lightning_logs/version_0")
    return result


PLACES = ["in a pass", "in validation", "before a checkpoint"]
PLACES += [pytest.param(each, marks=pytest.mark.slow) for each in ("before the update", "after a batch")]


@pytest.mark.matrix
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("workers", ["1:3", 3])
def test_most_of_lightning_goes_on_when_rank_0_is_killed(jobs, place, workers):
    run = jobs.check(thorough, workers, kills=[place], tolerance=1e-3)
    assert_no_step_lost(run)
    assert run.column("step")[-1] == run.result["progress"][0] < 36, "it must stop early"
    assert run.column("world_size")[-1] == 3
    assert f"Epoch {run.result['progress'][1] - 1}" in run.stdout, "the new rank 0 shows no progress"


def test_rank_0_may_move_to_another_machine(jobs, cluster):
    files, expected = jobs.on_machines(cluster, thorough, "after a batch"), plain(thorough)
    result, of_one_node = torch.load(files / "result.pt", weights_only=False), {"board": None, "files": None}
    assert_alike(result | of_one_node, expected | of_one_node, 1e-3)

    assert all((files / each).exists() for each in expected["files"])
    assert_alike(rows_of(files / "logs/lightning_logs/version_0/metrics.csv"), expected["rows"], 1e-3)
    assert_alike(scalars_in(files / "board/lightning_logs/version_0"), expected["board"], 1e-3)


def simple(setting, data=None, **options):
    trainer = make_trainer(setting, **options)
    trainer.fit(Simple(setting), *loaders(setting, **data or {}))
    return outcome(setting, trainer)


def with_dropout(setting):
    module, trainer = Simple(setting), make_trainer(setting)
    module.net.insert(2, nn.Dropout(0.3))
    trainer.fit(module, *loaders(setting, shuffle=True))
    return outcome(setting, trainer)


def test_exact_mode_ends_with_the_same_bits_after_kills(jobs):
    calm = jobs.train(with_dropout, trainer__exact=True).result
    assert_same_bits(
        jobs.train(with_dropout, kills=["in a pass", "in validation"], trainer__exact=True).result, calm
    )


def test_the_end_is_run_again_if_rank_0_is_lost_after_training(jobs):
    assert jobs.check(simple, kills=["after training"]).column("step") == list(range(1, 22))


CLIPPED = {"limit_train_batches": 5, "gradient_clip_val": 0.1}


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({"max_steps": 11, "limit_val_batches": 2, "check_val_every_n_epoch": 2}, {"trainer__zero_stage": 0}),
        pytest.param(CLIPPED, {"trainer__zero_stage": 2}, marks=pytest.mark.slow),
        (CLIPPED, {"trainer__zero_stage": 3}),
        ({"data": {"drop_last": True, "num_workers": 1}, "precision": "64-true"}, {}),
    ],
    ids=["limits", "stage 2", "stage 3", "drop_last"],
)
def test_the_trainers_options_count(jobs, given, settings):
    assert_no_step_lost(jobs.check(simple, given=given, kills=["in a pass"], **settings))


def mixed(setting, precision):
    scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=4) if precision == "16-mixed" else None
    trainer = make_trainer(setting, plugins=MixedPrecision(precision, "cpu", scaler), gradient_clip_val=0.5)
    module, seen = Simple(setting), []
    module.net[0].register_forward_hook(lambda *arguments: seen.append(str(arguments[-1].dtype)))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    trainer.fit(module, *loaders(setting))
    return outcome(
        setting, trainer, dtype=seen[-1], has_overflowed=bool(scaler) and scaler.get_scale() < 2**20
    )


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(jobs, precision):
    result = jobs.check(mixed, given={"precision": precision}, kills=["in a pass"], tolerance=0.2).result
    assert result["has_overflowed"] == (precision == "16-mixed")


# Data


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


class Tagger(Simple):
    """Its loss is a mean over the labels that are not masked, and its batches are padded."""

    def loss_of(self, batch):
        return F.cross_entropy(self(batch[0]).transpose(1, 2), batch[1]) + 0 * super().loss_of(
            [batch[0][:, 0], batch[1][:, 0].abs() % 3]
        )


def pad(rows):
    pad_sequence = nn.utils.rnn.pad_sequence
    return pad_sequence([x for x, _ in rows], True), pad_sequence([y for _, y in rows], True, -100)


class Paired(Simple):
    def training_step(self, batch, batch_idx):
        return self.loss_of(batch["first"]) + self.loss_of(batch["second"])


class Growing(Simple):
    def train_dataloader(self):
        return DataLoader(samples(40 + 20 * self.current_epoch, self.current_epoch), 4 * self.scale)


class Mixup(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0] = (batch[0] + batch[0].flip(0)) / 2


def varied_data(setting, kind):
    size, trainer = (
        4 * setting.scale,
        make_trainer(
            setting, [Mixup()] * (kind == "mixup"), reload_dataloaders_every_n_epochs=int(kind == "reloaded")
        ),
    )
    module = {"padded": Tagger, "paired": Paired, "reloaded": Growing}.get(kind, Simple)(setting)
    module.scale = setting.scale
    texts = [samples(1 + index * 5 % 7, index).tensors for index in range(50)]
    data = {
        "stream": [DataLoader(Stream(74), size), DataLoader(Stream(21), 4)],
        "padded": [DataLoader(texts, size, collate_fn=pad)],
        "paired": [{"first": DataLoader(samples(72), size), "second": DataLoader(samples(36, 1), size)}],
        "reloaded": [],
        "mixup": loaders(setting),
    }
    trainer.fit(module, *data[kind])
    result = outcome(setting, trainer)
    result["metrics"].pop("train_loss_epoch", None) if kind == "padded" else None
    return result


@pytest.mark.parametrize("kind", ["stream", "padded", "paired", "reloaded", "mixup"])
def test_data_of_other_kinds(jobs, kind):
    run = jobs.check(varied_data, given={"kind": kind}, kills=["in a pass"])
    assert run.column("world_size")[-1] == 3


class Metered(Simple):
    def on_validation_epoch_start(self):
        self.smoothed = 0.0

    def validation_step(self, batch, batch_idx):
        self.smoothed = 0.9 * self.smoothed + float(self.loss_of(batch))
        self.log("smoothed", self.smoothed)


def metered(setting):
    trainer = make_trainer(setting)
    trainer.fit(Metered(setting), *loaders(setting))
    return outcome(setting, trainer)


def test_a_validation_step_that_depends_on_the_one_before_is_run_by_every_worker(jobs):
    assert "runs validation_step for all the batches, since it sets smoothed" in jobs.check(metered).stderr


# Manual optimization


class GAN(L.LightningModule):
    def __init__(self, setting):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = (
            nn.Linear(4, 4),
            nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)),
        )
        self.automatic_optimization, self._kill = False, setting.kill

    def training_step(self, batch):
        real, fake = batch[0] + 1, self.generator(batch[0].flip(1))
        for optimizer, name in zip(self.optimizers(), ["critic", "generator"], strict=True):
            self.toggle_optimizer(optimizer)
            if name == "critic":
                loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
            else:
                loss = F.softplus(-self.critic(self.generator(batch[0].flip(1)))).mean()
                self._kill("between the updates", self.global_rank == 1 and self.current_epoch == 2)
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.1)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(name, loss, on_epoch=True)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (self.critic, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)]


def gan(setting, keys=None):
    trainer = make_trainer(setting, keys=keys, max_epochs=4)
    trainer.fit(GAN(setting), loaders(setting)[0])
    return outcome(setting, trainer)


@pytest.mark.parametrize("workers", ["1:3", 3])
def test_a_gan_goes_back_to_its_checkpoint_and_says_so(jobs, workers):
    run = jobs.check(gan, workers, kills=["between the updates"])
    assert "back to its last checkpoint" in run.stderr and run.events("rollback")


def test_a_gans_worker_joins_its_batches(jobs):
    jobs.check(gan, 2, given={"keys": {"batches_per_step": 3}})


# Checkpoints


def saved_and_loaded(setting, path, **options):
    trainer = make_trainer(setting, **options)
    trainer.fit(Simple(setting), *loaders(setting), ckpt_path=path)
    trainer.save_checkpoint("saved.ckpt")
    return outcome(setting, trainer)


@pytest.mark.parametrize("steps", [7, 4], ids=["at an epoch's end", "inside one"])
def test_checkpoints_go_between_plain_lightning_and_troupe(jobs, tmp_path, steps):
    jobs.check(saved_and_loaded, given={"path": None, "max_steps": steps})
    ours, theirs = (
        str(each.rename(each.with_name("first.ckpt")))
        for each in (tmp_path / "saved.ckpt", tmp_path / "plain/saved.ckpt")
    )
    expected = plain(saved_and_loaded, path=theirs)
    assert_alike(plain(saved_and_loaded, path=ours), expected)
    assert_alike(
        jobs.train(saved_and_loaded, given={"path": theirs}, kills=["after a batch"]).result, expected
    )


@pytest.mark.parametrize("steps", [7, 9], ids=["at an epoch's end", "inside one"])
def test_a_job_resumes_on_other_workers(jobs, steps):
    first = jobs.train(simple, given={"max_steps": steps, "limit_val_batches": 0})
    second = jobs.train(simple, 2, "--resume", first.out)
    assert second.column("step") == list(range(steps + 1, 22))
    assert_alike(second.result["weights"], plain(simple)["weights"])


# Workers of its own


def logged(setting, keys=None):
    best, historian = callbacks.ModelCheckpoint(monitor="val_loss"), callbacks.LearningRateMonitor()
    strategy = "auto" if setting.is_plain else troupe.lightning.Strategy(**keys)
    options = {"logger": loggers.CSVLogger("logs"), "log_every_n_steps": 2, "enable_checkpointing": True}
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", max_epochs=2, callbacks=[best, historian], **QUIET | options
    )
    train, val = loaders(setting)
    trainer.fit(Simple(), train, val)
    result = outcome(
        setting,
        trainer,
        state=trainer.optimizers[0].state_dict()["state"],
        best=os.path.relpath(best.best_model_path),
    )
    result["again"] = trainer.validate(dataloaders=val, ckpt_path="best", verbose=False)
    return result | {"rows": rows_of("logs/lightning_logs/version_0/metrics.csv")}


def test_it_starts_its_own_workers(forked_workers):
    assert_alike(logged(Setting(is_plain=False), {"workers": 3}), plain(logged))


@pytest.mark.slow
def test_it_starts_them_on_a_cluster(cluster):
    cluster.add_node("a", 2, env={"TROUPE_PYTHON": sys.executable})
    keys = {"workers": 2, "batches_per_step": 3, "cluster": cluster.file}
    assert_alike(logged(Setting(is_plain=False), keys), plain(logged))


def test_with_no_launcher_it_trains_in_this_process_under_either_name():
    import pytorch_lightning as pl

    class Other(pl.LightningModule):
        training_step, configure_optimizers = Simple.training_step, Simple.configure_optimizers

        def loss_of(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

    expected = plain(simple, limit_val_batches=0)["weights"]
    for package, module in (pl, Other()), (L, Simple()):
        module.net = classifier()
        trainer = package.Trainer(
            strategy=troupe.lightning.Strategy(batches_per_step=3), max_epochs=3, **QUIET
        )
        trainer.fit(module, DataLoader(samples(74), 4))
        assert_alike(module.state_dict(), expected)
    trainer.strategy.loop.close()
