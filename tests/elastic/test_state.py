"""What a State keeps, refuses and sends, with no framework and no loss."""

import collections
import random
import threading
import tracemalloc

import numpy as np
from elastic.forks import job
from elastic.things import Best, Counter, Pair, Phase, Settings
from faults.rank import raises

import alcoll


def things(seed):
    return {
        "weights": np.full((2, 3), float(seed)),
        "nested": {"a": [np.arange(seed + 1), (seed, np.float32(seed))], (1, 2): None},
        "pair": Pair(np.full(2, seed), "x" * seed),
        "counts": collections.defaultdict(int, {seed: 1}),
        "seen": {seed},
        "recent": collections.deque([seed], 3),
        "best": Best(float(seed), np.full(1, seed)),
        "settings": Settings(seed),
        "phase": list(Phase)[seed % 2],
        "counter": Counter(seed),
        "numpy_random": np.random.default_rng(seed),
        "random": random.Random(seed),
        "texts": np.array([str(seed), None], object),
        "step": seed,
    }


def shown(values):
    values = dict(values)
    values["numpy_random"] = values["numpy_random"].bit_generator.state
    values["random"] = values["random"].getstate()
    values["counter"] = values["counter"].items
    return repr(values)


def check_in_place(state, held):
    for name in held.keys() - {"pair", "settings", "phase", "texts", "step"}:
        assert getattr(state, name) is held[name], name
    assert state.pair.left is held["pair"].left


def test_restore_undoes_every_change_in_place(ranks):
    def main(rank):
        held = things(1)
        state = alcoll.elastic.State(**held)
        for _ in range(2):
            state.weights += 1
            state.weights = state.weights * 2
            state.nested["a"][0][:] = 7
            state.nested["a"].append(1)
            del state.nested[1, 2], state.step
            state.pair.left[0] = state.best.loss = state.best.weights[0] = 9
            state.counts[5] += 1
            state.seen.add(4)
            state.recent.append(4)
            state.counter.items.append(3)
            state.numpy_random.random(), state.random.random()
            state.phase, state.later = Phase.WARM_UP, 1
            state.restore()
            assert shown(vars(state)) == shown(things(1)), vars(state)
            check_in_place(state, held)
        state.later = [np.zeros(2)]
        state.commit()
        state.later[0] += 1
        state.restore()
        assert state.later[0].tolist() == [0, 0]

    ranks.run(1, main)


def test_sync_gives_all_ranks_the_present_values_of_rank_0(ranks):
    def rank_main(rank):
        held = things(rank + 1)
        shared = np.zeros(2)
        state = alcoll.elastic.State(**held, first=shared, second=shared)
        if rank:
            state.own = 1
        else:
            state.second, state.later = np.ones(2), {"x": np.ones(3)}
            state.alias = state.weights
        state.sync()
        for _ in range(2):
            assert shown({name: getattr(state, name) for name in held}) == shown(things(1))
            check_in_place(state, held)
            assert state.first is shared and (*state.first, *state.second) == (0, 0, 1, 1)
            assert state.alias is state.weights and state.later["x"].sum() == 3
            assert not hasattr(state, "own")
            state.weights += 1
            state.restore()
        assert [phase.value for phase in Phase] == [1, 2]

    def unlike(rank):
        state = alcoll.elastic.State(counter=Counter() if rank == 0 else None)
        expected = (
            (alcoll.MismatchError, "state.counter", "Counter") if rank else [alcoll.PeerError]
        )
        with raises(*expected):
            state.sync()

    def main(rank):
        job(3, rank_main)
        job(2, unlike)

    ranks.run(1, main)


def test_refusals(ranks):
    def main(rank):
        State, run = alcoll.elastic.State, alcoll.elastic.run
        with raises(TypeError, "state.a['b'][0]", "pickle"):
            State(a={"b": [threading.Lock()]})
        with raises(TypeError, "state.a", "pickle"):
            State(a=collections.defaultdict(lambda: 0))
        loop = []
        loop.append(loop)
        with raises(TypeError, "state.a", "contains itself"):
            State(a=loop)
        for name in ("commit", "_commits"):
            with raises(ValueError, name):
                State(**{name: 1})
        with raises(TypeError, "alcoll.elastic.State, not a dict"):
            run(lambda state: None)({})

        state = State(x=np.zeros(1))
        state.x += 1
        state.function = lambda: None
        with raises(TypeError, "state.function"):
            state.commit()
        state.restore()
        assert vars(state).keys() == {"x"} and state.x[0] == 0

        @run
        def adds_a_model(state):
            state.counter = Counter()
            state.commit()

        with raises(TypeError, "state.counter", "newcomer"):
            adds_a_model(state)
        # Now it is there from the start.
        adds_a_model(state)

    ranks.run(1, main)


def test_a_commit_uses_its_memory_again(ranks):
    def main(rank):
        state = alcoll.elastic.State(weights=np.zeros(1 << 18))
        state.commit()
        tracemalloc.start()
        for _ in range(3):
            state.weights += 1
            state.commit()
        assert tracemalloc.get_traced_memory()[1] < state.weights.nbytes / 4

    ranks.run(1, main)


def test_the_package_imports_no_framework(ranks):
    def main(rank):
        import sys

        state = alcoll.elastic.State(sampler=alcoll.elastic.Sampler(range(3)))
        assert alcoll.elastic.run(lambda state, n: n * len(state.sampler))(state, 2) == 6
        assert not {"numpy", "torch", "tensorflow", "jax", "keras"} & sys.modules.keys()

    ranks.run(1, main)
