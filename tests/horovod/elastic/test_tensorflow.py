"""The states and callbacks for TensorFlow and Keras."""

import pytest
from harness import needs

from .conftest import ENV

pytestmark = [needs("tensorflow", "keras"), pytest.mark.slow]


def test_on_two_ranks(ranks):
    def main(_):
        import tensorflow_jobs

        for case in ("variables", "accumulation", "callbacks"):
            getattr(tensorflow_jobs, case)()

    ranks.run(2, main, ENV, timeout=280)
