"""Each sample is committed exactly once."""

import collections
import itertools
import random
from unittest import mock

import pytest
from elastic.forks import agreed, die, job
from faults.rank import raises

import alcoll


def seated(rank, size):
    """For the arithmetic alone, one process plays each rank in turn."""
    return mock.patch.multiple(alcoll._native, rank=lambda: rank, size=lambda: size)


@pytest.mark.parametrize("length", [0, 1, 2, 63, 64, 65, 1000])
def test_an_epoch_is_a_permutation(length):
    def order(epoch, **options):
        sampler = alcoll.elastic.Sampler(range(length), **options)
        sampler.set_epoch(epoch)
        with seated(0, 1):
            return list(sampler)

    orders = [order(0), order(1), order(0, seed=1), order(1, shuffle=False)]
    assert orders[0] == order(0) and orders[-1] == list(range(length))
    assert all(sorted(each) == orders[-1] for each in orders)
    assert length < 63 or len(set(map(tuple, orders))) == 4


def test_every_sample_is_as_likely_in_every_place():
    with seated(0, 1):
        orders = [list(alcoll.elastic.Sampler(range(5), seed=seed)) for seed in range(1000)]
    counts = collections.Counter(pair for order in orders for pair in enumerate(order))
    # Four standard deviations.
    assert len(counts) == 25 and all(150 < count < 250 for count in counts.values())


@pytest.mark.parametrize("option", [None, "batch_size", "global_batch_size"])
def test_random_deals_of_an_epoch(option):
    for seed in range(150):
        chance = random.Random(seed)
        length, batch = chance.randrange(120), chance.randint(1, 9)
        options = {option: batch} if option else {}
        saved, used = alcoll.elastic.Sampler(range(length), **options).state_dict(), []
        for is_last in [False] * chance.randrange(5) + [True]:
            size, steps = chance.randint(1, 7), chance.randrange(4)
            samplers = [alcoll.elastic.Sampler(range(length), **options) for _ in range(size)]
            shares = []
            for rank, sampler in enumerate(samplers):
                sampler.load_state_dict(saved)
                # Without batches, ranks need not keep in step.
                limit = length if is_last else steps if option else chance.randrange(6)
                with seated(rank, size):
                    promised = len(sampler)
                    shares.append([item for _, item in zip(range(limit), sampler, strict=False)])
                assert len(shares[-1]) == min(promised, limit)
            if option:
                assert len(set(map(len, shares))) == 1, "ranks differ in their number of steps"
                sizes = [len(each) for share in shares for each in share]
                assert max(sizes, default=0) <= batch
                if option == "batch_size" and batch > 1 and length - len(used) >= size:
                    assert all(sizes), "a batch is empty"
                shares = [each for share in shares for each in share]
            used += [index for share in shares for index in share]
            counts = [sampler._progress() for sampler in samplers]
            samplers[0]._settle(counts)
            saved = samplers[0].state_dict()
            assert not option or len(repr(saved["used"])) < 10
        assert sorted(used) == list(range(length)), seed


def test_a_global_batch_is_the_same_at_any_size():
    def steps(size):
        shares = []
        for rank in range(size):
            with seated(rank, size):
                shares.append(list(alcoll.elastic.Sampler(range(50), global_batch_size=8)))
        return [sorted(itertools.chain(*step)) for step in zip(*shares, strict=True)]

    assert steps(1) == steps(3) == steps(11)


def test_bad_arguments():
    Sampler = alcoll.elastic.Sampler
    with pytest.raises(TypeError, match=r"pass range\(n\)"):
        Sampler(10)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        Sampler([], batch_size=0)
    with pytest.raises(ValueError, match="not both"):
        Sampler([], batch_size=1, global_batch_size=1)
    with pytest.raises(TypeError, match="seed must be an integer"):
        Sampler([], seed=None)
    with seated(0, 1), pytest.raises(ValueError, match="whole dataset"):
        next(iter(larger := Sampler(range(4))))
        Sampler(range(2)).load_state_dict(larger.state_dict())


def test_with_lost_ranks(ranks):
    def rank_main(rank, way):
        options = {"batch_size": 3} if way == "batches" else {}
        state = alcoll.elastic.State(sampler=alcoll.elastic.Sampler(range(101), **options), seen=[])
        steps = iter(range(1000))

        def batches():
            if way == "batches":
                yield from state.sampler
            elif way == "recorded":
                mine = list(state.sampler)
                for number in range(alcoll.allreduce(-(-len(mine) // 3), "max")):
                    state.sampler.record_batch(number, 3)
                    yield mine[3 * number : 3 * number + 3]
            else:
                # Each rank takes batches of another size.
                indices = iter(state.sampler)
                while True:
                    batch = [index for _, index in zip(range(rank + 1), indices, strict=False)]
                    if not alcoll.allreduce(len(batch)):
                        return
                    yield batch

        @alcoll.elastic.run
        def train(state):
            for epoch in range(state.sampler.epoch, 2):
                state.sampler.set_epoch(epoch)
                for batch in batches():
                    state.seen += [(epoch, x) for xs in alcoll.allgather_object(batch) for x in xs]
                    (rank, next(steps)) in [(0, 2), (3, 5), (1, 13)] and die()
                    state.commit()

        train(state)
        return sorted(state.seen)

    def listed(rank):
        state = alcoll.elastic.State(sampler=alcoll.elastic.Sampler(range(9)))
        assert list(state.sampler) == list(state.sampler) != []
        with raises(alcoll.Error, "record_batch"):
            state.commit()

    def main(rank):
        expected = [(epoch, index) for epoch in range(2) for index in range(101)]
        for way in ("batches", "recorded", "uneven"):
            assert agreed(job(5, rank_main, way), [0, 1, 3]) == expected, way
        job(1, listed)

    ranks.run(1, main)
