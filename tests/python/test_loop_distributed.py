"""torch.distributed under a Loop: between steps, through a loss, for a newcomer, and inside a pass."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
import troupe
from harness import BACKENDS
from looping import (
    assert_close,
    assert_no_step_lost,
    assert_same_bits,
    classifier,
    die_once,
    ingredients,
    loss_of,
    plain,
    samples,
    train_step,
)
from torch import nn
from torch.distributed import ReduceOp
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def refused(pattern, error=troupe.Refused):
    return pytest.raises(error, match=pattern)


def total(value):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor.item()


# Between steps


def check_reductions(rank, size):
    rows = torch.tensor([[each + 1, 6 - each, 3] for each in range(size)])
    for op, expected in (
        (ReduceOp.SUM, rows.sum(0)),
        (ReduceOp.AVG, rows.double().mean(0)),
        (ReduceOp.PRODUCT, rows.prod(0)),
        (ReduceOp.MIN, rows.amin(0)),
        (ReduceOp.MAX, rows.amax(0).bfloat16()),
        (ReduceOp.BAND, torch.tensor({1: [1, 6, 3], 3: [0, 4, 3]}[size])),
        (ReduceOp.BOR, torch.tensor({1: [1, 6, 3], 3: [3, 7, 3]}[size])),
        (ReduceOp.BXOR, torch.tensor({1: [1, 6, 3], 3: [0, 7, 3]}[size])),
        (dist._make_nccl_premul_sum(0.5), rows.sum(0) / 2),
        (ReduceOp.SUM, rows.sum(0).cfloat()),
    ):
        ours = rows[rank].to(expected.dtype, copy=True)
        work = dist.all_reduce(ours, op, async_op=True)
        assert work.wait() and work.is_completed() and work.get_future().value()
        assert_same_bits(ours, expected)

    weight = nn.Parameter(rows[rank].float())
    dist.reduce(weight, size - 1)
    assert_same_bits(weight.data, (rows.sum(0) if rank == size - 1 else rows[rank]).float())

    ours = torch.zeros(3, dtype=torch.long)
    dist.reduce_scatter(ours, list(rows * (rank + 1)))
    assert_same_bits(ours, rows[rank] * sum(range(size + 1)))
    dist.reduce_scatter_tensor(ours, (rows * (rank + 1)).flatten(), ReduceOp.MAX)
    assert_same_bits(ours, rows[rank] * size)


def check_movements(rank, size):
    rows, root = torch.arange(size * size * 2.0).view(size, size, 2), size - 1
    for move, expected in (
        (lambda out: dist.all_gather(list(out), rows[rank]), rows),
        (lambda out: dist.all_gather_into_tensor(out.view(-1, 2), rows[rank]), rows),
        (
            lambda out: dist.gather(rows[rank], list(out) if rank == root else None, root),
            rows * (rank == root),
        ),
        (lambda out: dist.broadcast(out.add_(rank).mT, root), torch.full_like(rows, root)),
        (lambda out: dist.scatter(out, list(rows) if rank == root else None, root), rows[rank]),
        (lambda out: dist.all_to_all(list(out), list(rows[rank])), rows[:, rank]),
        (lambda out: dist.all_to_all_single(out, rows[rank]), rows[:, rank]),
        (lambda out: out.copy_(functional.all_reduce(rows[rank], "sum", dist.group.WORLD)), rows.sum(0)),
        (lambda out: out.copy_(functional.all_gather_tensor(rows[rank, None], 0, dist.group.WORLD)), rows),
    ):
        move(out := torch.zeros(expected.shape))
        assert_same_bits(out, expected)

    uneven = torch.zeros(size * (rank + 1))
    sizes = [each + 1 for each in range(size)]
    dist.all_to_all_single(uneven, torch.full([sum(sizes)], float(rank)), [rank + 1] * size, sizes)
    assert uneven.tolist() == [each for each in range(size) for _ in range(rank + 1)]

    leaf = torch.ones(2, requires_grad=True)
    (sum(differentiable.all_gather(leaf)) * (rank + 1) + differentiable.all_reduce(leaf)).sum().backward()
    assert leaf.grad.tolist() == [sum(sizes) + size] * 2


def check_objects(rank, size):
    names, root, found = ["x" * each for each in range(size)], size - 1, [None] * size
    dist.all_gather_object(found, names[rank])
    assert found == names
    dist.gather_object(names[rank], found := [None] * size if rank == root else None, dst=root)
    assert found == (names if rank == root else None)
    dist.broadcast_object_list(found := [names[rank], rank], src=root)
    assert found == [names[root], root]
    dist.scatter_object_list(found := [None], names if rank == root else None, src=root)
    assert found == [names[rank]]
    dist.distributed_c10d.all_gather_object(
        found := [None] * size, names[rank]
    )  # as imported before the Loop
    assert found == names


def check_refusals(loop, model, rank, size):
    with refused("send and recv"):
        dist.isend(torch.ones(1), (rank + 1) % size)
    with refused("DistributedDataParallel does not go with a Loop"):
        nn.parallel.DistributedDataParallel(model)
    with refused("DeviceMesh does not go with a Loop"):
        dist.init_device_mesh("cpu", (size,))
    with refused("all_reduce.* inside loop.map's function"):
        loop.map(total, [1.0] * size)
    with refused(f"places for {size + 1} workers, but the group has {size}", troupe.GroupChanged):
        dist.all_gather_into_tensor(torch.zeros(size + 1), torch.ones(1))
    if size > 1:
        with refused("in a child process"):
            list(DataLoader([1], batch_size=None, collate_fn=total, num_workers=1))
        with refused(r"new_group\(\[0\]\)"):
            dist.new_group([0])
        with refused("DistributedSampler would split the data a second time"):
            loop.map(len, DataLoader(samples(), sampler=DistributedSampler(samples())))
        with refused(r"output is float32\[\d\], but a worker gave"):
            dist.all_gather(list(torch.zeros(size, rank + 1)), torch.ones(rank + 1))


def every_collective(make_loop):
    warnings.simplefilter("ignore", FutureWarning)
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    dist.init_process_group("nccl")
    rank, size = dist.get_rank(), dist.get_world_size()
    assert (rank, size) == (loop.rank, loop.world_size)
    dist.barrier(dist.new_group(backend="gloo"))
    dist.monitored_barrier()
    for check in check_reductions, check_movements, check_objects:
        check(rank, size)
    for step in loop.steps(2):
        train_step(step, model, optimizer)
        assert total(1) == size
    check_refusals(loop, model, rank, size)
    dist.destroy_process_group()
    return size


def test_every_collective_works_or_is_refused_by_name(programs):
    assert programs.train(every_collective, 3).result == 3


def test_alone_each_loop_has_a_group_of_one_while_it_is_open():
    def make(*arguments):
        loops.append(troupe.Loop(*arguments))
        return loops[-1]

    loops, original = [], dist.all_gather
    make(*ingredients())
    assert dist.is_initialized() and every_collective(make) == 1
    make(*ingredients()).close()
    assert not dist.is_initialized() and dist.all_gather is original
    dist.destroy_process_group()


def test_alone_a_program_keeps_its_own_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        troupe.Loop(*ingredients()).close()
        assert dist.get_backend() == "gloo"
    finally:
        dist.destroy_process_group()


def mistaken(make_loop, mistake):
    if mistake == "its own group":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        for batch in step:
            if mistake == "in a pass":
                total(1)
            step.backward(loss_of(model, batch))
        if mistake == "other shapes":
            dist.all_reduce(torch.ones(loop.rank + 1))


@pytest.mark.parametrize(
    "mistake, workers, message",
    [
        ("its own group", 2, "remove that call, since the Loop initialises torch.distributed"),
        ("in a pass", "1:2", "all_reduce(SUM, int64[]) was called inside a pass"),
        ("other shapes", 2, "torch.distributed.all_reduce(SUM, float32["),
    ],
)
def test_a_mistake_ends_the_job_and_is_named(programs, mistake, workers, message):
    assert message in programs.failure(mistaken, workers, given={"mistake": mistake}, backend=BACKENDS[-1])


class SplitByRank(IterableDataset):
    def set_epoch(self, epoch):
        assert dist.get_world_size() == 1

    def __iter__(self):
        assert total(1) == 1
        return iter(torch.arange(12.0)[dist.get_rank() :: dist.get_world_size()])


def splits_its_data(make_loop):
    model = nn.Linear(1, 1, bias=False)
    loader = DataLoader(SplitByRank(), batch_size=2)
    loop = make_loop(model, torch.optim.SGD(model.parameters()), loader, batches_per_step=6)
    for step in loop.steps():
        for batch in step:
            step.backward(model(batch[:, None]).mean())
    seen = loop.map(torch.Tensor.tolist, DataLoader(SplitByRank(), batch_size=2, num_workers=1))
    return model.weight.grad.item(), sum(seen, [])


def test_data_that_splits_itself_by_rank_is_not_split_again(programs):
    assert programs.train(splits_its_data, 2).result == (5.5, list(range(12)))


# Through a loss


def loses_its_workers(make_loop):
    """Between two steps, where no newcomer enters, each of five dies just before another collective."""

    def lose(rank, name):
        if loop.rank == rank:
            die_once(name)

    def places():
        return list(torch.zeros(dist.get_world_size(), 1))

    def make_collectives():
        lose(1, "all_reduce")
        assert total(1) == dist.get_world_size() == 5

        value = torch.tensor(7 if loop.is_main else 0)
        lose(0, "broadcast")
        dist.barrier()
        with refused("none of them had the rank 0", troupe.GroupChanged):
            dist.broadcast(value, 0)
        dist.broadcast_object_list(found := [7 if loop.is_main else None])
        assert found == [7]

        ranks = [None] * dist.get_world_size()
        lose(1, "all_gather_object")
        dist.all_gather_object(ranks, dist.get_rank())
        assert ranks == [0, 2, 3]

        ranks = places()  # before a barrier, as in torchmetrics
        lose(0, "all_gather")
        dist.barrier()
        dist.all_gather(ranks, torch.tensor([float(dist.get_rank())]))
        assert torch.cat(ranks).tolist() == [0, 1]

        lose(1, "a second all_gather")
        with refused("places for 2 workers, but the group has 1", troupe.GroupChanged):
            dist.all_gather(places(), torch.ones(1))

    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader, batches_per_step=6)
    for step in loop.steps():
        train_step(step, model, optimizer)
        if step.index == 0 and dist.is_initialized():
            make_collectives()
    return model.state_dict()


def test_after_a_loss_a_collective_is_answered_by_the_rest_or_raises_on_all(programs):
    kills = "all_reduce", "broadcast", "all_gather_object", "all_gather", "a second all_gather"
    run = programs.train(loses_its_workers, "1:6", kills=kills, trainer__zero_stage=0)
    assert_close(run.result, plain(loses_its_workers))
    assert_no_step_lost(run)
    assert "follows a change of workers, so it covers the 5 that are here" in run.stderr


def is_answered_from_the_record(make_loop):
    """A worker dies at the top, so that its replacement finds answers of three workers and of two."""

    def ask():
        pids = list(torch.zeros(dist.get_world_size(), dtype=torch.long))
        dist.all_gather(pids, torch.tensor(os.getpid()))
        dist.broadcast_object_list(name := [f"run {os.getpid()}" if dist.get_rank() == 0 else None])
        return [each.item() for each in pids], name, total(1.0) / dist.get_world_size()

    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    answers = [ask()]
    if loop.rank == 2:
        die_once("at the top")
    answers.append(ask())
    if loop.global_step > 0:
        assert total(2) == 2 * dist.get_world_size()  # which the others did not make

    for _ in loop.epochs():
        of_epoch = ask()
        for step in loop.steps():
            train_step(step, model, optimizer)
        dist.all_gather_object(everyones := [], (answers, of_epoch))
        assert everyones == [(answers, of_epoch)] * len(everyones)
        if len(everyones) == 3:
            return [(len(pids), mean) for pids, _, mean in answers]


def test_a_newcomer_is_answered_from_the_record_at_the_records_size(programs):
    assert programs.train(is_answered_from_the_record, kills=["at the top"]).result == [(3, 1), (2, 1)]


# Inside a pass


def normalised(x, all_reduce):
    """Synchronised batch norm, as far as the collectives go."""
    count = all_reduce(torch.tensor(float(len(x))))
    centred = x - all_reduce(x.sum(0)) / count
    return centred / (all_reduce(centred.square().sum(0)) / count + 1e-3).sqrt()


def loss_with_peers(model, batch, all_reduce, all_gather):
    """Each sample is also pushed away from the round's others. Only the last batch may be short."""
    hidden = normalised(model[:2](batch[0]), all_reduce)
    padded = nn.functional.pad(hidden, (0, 0, 0, -len(hidden) % 4))
    contrast = (hidden @ all_gather(padded).T / 9).logsumexp(1).mean()
    return nn.functional.cross_entropy(model[2:](hidden), batch[1]) + contrast


def gathered(tensor):
    return torch.cat(differentiable.all_gather(tensor))


SAMPLES = 42  # so an epoch's last step has a round of two batches, one of them short


def in_one_process():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for batch in DataLoader(samples(SAMPLES), batch_size=12):
            loss_with_peers(model, batch, lambda x: x, lambda x: x).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def with_peers(make_loop):
    def point(name):
        if loop.rank == 1 and loop.global_step == steps[name]:
            die_once(name)

    warnings.simplefilter("ignore", FutureWarning)
    steps = {"in forward": 1, "in backward": 2, "in a short round": 3}
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = make_loop(model, optimizer, DataLoader(samples(SAMPLES), batch_size=4))
    model[2].weight.register_hook(lambda _: point("in backward"))
    for _ in loop.epochs(2):
        for step in loop.steps():
            for batch in step:
                assert dist.get_world_size() == (2 if step.index == 3 else 3)
                point("in forward")
                point("in a short round")
                step.backward(loss_with_peers(model, batch, differentiable.all_reduce, gathered))
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def test_collectives_in_a_pass_see_the_whole_round_and_keep_their_bits_through_kills(programs):
    settings = {"trainer__exact": True}
    calm = programs.train(with_peers, 3, **settings).result
    assert_close(calm, in_one_process())

    run = programs.train(with_peers, 3, kills=["in forward", "in backward", "in a short round"], **settings)
    assert_same_bits(run.result, calm)
    assert_no_step_lost(run)


WEIGHTS = 3, 0, 7


def centred_loss(model, batch, mean_of):
    hidden = model[:2](batch[0])
    return nn.functional.cross_entropy(model[2:](hidden - mean_of(hidden)), batch[1])


def weighs_its_batches(make_loop):
    def mean_of(hidden):
        return differentiable.all_reduce(hidden.mean(0), ReduceOp.AVG)

    model, optimizer, loader = ingredients(12)
    loop = make_loop(model, optimizer, loader)
    for step in loop.steps():
        for batch in step:
            step.backward(centred_loss(model, batch, mean_of), WEIGHTS[loop.rank])
    return [each.grad for each in model.parameters()]


def test_a_gradient_that_crosses_workers_has_the_weight_of_its_loss(programs):
    model, _, loader = ingredients(12)
    mean = model[:2](loader.dataset.tensors[0]).mean(0)
    losses = torch.stack([centred_loss(model, batch, lambda _: mean) for batch in loader])
    expected = torch.autograd.grad(
        losses @ torch.tensor(WEIGHTS).float() / sum(WEIGHTS), [*model.parameters()]
    )
    assert_close(programs.train(weighs_its_batches, 3).result, expected)


def first_collective_in_backward(make_loop):
    """It comes when some gradients are already on their way, and from the second step on."""
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader, batches_per_step=3)
    if dist.is_initialized():
        compiled_size = torch.compile(lambda: torch.tensor(dist.get_world_size()), backend="eager")

        @model[2].weight.register_hook
        def meet(_):
            assert loop.global_step == 0 or total(1) == compiled_size()

    for step in loop.steps():
        train_step(step, model, optimizer)
    return model.state_dict()


def test_the_first_collective_of_a_pass_may_be_in_backward(programs):
    run = programs.train(first_collective_in_backward, 2, trainer__zero_stage=2, backend=BACKENDS[-1])
    assert_close(run.result, plain(first_collective_in_backward))


def broadcasts_its_rate(make_loop):
    model, optimizer, loader = ingredients()
    loop = make_loop(model, optimizer, loader)
    for epoch in loop.epochs(3):
        rate = torch.tensor(0.01 / (epoch + 1) if loop.is_main else 0.0)
        if loop.is_main and epoch == 2:
            die_once("the root")
        if dist.is_initialized():
            dist.broadcast(rate, 0)
        optimizer.param_groups[0]["lr"] = rate.item()
        for step in loop.steps():
            train_step(step, model, optimizer)
    return model.state_dict()


def test_a_program_that_cannot_go_on_without_a_lost_root_goes_back_to_its_checkpoint(programs):
    run = programs.train(broadcasts_its_rate, kills=["the root"])
    assert_close(run.result, plain(broadcasts_its_rate))
    assert len(run.events("rollback")) == 1
