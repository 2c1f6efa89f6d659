"""Datasets that do more than hand out a sample."""

import copy
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import troupe
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from trainer_cases import (
    BATCH,
    Classifier,
    Kill,
    assert_same,
    samples,
    sgd,
    train_plainly,
    trainer,
)

pytestmark = pytest.mark.usefixtures("forked_workers", "seeded")

MIB = 2**20


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


class Tally(nn.Module):
    """Each weight counts the times that one sample was trained on."""

    def __init__(self, count):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(count))

    def training_step(self, batch, batch_idx):
        return -self.seen[batch].mean()

    def configure_optimizers(self):
        return sgd(self.parameters(), BATCH)

    def train_dataloader(self):
        share = range(self.trainer.global_rank, len(self.seen), self.trainer.world_size)
        return DataLoader(Stream(share), BATCH)


def test_data_that_splits_itself_by_rank_is_not_split_again():
    """A loader that takes its share by `global_rank` and `world_size` leaves no sample out."""
    module = Tally(32)
    trainer(workers=2, max_epochs=1).fit(module)
    assert (module.seen / module.seen.max()).tolist() == pytest.approx([1] * 32)


class Told(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.items, len(self)))


def test_a_dataset_with_set_epoch_is_told_each_epoch():
    """A stream that shuffles by the epoch that it was told gives another order in each."""
    module, data = Classifier(), Told(samples())
    plain = train_plainly(copy.deepcopy(module), copy.deepcopy(data), epochs=3)
    trainer(max_epochs=3).fit(module, data)
    assert_same(module, plain)


class Stateful(Stream):
    """Each pass has an order of its own. It can save how far it has come, as torchdata's streams do."""

    epoch, position, is_restored = -1, 0, False

    def __iter__(self):
        if not self.is_restored:
            self.epoch, self.position = self.epoch + 1, 0
        self.is_restored = False
        for item in random.Random(self.epoch).sample(self.items, len(self))[self.position :]:
            self.position += 1
            yield item

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state, is_restored=True)


def test_a_stream_goes_on_after_a_resume():
    """The resumed job trains on what the stream would have given next, and not on its first epoch again."""
    module, data = Classifier(), Stateful(samples())
    plain = train_plainly(copy.deepcopy(module), copy.deepcopy(data), epochs=3)
    first = trainer(max_steps=6, checkpoint={"every_steps": 6})
    first.fit(copy.deepcopy(module), copy.deepcopy(data))
    trainer(max_epochs=3).fit(module, data, resume=first.out)
    assert_same(module, plain)


def test_a_newcomer_reads_a_stream_where_the_others_do():
    """The worker that replaces a killed one takes its share of the same samples as the survivor."""
    module, data, kill = Classifier(), Stateful(samples()), Kill("step 7")
    plain = train_plainly(copy.deepcopy(module), copy.deepcopy(data), epochs=3)
    trainer(workers=2, mirrors=1, max_epochs=3, callbacks=kill).fit(module, data)
    assert kill.mark.exists()
    assert_same(module, plain)


class Mapped(Dataset):
    def __init__(self, path, size):
        self.rows = np.memmap(path, np.float32, "w+", shape=(size // 16, 4))  # sparse, so it takes no room

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor(self.rows[index]), index % 3


class Footprint(troupe.Callback):
    """The worker's own memory, and the caller's temporary files."""

    def __init__(self, scratch):
        self.scratch = scratch

    def on_train_epoch_end(self, trainer, module):
        memory = 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        files = sum(each.lstat().st_blocks * 512 for each in self.scratch.rglob("*"))
        trainer.log("mib", (memory + files) / MIB)


def test_a_memory_mapped_dataset_is_not_copied(monkeypatch, tmp_path):
    """A numpy.memmap, which may be larger than memory, costs no memory or temporary file of its size."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def footprint(mib):
        run = trainer(max_epochs=1, callbacks=Footprint(scratch))
        run.fit(Classifier(), Mapped(tmp_path / f"{mib}.bin", mib * MIB))
        return run.callback_metrics["mib"]

    assert footprint(128) - footprint(1) < 64


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(4), 0


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)


def test_an_endless_validation_stream_is_cut_short_or_refused(monkeypatch):
    run = trainer(max_steps=4, limit_val_batches=2)
    run.fit(Validated(), samples(), Endless())
    assert run.global_step == 4 and "val_loss" in run.callback_metrics

    monkeypatch.setattr("troupe._fit.data.COUNTING_S", 0.01)
    with pytest.raises(troupe.Refused, match="may be endless.*limit_val_batches"):
        trainer(max_steps=4).fit(Validated(), samples(), Endless())
