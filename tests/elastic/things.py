"""Classes that ranks can pickle."""

import collections
import dataclasses
import enum

Pair = collections.namedtuple("Pair", "left right")


class Phase(enum.Enum):
    WARM_UP = 1
    STEADY = 2


@dataclasses.dataclass
class Best:
    loss: float
    weights: object


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


class Counter:
    """It hands out its own list, and keeps the one that it is given."""

    def __init__(self, *items):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]
