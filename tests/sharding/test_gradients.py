"""How `mc.grad` is used. Each rule's derivative is checked against finite differences in test_rules.py."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from layouts import assert_matches

import mpicoll as mc

X = np.linspace(-1, 2, 6).reshape(3, 2)


@pytest.mark.ranks(2)
def test_trees_closures_branches_and_unused_arguments(comm):
    mesh = comm.mesh(x=2)
    a, scale = mc.shard(X.astype("f4"), mesh, ("x", None)), mc.shard(X, mesh, (None, "x"))

    def loss(tree, power, plain):
        total = (tree["a"] ** power * scale * plain).sum()
        return (total if total > 0 else -total), {"seen": total}

    (value, aux), (tree, plain) = mc.value_and_grad(loss, (0, 2), has_aux=True)({"a": a, "idle": [a]}, 2, -1.0)
    assert float(value) == -float(aux["seen"]) == pytest.approx((X**3).sum()) == -float(plain)
    assert_matches([tree["a"], *tree["idle"]], [(2 * X * X).astype("f4"), np.zeros((3, 2), "f4")], close=True)
    assert tree["a"].layout == a.layout


@pytest.mark.ranks(2)
def test_later_writes_do_not_change_the_gradient_or_the_argument(comm):
    a, factor, plain = *(mc.shard(X, comm.mesh(x=2), ("x", None)) for _ in range(2)), X.copy()

    def loss(a):
        a *= factor[::1] * plain
        a[1:] *= factor[1:]
        factor[...], plain[...] = 0, 0
        return a.sum()

    assert_matches(mc.grad(loss)(a), np.vstack([X[:1] ** 2, X[1:] ** 3]), close=True)
    assert_matches(a, X)


@pytest.mark.ranks(2)
def test_gradient_of_a_gradient(comm):
    a = mc.shard(X, comm.mesh(x=2), ("x", None))
    assert_matches(
        mc.grad(lambda a: mc.grad(lambda b: (b[::-1] ** 3 * a[::-1]).sum())(a).sum())(a), 9 * X**2, close=True
    )


def test_ties_and_zeros():
    assert mc.grad(np.max)(np.array([1.0, 3, 3])).tolist() == [0, 0.5, 0.5]
    assert mc.grad(np.prod)(np.array([2.0, 0, 3])).tolist() == [0, 6, 0]
    assert mc.grad(lambda x: (x**0 + x**3 + np.maximum(x, x)).sum())(np.zeros(1)).tolist() == [1]


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (np.sin, X, r"one real scalar, not float64 of shape \(3, 2\)"),
        (np.sum, np.arange(3), "floating-point arguments, not int64"),
        (lambda x: float(x.sum()), X, "lose its gradient"),
        (lambda x: np.asarray(x).sum(), X, "lose its gradient"),
        (lambda x: abs(x * 1j).sum(), X, "real numbers"),
        (lambda x: np.sinc(x).sum(), X, "sinc has no derivative"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with pytest.raises(TypeError, match=message):
        mc.grad(function)(argument)


@pytest.mark.parametrize("name", ["heat_equation", "tensor_parallel"])
def test_example_matches_its_one_process_form(command, name):
    example = Path(__file__).parents[2] / "examples" / f"{name}.py"
    done = command(sys.executable, "-m", "mpicoll", "run", "-n", 4, example, "--steps", 20, timeout=60)
    assert done.returncode == 0 and "One process with NumPy gets the same" in done.stdout, done.stderr


def test_a_mask_made_from_a_plain_argument():
    assert mc.grad(lambda x: (x[x > 0] ** 2).sum())(np.array([-1.0, 3])).tolist() == [0, 6]


def test_a_plain_matrix_is_kept_once_until_it_changes():
    def loss(v):
        for turn in range(30):
            v = matrix @ v
            matrix[0, 0] = 2 if turn == 19 else 1
        return v.sum()

    matrix = np.eye(300)
    tracemalloc.start()
    slopes = mc.grad(loss)(np.ones(300))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert slopes[:2].tolist() == [2, 1] and peak < 8 * matrix.nbytes
