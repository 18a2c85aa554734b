"""Gives `import horovod` to our horovod.py, which then explains the conflict.

alcoll_horovod.pth imports this only where Horovod itself is installed too, whose folder would win.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "horovod":
            return None
        return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "horovod.py"))


sys.meta_path.insert(0, _Finder())
