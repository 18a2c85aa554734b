"""For ranks under `alcoll run`, whose replacements run the same program."""

import os
import random
import time

from elastic.forks import die

import alcoll


def once(name):
    """True for the first process of the job to ask."""
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def await_size(state, size):
    """At a commit."""
    while alcoll.size() != size:
        state.commit()
        time.sleep(0.01)


class Churn:
    """Kills a random rank at a random place in some steps, and waits for all ranks in others."""

    def __init__(self, seed, size, places, kills, waits):
        chance = random.Random(seed)
        self._kills = {(step, chance.choice(places)): chance.randrange(size) for step in kills}
        self._size, self._waits = size, waits

    def __call__(self, place, state):
        victim = self._kills.get((state.step, place))
        if victim is not None and victim % alcoll.size() == alcoll.rank():
            once(f"killed in step {state.step}") and die()
        # A wait ends at the first newcomer, and the function then starts again.
        if place in ("commit", "start") and state.step in self._waits:
            await_size(state, self._size)
