"""The program of a rank that `horovod.run` has started."""

import faulthandler
import io
import os
import pickle
import sys

import cloudpickle

from alcoll._spawn import rank, task
from alcoll._spawn.outcome import Blame
from alcoll.horovod import _environment  # noqa: F401
from alcoll.horovod.runner import _transport


def main() -> int:
    faulthandler.enable()
    caller = _transport.Client()
    packed = io.BytesIO(caller.fetch())
    sys.argv, path = pickle.load(packed)
    # Another `executable` has a path of its own, which comes first.
    sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
    is_elastic = os.environ.get("HOROVOD_ELASTIC") == "1"
    outcome = task.run(int(os.environ["RANK"]), packed, cloudpickle.Pickler, leaves=False)
    if is_elastic and outcome.summary.endswith("called sys.exit(0) instead of returning"):
        # That is how a rank retires.
        return 0
    if outcome.blame != Blame.NONE:
        # As in Horovod, it belongs in the rank's log. An elastic job may never show it otherwise.
        print(outcome.traceback or outcome.summary, file=sys.stderr)
    elif is_elastic:
        # `_environment` has kept it up to date, and the task may have left the job since.
        outcome = outcome._replace(rank=int(os.environ["HOROVOD_RANK"]))
    caller.report(outcome)
    return rank.exit_status(outcome)


if __name__ == "__main__":
    sys.exit(main())
