"""Makes `horovod` and every `horovod.X` other names for `alcoll.horovod` and `alcoll.horovod.X`.

This is a file and not a folder, so installing or removing Horovod itself never overwrites it.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

import alcoll.horovod


class _AliasLoader:
    def __init__(self, target: ModuleSpec) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.import_module(self._target.name)
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        # The import system has just put the alias's spec in the place of the module's own.
        if module.__spec__ is not None and module.__spec__.name != self._target.name:
            module.__spec__ = module.__spec__.loader_state

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        return self._target.loader.get_code(self._target.name)  # type: ignore[no-any-return, union-attr]


class _AliasFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("horovod."):
            return None
        found = importlib.util.find_spec(f"alcoll.{name}")
        if found is None:
            return None
        spec = ModuleSpec(name, _AliasLoader(found), origin=found.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = found.submodule_search_locations
        spec.has_location = found.has_location
        return spec


# First, or the finder of files would load each module a second time, under its other name.
sys.meta_path.insert(0, _AliasFinder())
sys.modules[__name__] = alcoll.horovod
