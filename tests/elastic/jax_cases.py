"""Only ranks start JAX."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from elastic.forks import agreed, die, job
from elastic.hazards import Churn
from faults.rank import raises

import alcoll

STEPS = 4
# As optax's states are.
Trace = collections.namedtuple("Trace", "count velocity")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["weights", "trace"], meta_fields=["rule"]
)
@dataclasses.dataclass(frozen=True)
class TrainState:
    """As flax's is, with a closure that no pickle takes."""

    weights: dict
    trace: Trace
    rule: object


def _train(rank, hazard=lambda place, state: None):
    weights = {"w": jnp.full(3, rank + 1.0), "none": None}
    trace = Trace(jnp.asarray(0), jnp.zeros(3, jnp.bfloat16))
    state = alcoll.elastic.State(
        model=TrainState(weights, trace, lambda w, v: w - 0.1 * v), key=jax.random.key(rank), step=0
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model, key):
        key, now = jax.random.split(key)
        x = jax.random.normal(now, (12, 3))[alcoll.rank() :: alcoll.size()]
        gradient = jax.grad(lambda w: jnp.mean((x @ w) ** 2))(model.weights["w"])
        gradient = alcoll.allreduce(gradient) / alcoll.size()
        trace = Trace(model.trace.count + 1, model.trace.velocity + 1)
        weights = {"w": model.rule(model.weights["w"], gradient), "none": None}
        return TrainState(weights, trace, model.rule), key

    place = jax.jit(lambda: jnp.array([alcoll.rank(), alcoll.size()]))

    @alcoll.elastic.run
    def train(state):
        assert place().tolist() == [alcoll.rank(), alcoll.size()]
        while state.step < STEPS:
            hazard("step", state)
            state.model, state.key = step(state.model, state.key)
            state.step += 1
            hazard("commit", state)
            state.commit()

    train(state)
    count, velocity = state.model.trace
    assert count.weak_type and velocity.dtype == jnp.bfloat16
    return [*state.model.weights["w"].tolist(), int(count), float(velocity[0])]


def one_process():
    return _train(0)


def with_churn(rank):
    return _train(rank, Churn(0, 3, ["step"], kills=[1], waits=[3]))


def _with_a_loss(rank):
    old = alcoll.world().dup()
    on_old = jax.jit(lambda x: old.allreduce(x))
    ahead = jax.jit(alcoll.allreduce).lower(np.float32(1)).compile()
    assert on_old(np.float32(1)) == alcoll.size()
    results = _train(
        rank, lambda place, state: (rank, place, state.step) == (0, "step", 2) and die()
    )
    with raises(alcoll.PeerError, "before a regroup"):
        on_old(np.float32(1))
    with raises(alcoll.Error, "traced as rank"):
        ahead(np.float32(1))
    with raises(TypeError, "state.x", "tracer"):
        jax.grad(lambda x: alcoll.elastic.State(x=x))(1.0)
    return results


def training():
    np.testing.assert_allclose(agreed(job(3, _with_a_loss), [0]), job(1, _train)[0], atol=1e-5)
