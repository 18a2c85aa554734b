"""JAX's trees in a State, and jitted functions after a regroup."""

import pytest
from harness import needs

pytestmark = [needs("jax"), pytest.mark.slow]


def test_in_forked_jobs(ranks):
    def main(rank):
        from elastic import jax_cases

        jax_cases.training()

    ranks.run(1, main, timeout=280)
