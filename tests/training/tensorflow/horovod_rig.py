"""What the tests of Horovod's API for TensorFlow share. All of it runs in the ranks.

It is not beside them, since `horovod` names another package.
"""

import functools

from harness import Framework
from training.tensorflow import rig
from training.tensorflow.rig import tf

hvd = Framework("alcoll.horovod.tensorflow")
hvd_keras = Framework("alcoll.horovod.tensorflow.keras")


@functools.cache
def start():
    """Gives the process set of ranks 1 and 2, whose ranks in it differ from their global ones."""
    hvd.init(process_sets="dynamic")
    return hvd.add_process_set([1, 2]) if hvd.size() == 3 else None


def session(threads=1):
    config = tf.compat.v1.ConfigProto(
        use_per_session_threads=True, inter_op_parallelism_threads=threads
    )
    return tf.compat.v1.Session(config=config)


def in_session(function):
    def run(*arguments):
        with tf.Graph().as_default(), session() as running:
            return running.run(function(*map(tf.constant, arguments)))

    return run


def modes(compiled=True):
    """The ways to run a function of arrays."""
    found = {name: mode for name, mode in rig.modes().items() if compiled or name != "compiled"}
    return {name: _of_arrays(mode) for name, mode in found.items()} | {"session": in_session}


def _of_arrays(mode):
    return lambda function: lambda *arguments: mode(function)(*map(tf.constant, arguments))
