"""`TorchState` and `ElasticSampler`."""

import pytest
from harness import needs

from .conftest import ENV

pytestmark = [needs("torch"), pytest.mark.slow]


def test_in_forked_jobs(ranks):
    def main(_):
        import torch_jobs

        for case in ("sync_and_restore", "handlers", "samplers", "losses", "sets_and_joins"):
            getattr(torch_jobs, case)()

    ranks.run(1, main, ENV, timeout=280)
