"""Not part of the distribution, whose files are in src/.

Started in the repository's root, Python takes this folder for `horovod`. This file hands over to
the one that is installed, and fails as Python would if there is none.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alcoll.horovod import *  # noqa: F403

_root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_spec = PathFinder.find_spec(__name__, [at for at in sys.path if os.path.realpath(at) != _root])
if _spec is None or _spec.loader is None:
    raise ModuleNotFoundError(
        "No module named 'horovod'. Install it with: pip install . ./horovod", name=__name__
    )
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
