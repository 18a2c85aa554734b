"""Training that goes on when ranks are lost, added or retired."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Sampler", "State", "run"]

if TYPE_CHECKING:
    from alcoll.elastic._run import run
    from alcoll.elastic._sampler import Sampler
    from alcoll.elastic._state import State
else:
    # Every `import alcoll` comes here.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._{name.lower()}"), name)

    def __dir__() -> list[str]:
        return __all__
