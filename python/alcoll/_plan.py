"""The plan that built this installation."""

from __future__ import annotations

import os

from alcoll import _native

# Importing typing would double the time that `import alcoll` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def build_info() -> dict[str, Any]:
    """What the build found, which plugins it made, and why. Loads none of them."""
    import json

    path = os.path.join(os.path.dirname(_native.__file__), "plugins", "plan.json")
    with open(path, encoding="utf-8") as file:
        plan: dict[str, Any] = json.load(file)
    return plan
