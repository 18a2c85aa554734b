"""Each public function starts jobs and checks their results."""

import copy
import itertools
import os

import torch
import torch.distributed as dist
from elastic.forks import agreed, die, job, meet
from elastic.hazards import Churn
from faults.rank import raises
from torch import nn
from torch.utils.data import DataLoader

import alcoll
import alcoll.torch as hvd

# The first optimizer imports much, which the forks then share.
torch.optim.SGD([torch.zeros(1)])

SAMPLES, BATCH, EPOCHS = 50, 12, 2
_chance = torch.Generator().manual_seed(0)
DATA = torch.utils.data.TensorDataset(
    torch.randn(SAMPLES, 3, generator=_chance).double(),
    torch.randn(SAMPLES, 1, generator=_chance).double(),
)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def values(model):
    return torch.cat([x.flatten() for x in model.state_dict().values()]).tolist()


def close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs))


def _things(seed):
    model = network(seed).append(nn.BatchNorm1d(1).double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        "scaler": torch.GradScaler("cpu", growth_interval=1),
        "extras": [torch.full((2, 3), seed).t(), torch.eye(2).mul(seed + 1).to_sparse()],
        "generator": torch.Generator().manual_seed(seed),
    }


def _step(things, stops_early=False):
    x = torch.randn(4, 3, generator=things["generator"], dtype=torch.float64)
    things["scaler"].scale(things["model"](x).exp().sum()).backward()
    things["scaler"].unscale_(things["optimizer"])
    things["extras"][0] += 1
    if not stops_early:
        things["scaler"].step(things["optimizer"])
        things["scaler"].update()
        things["scheduler"].step()
        things["optimizer"].zero_grad()


def _sync_and_restore(rank):
    held, twin = _things(rank), _things(0)
    parameters, extra = list(held["model"].parameters()), held["extras"][0]
    state = alcoll.elastic.State(**held)
    for _ in range(2):
        _step(twin)
        # The other optimizer has no state yet.
        rank or _step(held)
    state.sync()
    for _ in range(2):
        _step(held)
        _step(held, stops_early=True)
        held["model"].eval()[0].requires_grad_(False)
        held["optimizer"].add_param_group({"params": [torch.zeros(1)]})
        state.restore()
        _step(held)
        _step(twin)
        assert values(held["model"]) == values(twin["model"])
        assert held["scaler"].get_scale() == twin["scaler"].get_scale()
        assert torch.equal(extra, twin["extras"][0])
        assert torch.equal(state.extras[1].to_dense(), torch.eye(2))
        assert list(map(id, state.model.parameters())) == list(map(id, parameters))
        state.commit()
    with raises(TypeError, "state.model", "no values yet"):
        alcoll.elastic.State(model=nn.LazyLinear(1))


def sync_and_restore():
    job(2, _sync_and_restore)


def train(seed, hazard=lambda place, state: None):
    """With a fixed global batch. `hazard` is called at several places of each step."""
    model = network(seed)
    hvd.broadcast_parameters(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    hvd.broadcast_optimizer_state(optimizer)
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), bucket_bytes=8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = alcoll.elastic.Sampler(DATA, global_batch_size=BATCH)
    state = alcoll.elastic.State(
        model=model, optimizer=optimizer, scheduler=scheduler, sampler=sampler, step=0
    )
    # The last layer's buckets are in flight by then.
    model[0].weight.register_hook(lambda _: hazard("backward", state) or None)

    @alcoll.elastic.run
    def fit(state):
        hazard("start", state)
        for epoch in range(sampler.epoch, EPOCHS):
            sampler.set_epoch(epoch)
            for x, y in DataLoader(DATA, batch_sampler=sampler, collate_fn=sampler.collate):
                hazard("forward", state)
                ((model(x) - y).square().sum() * alcoll.size() / BATCH).backward()
                hazard("step", state)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                state.step += 1
                hazard("commit", state)
                state.commit()

    fit(state)
    return values(model)


def one_process():
    """The same in plain torch."""
    model = network(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = alcoll.elastic.Sampler(DATA)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in torch.tensor(list(sampler)).split(BATCH):
            x, y = DATA[batch]
            optimizer.zero_grad()
            ((model(x) - y).square().sum() / BATCH).backward()
            optimizer.step()
            scheduler.step()
    return values(model)


def with_churn(rank):
    places = ["forward", "backward", "step", "commit"]
    return train(rank, Churn(0, 3, places, kills=(1, 2, 6), waits=(4, 8)))


def losses():
    kills = [(0, "backward", 0), (4, "backward", 2), (1, "step", 4), (5, "commit", 7)]

    def main(rank):
        return train(rank, lambda place, state: (rank, place, state.step) in kills and die())

    close(agreed(job(6, main), [0, 1, 4, 5]), job(1, lambda _: one_process())[0])
    assert agreed(job(3, _lost_early), [0]) == -1.5


def _lost_early(rank):
    alcoll.init()
    meet("started")
    rank or die()
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))

    @alcoll.elastic.run
    def step(state):
        (weight * rank).sum().backward()
        optimizer.step()

    step(alcoll.elastic.State(optimizer=optimizer))
    return weight.item()


def _without_a_state(rank, op):
    model, scaler = network(0), torch.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    hvd.DistributedOptimizer(optimizer, op=op, bucket_bytes=8)
    other = nn.Parameter(torch.zeros(1))
    explicit = hvd.DistributedOptimizer(torch.optim.SGD([other]), comm=alcoll.world().dup())
    twin, step = copy.deepcopy(model), 0
    model[0].weight.register_hook(lambda _: die() if (rank, step) == (0, 2) else None)
    while step < 6:
        try:
            scaler.scale(model(DATA[alcoll.rank()][0]).sum()).backward()
            scaler.unscale_(optimizer)
            (rank, step) == (2, 4) and die()
            scaler.step(optimizer)
        except alcoll.PeerError:
            alcoll.regroup()
            continue
        scaler.update()
        optimizer.zero_grad()
        step += 1
        outputs = twin(DATA[: alcoll.size()][0])
        (outputs.sum() if op == "sum" else outputs.mean()).backward()
        torch.optim.SGD(twin.parameters(), lr=0.01).step()
        twin.zero_grad()
        close(values(model), values(twin))
        meet(step)
    with raises(alcoll.Error, "from before the last regroup", "comm="):
        other.sum().backward()
        explicit.step()
    return alcoll.size()


def without_a_state():
    for op in ("avg", "sum"):
        assert agreed(job(4, _without_a_state, op), [0, 2]) == 2


def _data_loader(rank, length, way, workers):
    sampler = alcoll.elastic.Sampler(range(length), batch_size=4 if way == "batches" else None)
    options = {"batch_sampler": sampler} if way == "batches" else {"sampler": sampler}
    options |= {} if way == "batches" else {"batch_size": 4}
    loader = DataLoader(range(length), num_workers=workers, **options)
    state, steps = alcoll.elastic.State(sampler=sampler, seen=[]), itertools.count()

    @alcoll.elastic.run
    def read(state):
        for number, batch in enumerate(loader):
            state.seen += alcoll.allgather(batch).tolist()
            if way == "recorded":
                sampler.record_batch(number, 4)
            if rank == 1 and next(steps) == 2:
                for worker in torch.multiprocessing.active_children():
                    worker.kill()
                die()
            state.commit()

    read(state)
    return sorted(state.seen)


def data_loaders():
    # After two steps of four ranks, three have whole steps and a sample or two left.
    for case in [(57, "plain", 0), (58, "plain", 1), (57, "recorded", 1), (58, "batches", 1)]:
        assert agreed(job(4, _data_loader, *case), [1]) == list(range(case[0])), case

    def dropping(rank):
        sampler = alcoll.elastic.Sampler(range(15))
        return len(list(DataLoader(range(15), 4, sampler=sampler, drop_last=True)))

    assert job(2, dropping) == [1, 1]
    empty = alcoll.elastic.Sampler([{"x": torch.ones(2), "name": "a", "y": 1}]).collate([])
    assert (empty["x"].shape, empty["y"].shape, len(empty["name"])) == ((0, 2), (0,), 0)


def _default_group(rank, is_explicit):
    dist.init_process_group("alcoll")
    model, step = network(rank), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = alcoll.elastic.State(model=model, optimizer=optimizer, step=step)
    model[0].weight.register_hook(
        lambda _: die() if (rank, state.step) in [(0, 2), (1, 3)] else None
    )
    dist.barrier()

    @alcoll.elastic.run
    def fit(state):
        dist.destroy_process_group()
        place = {"rank": alcoll.rank(), "world_size": alcoll.size()} if is_explicit else {}
        dist.init_process_group("alcoll", **place)
        assert (dist.get_rank(), dist.get_world_size()) == (alcoll.rank(), alcoll.size())
        parallel = nn.parallel.DistributedDataParallel(model)
        while state.step < 5:
            x = DATA[:12][0][alcoll.rank() :: alcoll.size()]
            optimizer.zero_grad()
            parallel(x).square().mean().backward()
            optimizer.step()
            state.step += 1
            state.commit()

    fit(state)
    # Another backend needs a store that works.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
    dist.destroy_process_group()
    with raises(ValueError, "is now rank"):
        dist.init_process_group("alcoll", rank=rank, world_size=4)
    return values(model), total.item()


def default_groups():
    twin = network(0)
    for _ in range(5):
        twin.zero_grad()
        twin(DATA[:12][0]).square().mean().backward()
        torch.optim.SGD(twin.parameters(), lr=0.01).step()
    for is_explicit in (False, True):
        weights, total = agreed(job(4, _default_group, is_explicit), [0, 1])
        close(weights, values(twin))
        assert total == 2


def _compiled(rank):
    def function(x):
        return alcoll.allgather(alcoll.allreduce(x, "avg"), out=x.new_empty(alcoll.size()))

    compile = lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)  # noqa: E731
    old = alcoll.world().dup()
    calls, place = compile(function), compile(lambda x: x * alcoll.size() + alcoll.rank())
    on_old, x = compile(lambda x: old.allreduce(x)), torch.full((1,), float(rank))
    assert (calls(x).tolist(), place(x).item(), on_old(x).item()) == ([1] * 3, 4 * rank, 3)
    meet("compiled")
    rank or die()
    with raises(alcoll.PeerError):
        calls(x)
    alcoll.regroup()
    new = alcoll.world().dup()
    assert (calls(x).tolist(), place(x).item()) == ([1.5] * 2, 3 * rank - 1)
    with raises(alcoll.PeerError, "before a regroup"):
        on_old(x)
    old = new
    return on_old(x).item()


def compiled():
    assert agreed(job(3, _compiled), [0]) == 3
