"""Jobs that use `hvd.elastic` for torch as Horovod's docs teach."""

import itertools
import os
import sys

import torch

# Its first optimizer would import this, in every forked rank.
import torch._dynamo
from elastic.forks import agreed, die, job, meet
from elastic.hazards import await_size, once
from faults.rank import raises
from launch.steps import post
from torch.utils.data import DataLoader

import horovod.torch as hvd
from alcoll import _native
from horovod.torch.elastic import state as states

# It divides among 1, 2 and 3 ranks, so their number does not change the result.
BATCH, BATCHES, EPOCHS = 6, 5, 2
DATA = torch.randn(BATCHES, BATCH, 4, generator=torch.Generator().manual_seed(0)).double()


def network(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)]
    model = torch.nn.Sequential(*layers).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.05)


def loss_of(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def values(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def one_process():
    model, optimizer = network(0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for x in [*DATA] * EPOCHS:
        optimizer.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
        scheduler.step()
    return values(model)


def train_by_batches(hazard, **options):
    hvd.init()
    model, optimizer = network(seed=hvd.rank())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, epoch=0, batch=0)

    @hvd.elastic.run
    def train(state):
        for state.epoch in range(state.epoch, EPOCHS):  # noqa: B020
            for state.batch in range(state.batch, BATCHES):  # noqa: B020
                step = state.epoch * BATCHES + state.batch
                hazard("start", step, state)
                state.check_host_updates() if step % 3 else state.commit()
                optimizer.zero_grad()
                loss = loss_of(model, DATA[state.batch, hvd.rank() :: hvd.size()])
                handle = hvd.allreduce_async(loss.detach(), name="loss")
                hazard("forward", step, state)
                loss.backward()
                hazard("backward", step, state)
                optimizer.step()
                scheduler.step()
                hazard("step", step, state)
                hvd.synchronize(handle)
            state.batch = 0

    hazard("before", 0, state)
    train(state)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size() == hvd.global_process_set.size()
    assert hvd.global_process_set.ranks == list(range(hvd.size()))
    return values(model)


def losses():
    def rank_main(rank, victim, where, options):
        def hazard(place, step, _):
            if place == "before":
                meet("started")
            elif (place, step) == (where, 4) and once(f"rank {rank}"):
                if victim is None:
                    raise hvd.HorovodInternalError("the program's own")
                rank == victim and die()

        return train_by_batches(hazard, **options)

    expected = one_process()
    places = ["start", "forward", "backward", "step"]
    for victim, where in [*zip(itertools.cycle([0, 2]), places), (None, "backward")]:
        lost = [] if victim is None else [victim]
        torch.testing.assert_close(agreed(job(3, rank_main, victim, where, {}), lost), expected)
    for size, options in [(2, {"op": hvd.Adasum}), (3, {"compression": hvd.Compression.fp16})]:
        assert agreed(job(size, rank_main, 0, "backward", options), [0]) != values(network(0)[0])


def sets_and_joins():
    """Rank 0 is lost while one rank has joined, and another waits in SyncBatchNorm."""

    def rank_main(rank):
        low, high = hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 2])
        hvd.init(process_sets=[low, high])
        model = torch.nn.Sequential(torch.nn.Linear(4, 2), hvd.SyncBatchNorm(2)).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        meet("started")

        @hvd.elastic.run
        def train(state):
            for step in range([3, 1, 3][rank]):
                (rank, step) == (0, 2) and die()
                optimizer.zero_grad()
                loss_of(model, DATA[step]).backward()
                optimizer.step()
            return hvd.join()

        assert train(hvd.elastic.TorchState(model, optimizer)) == 1
        with raises(ValueError, "process set"):
            hvd.allreduce(torch.ones(1), process_set=high)
        return hvd.allgather(torch.tensor([rank]), process_set=low).tolist(), values(model)

    assert agreed(job(3, rank_main), [0])[0] == [1, 2]


def retiring():
    """With a call in flight, and a program that shuts down whatever happens."""
    hvd.init()

    @hvd.elastic.run
    def train(state):
        hvd.rank() or post("hosts", "localhost:1\n")
        while hvd.size() > 1:
            handle = hvd.allreduce_async(torch.ones(1), name="early") if hvd.rank() else None
            state.check_host_updates()
            hvd.synchronize(handle or hvd.allreduce_async(torch.ones(1), name="early"))

    try:
        train(hvd.elastic.TorchState())
        post("result0", hvd.allreduce(torch.ones(1), name="early").item())
    finally:
        hvd.shutdown()
        post(f"ended{os.getpid()}", repr(sys.exc_info()[1]))


def with_batches():
    def hazard(place, step, state):
        victim = {("backward", 2): 0, ("step", 7): 1}.get((place, step))
        if victim == hvd.rank() and once(f"killed in step {step}"):
            die()
        while place == "start" and step in (5, 9) and hvd.size() < 3:
            state.check_host_updates()

    weights = train_by_batches(hazard)
    torch.testing.assert_close(weights, one_process())
    return weights


def with_a_sampler():
    hvd.init()
    data = range(60)
    sampler, outside = hvd.elastic.ElasticSampler(data), hvd.elastic.ElasticSampler(data)
    loader = DataLoader(data, batch_size=2, sampler=sampler)
    state = hvd.elastic.TorchState(sampler=sampler, epoch=0, seen=[[], []], steps=0)

    @hvd.elastic.run
    def train(state):
        while state.epoch < 2:
            assert len(outside) == 60 // hvd.size()
            for number, batch in enumerate(loader):
                if state.steps in (3, 15) and hvd.rank() == 0 and once(f"killed {state.steps}"):
                    die()
                state.seen[state.epoch] += hvd.allgather(batch).tolist()
                state.sampler.record_batch(number, 2)
                state.steps += 1
                state.commit()
                state.steps in (6, 18) and await_size(state, 3)
            state.epoch += 1
            state.sampler.set_epoch(state.epoch)
            state.commit()
        await_size(state, 3)

    train(state)
    for epoch in state.seen:
        # Only the last step may be filled up.
        assert sorted(set(epoch)) == list(data) and len(epoch) < 63
    assert state.seen[0] != state.seen[1]
    return state.seen


def sync_and_restore():
    def rank_main(rank):
        hvd.init()
        model, optimizer = network(rank)
        # Only rank 0's optimizer has a state, as after it has loaded a checkpoint.
        if rank == 0:
            loss_of(model, DATA[0]).backward()
            optimizer.step()
        optimizer = hvd.DistributedOptimizer(optimizer)
        second = torch.nn.BatchNorm1d(2)
        second.running_mean += rank
        state = hvd.elastic.TorchState(model, optimizer, second=second, batch=rank)
        state.sync()

        def observe():
            moments = [each["exp_avg"].tolist() for each in optimizer.state.values()]
            return values(state.model), moments, second.running_mean.tolist(), state.batch

        def step():
            optimizer.zero_grad()
            loss_of(model, DATA[rank]).backward()
            optimizer.step()
            second(torch.ones(3, 2))
            state.batch += 1

        synced = observe()
        step()
        assert observe() != synced
        loss_of(model, DATA[rank]).backward()
        state.restore()
        assert observe() == synced and len(synced[1]) == 4
        step()
        state.commit()
        committed = observe()
        step()
        state.restore()
        assert observe() == committed != synced
        assert state.model is model and state.optimizer is optimizer

        state.model = other = network(9)[0]
        other[0].bias.data += 1
        state.restore()
        assert state.model is other and values(other) == values(network(9)[0])
        return committed

    assert agreed(job(2, rank_main), [])[3] == 1


def handlers():
    class Counter:
        def __init__(self, count):
            self.count = count

    class Handler(states.StateHandler):
        def save(self):
            self.saved = self.value.count

        def restore(self):
            self.value.count = self.saved

        def sync(self):
            self.value.count = hvd.allreduce(torch.tensor(self.value.count), op=hvd.Sum).item()

    def rank_main(rank):
        hvd.init()
        states.set_handler_registry([(Counter, Handler), *states.get_handler_registry()])
        state = hvd.elastic.TorchState(counter=Counter(rank + 1), late=None)
        assert state.model is state.optimizer is None
        state.sync()
        state.counter.count = 0
        state.restore()
        # No other rank has a module to take its values.
        state.late = None if rank else network(3)[0]
        count = state.counter.count
        state.sync()
        return count, values(state.late)

    assert agreed(job(2, rank_main), []) == (3, values(network(3)[0]))


def samplers():
    def rank_main(rank):
        hvd.init()
        sampler = hvd.elastic.ElasticSampler(range(7), shuffle=False)
        assert (list(sampler), len(sampler)) == ([[0, 3, 6], [1, 4, 0], [2, 5, 1]][rank], 3)
        sampler.record_batch(0, 2)
        assert sampler.state_dict() == {"epoch": 0, "processed_num": 6}
        sampler.load_state_dict(sampler.state_dict())
        assert list(sampler) == [6]
        sampler.record_batch(0, 2)
        sampler.reset()
        assert (list(sampler), len(sampler)) == ([], 0)
        sampler.set_epoch(0)
        return len(sampler), _native.epoch()

    assert agreed(job(3, rank_main), []) == (3, 0)
