"""Runs test functions on real ranks, and says what their calls should give.

Names load at first use: ml_dtypes and pytest take a second, which short-lived ranks need not pay.
"""

import importlib

_NAMES = {
    "cases": "ALGORITHMS COLLECTIVES EXCHANGES MODES MOVEMENTS REDUCTIONS ROOTED Case invoke",
    "checks": "equal raises same",
    "data": "DTYPES OPS past_inline sample",
    "marks": (
        "GROUPS SIZES Framework exhaustive host_only host_sweep needs on_ranks with_pool "
        "receives_out_of_order runs_ahead_of_peers"
    ),
}


def __getattr__(name):
    for module, names in _NAMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"harness.{module}"), name)
    raise AttributeError(name)
