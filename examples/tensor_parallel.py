"""Train a two-layer network with data and tensor parallelism on a 2 x 2 mesh.

    mpicoll run -n 4 examples/tensor_parallel.py

The batch is cut along the mesh axis "data", and the hidden layer along "model". `loss` is plain NumPy, and `mc.grad`
gives its gradients in the weights' own layouts. At the end rank 0 trains alone, with gradients written out by hand, to
show that the ranks arrived at the same network.
"""

import argparse

import numpy as np

import mpicoll as mc

FEATURES, HIDDEN, OUTPUTS, LEARNING_RATE = 16, 64, 4, 0.2
SPECS = {"w1": (None, "model"), "b1": ("model",), "w2": ("model", None), "b2": (None,)}


def loss(weights, x, y):
    hidden = np.tanh(x @ weights["w1"] + weights["b1"])
    return np.mean((hidden @ weights["w2"] + weights["b2"] - y) ** 2)


def gradient_by_hand(weights, x, y):
    hidden = np.tanh(x @ weights["w1"] + weights["b1"])
    outer = 2 * (hidden @ weights["w2"] + weights["b2"] - y) / y.size
    inner = outer @ weights["w2"].T * (1 - hidden**2)
    return {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer, "b2": outer.sum(0)}


def train(weights, x, y, gradient, steps):
    for _ in range(steps):
        slopes = gradient(weights, x, y)
        weights = {name: weights[name] - LEARNING_RATE * slopes[name] for name in weights}
    return weights


def make_problem(samples):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, FEATURES))
    y = np.sin(x @ rng.normal(0, 0.25, (FEATURES, OUTPUTS)))
    weights = {
        "w1": rng.normal(0, FEATURES**-0.5, (FEATURES, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, OUTPUTS)),
        "b2": np.zeros(OUTPUTS),
    }
    return weights, x, y


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=501)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    comm = mc.world()
    model = 2 if comm.size % 2 == 0 else 1
    mesh = comm.mesh(data=comm.size // model, model=model)
    weights, x, y = make_problem(arguments.samples)

    # With root=0, the other ranks' copies are not read, so they need not have made any.
    start = {name: mc.shard(weights[name], mesh, spec, root=0) for name, spec in SPECS.items()}
    batch = [mc.shard(array, mesh, ("data", None), root=0) for array in (x, y)]
    trained = train(start, *batch, mc.grad(loss), arguments.steps)

    before, after = loss(start, *batch), loss(trained, *batch)
    gathered = {name: array.gather(root=0) for name, array in trained.items()}
    if comm.rank == 0:
        print(f"On {mesh}, with x as {batch[0]} and weights {trained}")
        print(f"the loss fell from {before:.4f} to {after:.4f}.")
        for name, expected in train(weights, x, y, gradient_by_hand, arguments.steps).items():
            np.testing.assert_allclose(gathered[name], expected, rtol=1e-8, atol=1e-10)
        print("One process with NumPy gets the same weights.")


if __name__ == "__main__":
    main()
