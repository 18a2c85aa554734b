"""Keras's and TensorFlow's objects in a State, and their training after a regroup."""

import pytest
from harness import needs

pytestmark = [needs("tensorflow", "keras"), pytest.mark.slow]


@pytest.mark.parametrize("case", ["sync_and_restore", "graphs", "tape", "fit"])
def test_in_forked_jobs(ranks, case):
    def main(rank):
        from elastic import tensorflow_cases

        getattr(tensorflow_cases, case)()

    ranks.run(1, main, {"TF_CPP_MIN_LOG_LEVEL": "3"}, timeout=280)
