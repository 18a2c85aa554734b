"""Data-parallel linear regression with NumPy: alcoll run -n 4 python examples/allreduce.py"""

import numpy as np

import alcoll

FEATURES, SAMPLES, STEPS, LEARNING_RATE = 8, 256, 50, 0.1


def main() -> None:
    rank, size = alcoll.rank(), alcoll.size()

    # Each rank has its own noisy samples of the same function.
    rng = np.random.default_rng(seed=rank)
    truth = np.arange(1.0, FEATURES + 1)
    inputs = rng.normal(size=(SAMPLES, FEATURES))
    targets = inputs @ truth + rng.normal(scale=0.1, size=SAMPLES)

    # All ranks start from rank 0's weights.
    weights = alcoll.broadcast(rng.normal(size=FEATURES), root=0)

    for step in range(STEPS + 1):
        error = inputs @ weights - targets
        loss, gradient = np.mean(error**2), 2 * inputs.T @ error / SAMPLES
        # One exchange averages both.
        loss, gradient = alcoll.allreduce((loss, gradient), op="avg")
        weights -= LEARNING_RATE * gradient
        if rank == 0 and step % 10 == 0:
            print(f"step {step:2}: loss {loss:.4f}")

    everyone = alcoll.allgather(weights[np.newaxis])
    if not (everyone == weights).all():
        raise SystemExit("the ranks' weights differ")
    if rank == 0:
        print(f"weights: {weights.round(2)}")
        print(f"identical on {size} of {size} ranks")


if __name__ == "__main__":
    main()
