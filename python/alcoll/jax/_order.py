"""Keeps compiled calls in program order, among themselves and with eager ones.

JAX threads a token through the operations that have an ordered effect, and from each compiled
function to the next. It has no public way to declare such an effect.
"""

import dataclasses
import functools
import threading
from typing import Any

import jax
from jax._src import dispatch, effects

from alcoll import _native


def _place() -> tuple[int, int]:
    return _native.rank(), _native.size()


@dataclasses.dataclass(frozen=True)
class Collective(effects.Effect):
    """One effect serves all communicators, since a call on one may wait for a call on another."""

    # A trace holds shapes and divisors that are right only for this rank and size.
    place: tuple[int, int] = dataclasses.field(default_factory=_place)

    def __repr__(self) -> str:
        # JAX shows this where it refuses the effect.
        return "alcoll's collectives (use one device for each rank)"


def has_calls(part: Any) -> bool:
    """Whether a jaxpr or an equation makes a call, however deep inside."""
    return any(isinstance(effect, Collective) for effect in part.effects)


class _Launches(threading.local):
    count = 0
    # The token of the last function on a GPU, if it may still be running.
    running: Any = None


launches = _Launches()


def _wait() -> None:
    """Raises a function's failure, which would be lost if nobody read a result."""
    token, launches.running = launches.running, None
    if token is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        # JAX would skip the functions that follow, and raise this again at exit.
        dispatch.runtime_tokens.clear()
        raise


@functools.cache
def _make_eager_calls_wait() -> None:
    """Not before it is needed, since it slows every call."""
    _native.before_eager(_wait)


def _is_on_cpu(token: Any) -> bool:
    return all(device.platform == "cpu" for device in token._buf.devices())


def install() -> None:
    for kind in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        kind.add_type(Collective)
    tokens: Any = dispatch.RuntimeTokenSet
    give, keep = tokens.get_token_input, tokens.set_token_result

    def before_launch(self: Any, effect: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(effect, Collective):
            launches.count += 1
            if effect.place != _place():
                raise _native.Error(
                    "this function was traced as rank {} of {}, and is now run as rank {} of {}. "
                    "Call jax.clear_caches() after init(), and lower() a function again after a "
                    "regroup.".format(*effect.place, *_place())
                )
        return give(self, effect, *rest, **options)

    def after_launch(self: Any, effect: Any, token: Any) -> None:
        if not isinstance(effect, Collective):
            keep(self, effect, token)
            return
        launches.count += 1
        launches.running = token
        if _is_on_cpu(token):
            # Like an eager call, it has ended on return, so any thread may make the next one.
            self.current_tokens.pop(effect)
            _wait()
            return
        # The host may run ahead of a GPU, since a failure there ends the communicator.
        keep(self, effect, token)
        _make_eager_calls_wait()
        if token._buf.is_ready():
            _wait()

    tokens.get_token_input, tokens.set_token_result = before_launch, after_launch
