"""Makes inductor keep our calls in program order, which it does not on torch 2.10 to 2.14.

There it files what an effect must follow under the name of its buffer, and its scheduler looks
under the name of its operation. Calls are then moved to save memory, so that ranks disagree.
"""

import functools
import sys
from typing import Any

import torch

_LOSES_ORDER = torch.__version__ >= "2.10" and torch.__version__ < "2.15"


def keep_order() -> None:
    """Does nothing until inductor is loaded, which takes seconds and may never be needed."""
    if _LOSES_ORDER and (lowering := sys.modules.get("torch._inductor.lowering")):
        _mend(lowering)


@functools.cache
def _mend(lowering: Any) -> None:
    with_effects = torch.ops.higher_order.with_effects
    original = lowering.lowerings[with_effects]

    @functools.wraps(original)
    def lower(token: Any, op: Any, *arguments: Any, **keywords: Any) -> Any:
        graph = lowering.V.graph
        first = len(graph.operations)
        result = original(token, op, *arguments, **keywords)
        if getattr(op, "namespace", None) == "alcoll":
            follows = graph.additional_star_deps
            for operation in graph.operations[first:]:
                follows[operation.get_operation_name()].update(follows[operation.get_name()])
        return result

    lowering.lowerings[with_effects] = lower
