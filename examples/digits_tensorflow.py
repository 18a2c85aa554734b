"""Trains a classifier of scikit-learn's digits in Keras.

Run it with: alcoll run -n 4 python examples/digits_tensorflow.py
"""

import keras
import numpy as np
from sklearn.datasets import load_digits

import alcoll.tensorflow
from alcoll.tensorflow.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback

BATCH, EPOCHS, HELD_OUT = 32, 10, 300


def main() -> None:
    rank, size = alcoll.rank(), alcoll.size()
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = order[:HELD_OUT], order[HELD_OUT:]
    # All ranks must take the same number of steps, so their shares are equal.
    mine = train[rank::size][: len(train) // size]

    # Each rank draws its own initial weights until the broadcast.
    keras.utils.set_random_seed(rank)
    model = keras.Sequential([keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)])
    model.compile(
        alcoll.tensorflow.DistributedOptimizer(keras.optimizers.Adam(0.01)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    callbacks = [
        BroadcastGlobalVariablesCallback(0),
        MetricAverageCallback(),
    ]
    model.fit(images[mine], labels[mine], BATCH, EPOCHS, verbose=0, callbacks=callbacks)

    if rank == 0:
        guesses = np.argmax(model(images[test]), axis=1)
        print(f"accuracy {np.mean(guesses == labels[test]):.3f} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    main()
