"""How long planning takes, and how its plans run beside hand-written layouts.

    python benchmarks/planning.py search
    mpicoll run -n 2 benchmarks/planning.py run

The goals: list a four-dimensional op's strategies on 1,024 devices in under 1 s, plan 200 ops on a two-axis mesh in
under 10 s, and run within 10% of the fastest hand-written layout. The exit status says if they are met.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from exact import seconds

import mpicoll as mc

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "examples"), str(ROOT / "tests" / "planning")]

import networks  # noqa: E402
import tensor_parallel  # noqa: E402

# Samples, features, hidden units and outputs. The first are the example's own.
SIZES = [(501, 16, 64, 4), (40_000, 16, 64, 4), (8192, 128, 256, 32), (700, 500, 700, 300), (24, 512, 4096, 512)]


def timed(call):
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def search():
    met = True
    for fn, shapes in ((np.negative, [(1024,) * 4]), (np.matmul, [(1024,) * 4] * 2)):
        for fill in (True, False):
            listed, took = timed(partial(mc.strategies, fn, shapes, 1024, fill))
            costs, pricing = timed(lambda listed=listed: [strategy.cost for strategy in listed[:200]])
            met, each = met and took < 1, pricing / len(costs) * 1e3
            print(f"{fn.__name__:9} {fill=!s:6}{len(listed):5} strategies in {took:.3f} s, {each:.1f} ms a cost")
    unequal = networks.perceptron(1024, [512 + 64 * (7 * layer % 17) for layer in range(15)])
    attention = mc.value_and_grad(networks.attention_loss)
    for name, fn, examples, mesh in [
        ("perceptron, unequal layers", networks.training_step, unequal, mc.Mesh(x=4, y=8)),
        (
            "perceptron, equal layers",
            networks.training_step,
            networks.perceptron(4096, [2048] * 15),
            mc.Mesh(x=32, y=32),
        ),
        ("transformer", attention, networks.transformer(3, 256, 512, 2048, 32), mc.Mesh(x=128, y=8)),
    ]:
        limit = None
        for _ in range(2):
            plan, took = timed(partial(mc.plan, fn, *examples, mesh=mesh, memory_limit=limit))
            met &= took < 10
            room = "no limit" if limit is None else "80% of the memory"
            print(f"{name}, {room}: {took:.1f} s, gap {plan.gap:.2%}, {plan}")
            limit = 0.8 * plan.cost.memory
    return met


def step(weights, x, y):
    slopes = mc.grad(tensor_parallel.loss)(weights, x, y)
    return {name: weights[name] - tensor_parallel.LEARNING_RATE * slopes[name] for name in weights}


def by_hand(mesh, weights, x, y):
    """Every way to give the mesh's axes to the batch, to the hidden layer or to nothing."""
    every, splits = mesh.names, {"one copy each": ((), ())}
    splits |= {"data": (every, ()), "tensor": ((), every)} | ({"both": (every[:1], every[1:])} if every[1:] else {})
    for name, (data, model) in splits.items():
        specs = {"w1": (None, model), "b1": (model,), "w2": (model, None), "b2": (None,)}
        laid = {key: mc.shard(weights[key], mesh, spec) for key, spec in specs.items()}
        yield name, partial(step, laid, *(mc.shard(array, mesh, (data, None)) for array in (x, y)))


def run(measure, blocks):
    comm, worst, rng = mc.world(), 0, np.random.default_rng(0)
    mesh = comm.mesh(data=comm.size // 2, model=2) if comm.size % 2 == 0 and comm.size > 2 else comm.mesh(x=comm.size)
    machine, say = mc.Machine.measure(comm) if measure else None, print if comm.rank == 0 else lambda *_: None
    for samples, features, hidden, outputs in SIZES:
        shapes = {"w1": (features, hidden), "b1": (hidden,), "w2": (hidden, outputs), "b2": (outputs,)}
        weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
        x, y = rng.normal(size=(samples, features)), rng.normal(size=(samples, outputs))
        plan = mc.plan(step, weights, x, y, mesh=mesh, machine=machine, carry={0: 0})
        calls = {"plan": partial(plan, *plan.shard(weights, x, y)), **dict(by_hand(mesh, weights, x, y))}
        for name, expected in step(weights, x, y).items():
            np.testing.assert_allclose(calls["plan"]()[name].gather(), expected, atol=1e-12)
        times = dict(zip(calls, seconds(comm, list(calls.values()), blocks), strict=True))
        ratio = times["plan"] / min(took for name, took in times.items() if name != "plan")
        worst = max(worst, ratio)
        say(
            f"{(samples, features, hidden, outputs)}: x {plan.input_layouts[1].spec}, "
            f"w1 {plan.input_layouts[0]['w1'].spec}, predicted {plan.cost.time * 1e3:.2f} ms\n    "
            + ", ".join(f"{name} {took * 1e3:.2f} ms" for name, took in times.items())
            + f": {ratio:.2f} of the fastest by hand"
        )
    return worst <= 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["search", "run"])
    parser.add_argument("--measure", action="store_true", help="plan on mc.Machine.measure, not on the default model")
    parser.add_argument("--blocks", type=int, default=15)
    arguments = parser.parse_args()
    return search() if arguments.part == "search" else run(arguments.measure, arguments.blocks)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
