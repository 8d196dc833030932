"""Train a small neural network with its data spread over the ranks.

    mpicoll run -n 4 examples/data_parallel.py

Rank 0 makes the data and deals it out. Every rank computes the gradient on its own share, and one allreduce per step
adds them up. At the end rank 0 repeats the training alone, to show that the ranks arrived at the same network.
"""

import argparse

import numpy as np

import mpicoll as mc

CLASSES, HIDDEN, LEARNING_RATE, MOMENTUM = 3, 32, 0.5, 0.9
SHAPES = [(2, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]


def make_spirals(samples, rng):
    """Points on interleaved spirals, which no straight line separates, and the spiral that each is on."""
    labels = rng.integers(CLASSES, size=samples)
    radius = rng.uniform(0.05, 1, samples)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.2, samples)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]), labels


def layers(flat):
    """Views of one flat vector, so that all gradients travel in one call."""
    pieces = np.split(flat, np.cumsum([np.prod(shape) for shape in SHAPES])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, SHAPES, strict=True)]


def forward(weights, points):
    w1, b1, w2, b2 = layers(weights)
    hidden = np.tanh(points @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def summed_gradient(weights, points, labels):
    """Of the cross-entropy. Sums, unlike means, combine rightly when the ranks hold unequal shares."""
    hidden, probabilities = forward(weights, points)
    error = probabilities - np.eye(CLASSES)[labels]
    hidden_error = (error @ layers(weights)[2].T) * (1 - hidden**2)
    parts = points.T @ hidden_error, hidden_error.sum(axis=0), hidden.T @ error, error.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts])


def train(weights, points, labels, steps, total, report=False):
    """`total` adds a value over everyone who holds data."""
    samples, velocity = total(len(labels)), 0
    for step in range(1, steps + 1):
        velocity = MOMENTUM * velocity + total(summed_gradient(weights, points, labels)) / samples
        weights = weights - LEARNING_RATE * velocity
        if step % 50 == 0 or step in (1, steps):
            correct = total(np.sum(forward(weights, points)[1].argmax(axis=1) == labels))
            if report:
                print(f"step {step:4}   accuracy {correct / samples:.1%}")
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10_001)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    comm = mc.world()
    all_points = all_labels = start = None
    if comm.rank == 0:
        rng = np.random.default_rng(0)
        all_points, all_labels = make_spirals(args.samples, rng)
        start = rng.normal(0, 0.5, sum(np.prod(shape) for shape in SHAPES))
    points, labels, start = comm.scatter(all_points), comm.scatter(all_labels), comm.broadcast(start)

    shares = comm.gather(len(labels))
    if comm.rank == 0:
        print(f"{comm.size} ranks hold {shares.tolist()} samples, and communicate by {comm.engine}")
    weights = train(start, points, labels, args.steps, comm.allreduce, report=comm.rank == 0)

    if comm.rank == 0:
        alone = train(start, all_points, all_labels, args.steps, total=lambda value: value)
        np.testing.assert_allclose(weights, alone, atol=1e-6)
        print(f"one process with all the data gets the same weights, to within {np.abs(weights - alone).max():.0e}")


if __name__ == "__main__":
    main()
