"""Training that goes on when ranks are lost, added or retired."""

from alcoll.elastic._run import run
from alcoll.elastic._sampler import Sampler
from alcoll.elastic._state import State

__all__ = ["Sampler", "State", "run"]
