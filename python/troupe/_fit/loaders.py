"""Makes a Loop's loaders of a Trainer's data. A batch is a whole step, which is cut into passes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, default_collate

from .. import _engine
from .._loop.batches import Prefetcher
from .._loop.launch import Launch
from .._loop.source import Counted, SplitLoader
from ..errors import Refused
from .data import Data, count_samples, is_stream
from .plan import Plan, Preview


class OrderSeeds:
    """A job that resumes goes on with its checkpoint's."""

    def __init__(self, seed: int, shuffle_seed: int) -> None:
        self._given = self.seed = seed
        self.shuffle_seed = shuffle_seed

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "shuffle_seed": self.shuffle_seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self._given not in (0, state["seed"]):
            raise Refused(f"trainer.seed is {self._given} here, but {state['seed']} in the checkpoint")
        vars(self).update(state)


class ShuffledOrder:
    """That of a job file's data, which depends on the seeds and the epoch alone."""

    def __init__(self, count: int, lane: int, seeds: OrderSeeds, drops_some: bool, batch_size: int) -> None:
        self._count, self._lane, self._seeds = count, lane, seeds
        self._used = count - count % batch_size if drops_some else count
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._used

    def __iter__(self) -> Iterator[int]:
        seed, lane, epoch = self._seeds.seed, self._lane, self._epoch
        order = np.frombuffer(_engine.shuffled(seed, lane, epoch, self._used), np.int64)
        if self._used < self._count:  # so that each epoch drops others
            order = (order + hash((seed, epoch, lane)) % self._count) % self._count
        if self._seeds.shuffle_seed:
            order = np.random.default_rng([self._seeds.shuffle_seed, lane]).permutation(self._count)[order]
        yield from order.tolist()


class Chain(IterableDataset[Any]):
    def __init__(self, sources: list[Any]) -> None:
        self.datasets = sources

    def __iter__(self) -> Iterator[Any]:
        for source in self.datasets:
            yield from source if is_stream(source) else (source[index] for index in range(len(source)))


class SizedChain(Chain):
    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def joined(sources: list[Any]) -> Any:
    if len(sources) == 1 and (isinstance(sources[0], IterableDataset) or not is_stream(sources[0])):
        return sources[0]
    if not any(map(is_stream, sources)):
        return ConcatDataset(sources)
    return SizedChain(sources) if all(hasattr(each, "__len__") for each in sources) else Chain(sources)


@dataclass
class Splitter:
    """Cuts a step's samples into as many passes for each worker. In exact mode the workers do not count."""

    workers: int
    micro_batch_size: int | None
    is_exact: bool

    def __call__(self, items: list[Any]) -> list[list[Any]]:
        count, most = len(items), self.micro_batch_size or len(items)
        if self.is_exact:
            return [items[first : first + most] for first in range(0, count, most)]
        parts = min(count, self.workers * -(-count // (self.workers * most)))
        return [
            items[-(-count * index // parts) : -(-count * (index + 1) // parts)] for index in range(parts)
        ]


@dataclass
class SplittingCollate:
    split: Splitter
    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> list[Counted]:
        return [Counted(self.collate(each), len(each)) for each in self.split(samples)]


@dataclass
class LanePart(Counted):
    weight: float | None  # in place of its samples
    factor: float  # of its gradient


class Lanes:
    """Loaders that are read side by side, and may run out at different steps."""

    def __init__(self, loaders: list[Any], count: int, divide_by: str, must_end_together: bool) -> None:
        self.datasets, self._count = loaders, count
        self._divide_by, self._must_end_together = divide_by, must_end_together

    def __len__(self) -> int:
        return max(map(len, self.datasets))

    def __iter__(self) -> Iterator[list[Counted]]:
        for shares in itertools.zip_longest(*self.datasets):
            if self._must_end_together and None in shares:
                raise RuntimeError(
                    f"lane {shares.index(None)} ran out before the others, "
                    "and join.throw_on_early_termination is set"
                )
            present = [share for share in shares if share]
            divisors = {"initial_world_size": self._count, "active_world_size": len(present)}
            lanes = divisors.get(self._divide_by)
            yield [
                LanePart(
                    part.batch,
                    part.samples,
                    lanes and part.samples / samples,
                    len(present) / (lanes or len(present)),
                )
                for share in present
                for samples in [sum(each.samples for each in share)]
                for part in share
            ]


def parts_in(item: Counted) -> list[Counted]:
    return list(item.batch)


class Loaders:
    def __init__(self, plan: Plan, launch: Launch) -> None:
        self._plan, self._setting = plan, launch.setting
        self.workers = launch.workers()[1]
        self.seeds = OrderSeeds(self._setting("trainer.seed", 0), plan.shuffle_seed)
        self.lanes = self.workers if self._setting("data.shard") == "by_file" else 1
        self.batch_size: int = self._setting("trainer.batch_size") or 0
        micro_batch_size, is_exact = self._setting("trainer.micro_batch_size"), self._setting("trainer.exact")
        self._split = Splitter(self.workers // self.lanes, micro_batch_size, is_exact)
        if self.batch_size % self.lanes:
            raise Refused(
                f"batch_size must be a multiple of the {self.lanes} workers, which each have a lane"
            )

    def _loader(self, data: Data, sources: list[Any], batch_size: int, **changes: Any) -> DataLoader[Any]:
        given = data.loader
        settings = {} if given is None else {name: getattr(given, name) for name in Prefetcher.SETTINGS}
        if given is not None and data.has_own_order:
            settings |= {"batch_sampler": given.batch_sampler, "generator": given.generator}
        else:
            settings |= {"batch_size": batch_size, "drop_last": given is not None and given.drop_last}
        return DataLoader(joined(sources), **settings | changes)

    def _lane(self, lane: int, is_collated_whole: bool) -> DataLoader[Any]:
        data, size = self._plan.train, self.batch_size // self.lanes
        sources, changes = data.sources[lane :: self.lanes], dict[str, Any]()
        if self._setting("data.shuffle") and not data.has_own_order:
            drops = data.loader is not None and data.loader.drop_last
            changes["sampler"] = ShuffledOrder(sum(map(len, sources)), lane, self.seeds, drops, size)
        if is_collated_whole:
            collate = default_collate if data.loader is None else data.loader.collate_fn
            changes["collate_fn"] = SplittingCollate(self._split, collate)
        return self._loader(data, sources, size, **changes)

    @functools.cached_property
    def train(self) -> SplitLoader:
        data = self._plan.train
        if self.lanes > 1:
            loaders = [self._lane(lane, True) for lane in range(min(self.lanes, len(data.sources)))]
            join = self._setting("join.divide_by"), self._setting("join.throw_on_early_termination")
            return SplitLoader(Lanes(loaders, self.lanes, *join), parts_in)
        return SplitLoader(self._lane(0, data.has_streams), parts_in if data.has_streams else self._split)

    @functools.cached_property
    def val(self) -> DataLoader[Any] | None:
        """Its batches are dealt whole, so a dataset's are as large as a training pass's."""
        data, whole = self._plan.val, self.batch_size
        share = whole if self._split.is_exact else -(-whole // self.workers)
        size = data.batch_size or min(share, self._split.micro_batch_size or share)
        return self._loader(data, data.sources, size) if data.sources else None

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        """A stream with no length is counted, but not past the job's last step."""
        try:
            return len(self.train)
        except TypeError:
            data, size = self._plan.train, self.batch_size // self.lanes
        remedy = "give it __len__ or set max_steps, since the steps must be counted"
        steps = self._setting("trainer.max_steps")
        counts = [count_samples(each, steps and steps * size, remedy) for each in data.sources]
        longest = max(sum(counts[lane :: self.lanes]) for lane in range(self.lanes))
        return longest // size if data.loader is not None and data.loader.drop_last else -(-longest // size)

    @property
    def total_steps(self) -> int:
        epochs, steps = self._setting("trainer.max_epochs"), self._setting("trainer.max_steps")
        return int(min(limit for limit in (epochs and epochs * self.steps_per_epoch, steps) if limit))


class CountingPreview(Preview):
    """For configure_optimizers, which may ask how many steps there will be."""

    def __init__(self, task: Any, job: Any, loaders: Loaders) -> None:
        super().__init__(task, job)
        self._loaders = loaders

    @property
    def num_training_batches(self) -> int:
        return self._loaders.steps_per_epoch

    @property
    def estimated_stepping_batches(self) -> int:
        return self._loaders.total_steps
