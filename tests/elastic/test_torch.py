"""torch's objects in a State, and torch's training after a regroup."""

import pytest
from harness import needs

pytestmark = [needs("torch"), pytest.mark.slow]

# Otherwise torch 2.6 starts compile workers, which outlive a killed rank for a while.
ENV = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


@pytest.mark.parametrize(
    "cases",
    [
        ("sync_and_restore", "losses", "without_a_state", "data_loaders", "default_groups"),
        ("compiled",),
    ],
    ids=["eager", "compiled"],
)
def test_in_forked_jobs(ranks, cases):
    def main(rank):
        from elastic import torch_cases

        for case in cases:
            getattr(torch_cases, case)()

    ranks.run(1, main, ENV, timeout=280)
