"""The plan is the best one. Nothing here needs MPI."""

import collections
import ctypes
import itertools
import math
import os
import re

import numpy as np
import pytest
from networks import attention_loss, perceptron, specs, training_step, transformer, two_layers

import mpicoll as mc
from mpicoll.planning import search
from mpicoll.planning.capture import Capture
from mpicoll.planning.costs import Prices
from mpicoll.planning.problem import Problem
from mpicoll.planning.quiet import without_solver_lines
from mpicoll.planning.space import Space, Wishes


def every_plan(problem):
    """The time and the peak memory of each combination of options, by brute force."""

    def spread(key, table):
        return table.reshape([size if choice in key else 1 for choice, size in enumerate(problem.sizes)])

    times = sum(spread(key, table) for key, table in problem.seconds.items())
    peaks = np.zeros(problem.sizes, np.int64)
    for now in range(problem.instants):
        held = sum(spread(key, nbytes) for key, first, last, nbytes in problem.buffers if first <= now <= last)
        peaks = np.maximum(peaks, held)
    return times[times < np.inf], peaks[times < np.inf]


def best_within(times, peaks, limit):
    fastest = times[peaks <= limit].min()
    return pytest.approx(fastest, rel=1e-8), peaks[(peaks <= limit) & (times <= fastest * (1 + 1e-9))].min()


def limits_that_matter(times, peaks):
    """Just too little for each plan that is the best under some limit."""
    limit = math.inf
    while limit >= peaks.min():
        yield limit
        limit = int(best_within(times, peaks, limit)[1]) - 1


SMALL = {
    "two layers": (two_layers, [(96, 200), (200, 330), (330, 50)], {"x": 4}),
    "huge": (two_layers, [(1 << 17, 9000), (9000, 70_001), (70_001, 5000)], {"x": 16}),
    "two axes": (lambda a, b: (a @ b).T, [(300, 500), (500, 70)], {"x": 2, "y": 8}),
    "shared": (lambda a: a @ a.T + a.sum(), [(400, 400)], {"x": 3}),
    "gradient": (mc.grad(lambda w, x: (x @ w).sum()), [(300, 64), (1000, 300)], {"x": 4}),
    "stencil": (lambda u: (u[2:] - u[:-2]).cumsum(1), [(1000, 600)], {"x": 4}),
    "several results": (lambda a, b, unused: (a @ b, a.max(0)), [(50, 900), (900, 70), (64, 64)], {"x": 4}),
}


@pytest.mark.parametrize("name", SMALL)
def test_the_plan_equals_brute_force_under_every_limit(name):
    fn, shapes, grid = SMALL[name]
    mesh, examples = mc.Mesh(**grid), specs(*shapes)
    prices = Prices(mesh, mc.Machine(), [device // 8 for device in range(mesh.size)])
    times, peaks = every_plan(Space(Capture(fn, examples), prices, Wishes({}, {})).problem())
    assert len(times) > 100
    for limit in limits_that_matter(times, peaks):
        plan = mc.plan(fn, *examples, mesh=mesh, memory_limit=limit)
        assert (plan.cost.time, plan.cost.memory) == best_within(times, peaks, limit)
    with pytest.raises(mc.StrategyError, match=f"least memory that would is {peaks.min()} bytes a device$") as refusal:
        mc.plan(fn, *examples, mesh=mesh, memory_limit=peaks.min() - 1)
    assert refusal.value.least_memory == peaks.min()


@pytest.mark.parametrize("seed", range(25))
def test_the_search_equals_brute_force_on_tangled_problems_with_ties(seed):
    rng, problem = np.random.default_rng(seed), Problem(5)
    sizes = rng.integers(2, 5, 6)
    keys = [(problem.choice(size),) for size in sizes]
    keys += [pair for pair in itertools.combinations(range(len(sizes)), 2) if rng.random() < 0.6]
    for key in keys:
        seconds = rng.integers(0, 4, sizes[[*key]]) * 1e-5
        seconds.flat[1:] += np.where(rng.random(seconds.size - 1) < 0.1 * (len(key) - 1), np.inf, 0)
        problem.spend(key, seconds)
        problem.hold(key, *sorted(rng.integers(0, 5, 2)), rng.integers(0, 50, seconds.shape) * 1000 ** (seed % 3))
    times, peaks = every_plan(problem)
    for limit in itertools.islice(limits_that_matter(times, peaks), 3):
        picks = search.solve(problem, limit).picks
        assert (problem.time(picks), problem.memory(picks).max()) == best_within(times, peaks, limit)
    assert problem.memory(search.solve(problem, 0).picks).max() == peaks.min()


def test_one_op_gets_the_fastest_of_its_strategies():
    shapes = [(512, 128), (128, 2048)]
    fastest = min((s.cost for s in mc.strategies(np.matmul, shapes, 2, fill=False)), key=lambda cost: cost.time)
    assert mc.plan(np.matmul, *specs(*shapes), mesh=mc.Mesh(x=2)).cost == fastest


@pytest.mark.parametrize("grid", [{"x": 2}, {"x": 8}, {"x": 2, "y": 2}, {"x": 32, "y": 32}])
def test_a_large_batch_gets_data_parallelism(grid):
    mesh = mc.Mesh(**grid)
    x, first, second = mc.plan(two_layers, *specs((1 << 20, 64), (64, 64), (64, 64)), mesh=mesh).input_layouts
    assert (x.axes, first.cutting, second.cutting) == ((mesh.names, ()), (), ())
    plan = mc.plan(training_step, *perceptron(1 << 22, [64, 128, 32]), mesh=mesh, carry={0: 0})
    layers, x, y = plan.input_layouts
    assert x == y and set(x.axes[0]) == set(mesh.names)
    assert all(collective.source.size <= 64 * 128 for collective in plan.collectives)
    assert plan.output_layouts[0] == layers


@pytest.mark.parametrize("devices", [2, 4, 16])
def test_a_wide_network_gets_column_then_row_cuts(devices):
    mesh, examples = mc.Mesh(x=devices), specs((16, 1024), (1024, 16384), (16384, 1024))
    for fn in (two_layers, mc.grad(lambda *arrays: (two_layers(*arrays) ** 2).sum(), (1, 2))):
        plan = mc.plan(fn, *examples, mesh=mesh)
        assert [layout.spec for layout in plan.input_layouts] == [(None, None), (None, "x"), ("x", None)]
        assert {collective.source.shape for collective in plan.collectives} == {(16, 1024)}


def test_reading_operands_takes_time_and_ties_go_to_the_least_memory():
    mesh, examples = mc.Mesh(x=4), specs((64, 64), (4096, 4096))
    free_arithmetic = mc.Machine(flops=math.inf, memory_bandwidth=1e9)
    plan = mc.plan(lambda a, unused: -a, *examples, mesh=mesh, machine=free_arithmetic)
    assert plan.cost.time == pytest.approx(2 * 64 * 64 / 1e9)
    assert plan.cost.memory == 2 * 64 * 64 + 4096 * 4096
    timeless = mc.Machine(flops=math.inf, memory_bandwidth=math.inf)
    plan = mc.plan(lambda a, b: np.exp(b), *examples, mesh=mesh, machine=timeless)
    assert (plan.cost.time, plan.cost.memory) == (0, 64 * 64 + 2 * 4096 * 4096)


def test_examples_layouts_do_not_bind_but_input_layouts_do():
    mesh = mc.Mesh(x=4)
    by_columns = mc.Spec((1 << 16, 64), mc.Layout(mesh, (None, "x")))
    free = mc.plan(np.matmul, by_columns, mc.Spec((64, 64)), mesh=mesh)
    assert free.input_layouts[0].spec == ("x", None) and not free.collectives
    fixed = {"input_layouts": [(None, "x"), None], "output_layouts": [(None, None)]}
    bound = mc.plan(np.matmul, by_columns, mc.Spec((64, 64)), mesh=mesh, **fixed)
    assert (bound.input_layouts[0].spec, bound.output_layouts[0].spec) == ((None, "x"), (None, None))
    assert bound.cost.time > free.cost.time


def test_parts_of_a_sum_are_added_before_they_are_reduced_once():
    plan = mc.plan(lambda a, b: a.T @ a + 2 * (b.T @ b), *specs((1 << 16, 32), (1 << 16, 32)), mesh=mc.Mesh(x=4))
    assert len(plan.collectives) == 1


def test_a_product_of_three_costs_what_its_two_steps_do():
    mesh, examples = mc.Mesh(x=4), specs(*[(1000, 1000)] * 3)
    at_once = mc.plan(lambda *arrays: np.einsum("ij,jk,kl", *arrays), *examples, mesh=mesh)
    assert at_once.cost.time == pytest.approx(mc.plan(lambda a, b, c: a @ b @ c, *examples, mesh=mesh).cost.time)


def test_a_named_tuple_is_one_result():
    state = collections.namedtuple("State", "weights bias")(*specs((64, 64), (64,)))
    plan = mc.plan(lambda s: s._replace(weights=s.weights + s.bias), state, mesh=mc.Mesh(x=2), carry={0: 0})
    assert plan.output_layouts == plan.input_layouts


def test_a_matrix_that_many_ops_read_is_not_held_whole_for_nothing(monkeypatch):
    def conjugate_gradients(a, b):
        x, residual, direction, size = 0, b, b, b @ b
        for _ in range(9):
            image = a @ direction
            length = size / (direction @ image)
            x, residual, old = x + length * direction, residual - length * image, size
            size = residual @ residual
            direction = residual + size / old * direction
        return x

    monkeypatch.setattr(search, "_PATIENCE_IF_LARGE", 0.2)
    matrix, vector = specs((40_000, 40_000), (40_000,))
    assert mc.plan(conjugate_gradients, matrix, vector, mesh=mc.Mesh(x=4, y=8)).cost.memory < matrix.nbytes / 30


def test_a_tighter_limit_trades_time_for_memory():
    mesh, examples = mc.Mesh(x=8), perceptron(4096, [512] * 4)
    fastest = mc.plan(training_step, *examples, mesh=mesh)
    with pytest.raises(mc.StrategyError) as refusal:
        mc.plan(training_step, *examples, mesh=mesh, memory_limit=1)
    leanest = mc.plan(training_step, *examples, mesh=mesh, memory_limit=refusal.value.least_memory)
    assert leanest.cost.memory == refusal.value.least_memory < fastest.cost.memory
    assert leanest.cost.time > fastest.cost.time


def test_a_transformer_is_planned_and_explained_for_1024_devices():
    examples = transformer(1, 256, 512, 2048, 32)
    plan = mc.plan(mc.value_and_grad(attention_loss), *examples, mesh=mc.Mesh(data=128, model=8))
    text = plan.explain()
    assert plan.gap == 0 and f"peak memory {plan.cost.memory} bytes" in text
    assert re.search(r"value .* op .* operands .* result .* collectives .* compute .* communication .* memory", text)
    assert re.search(r"arg0\[0\]\['up'\] +\| input .* float32\[2048\S*,8192", text)
    assert re.findall(r"(\w+) of \S+ over", text) == [collective.name for collective in plan.collectives] != []
    assert sum(collective.seconds for collective in plan.collectives) == pytest.approx(plan.cost.communication)
    with pytest.raises(ValueError, match=r"comm\.mesh"):
        plan(*examples)


def test_a_mesh_of_three_axes():
    plan = mc.plan(two_layers, *specs((4096, 64), (64, 64), (64, 64)), mesh=mc.Mesh(x=2, one=1, y=2, z=3))
    assert plan.input_layouts[0].spec == (("x", "y", "z"), None)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x if x.sum() > 0 else -x,
        lambda x, n: x[: int(x.max())],
        lambda x, n: x[x > 0],
        lambda x, n: np.asarray(x),
        lambda x, n: x if n > 1 else -x,
        lambda x, n: x.sum(n),
        lambda x, n: f"{x.sum():.2f}",
        lambda x, n: mc.grad(lambda y: y.sum() if y[0] else y.max())(x),
    ],
)
def test_control_flow_that_depends_on_data_is_refused(fn):
    with pytest.raises(mc.StrategyError, match=r"control flow .* depend on data"):
        mc.plan(fn, np.ones(8), 2, mesh=mc.Mesh(x=2))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"mesh": (2, 2)}, TypeError, "needs a mesh"),
        ({"mesh": mc.Mesh(**dict.fromkeys("abcdefghij", 2))}, mc.StrategyError, "fewer, longer axes"),
        ({"memory_limit": "1GB"}, TypeError, "number of bytes"),
        ({"memory_limit": -1}, ValueError, "0 or more"),
        ({"memory_limit": math.nan}, ValueError, "0 or more"),
        ({"machine": {"flops": 1}}, TypeError, "mc.Machine"),
        ({"input_layouts": [None, None]}, ValueError, "list of 1"),
        ({"input_layouts": [("x",)]}, ValueError, r"input_layouts\[0\].* 2 dimensions"),
        ({"output_layouts": [("y",)]}, ValueError, "no axis 'y'"),
        ({"carry": {0: 0}}, ValueError, r"result 0 is float32\[8\], but argument 0 is float32\[8,8\]"),
        ({"carry": {1: 0}}, ValueError, "1 results"),
    ],
)
def test_bad_options_are_refused(options, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        mc.plan(lambda x: x.sum(0), mc.Spec((8, 8)), **{"mesh": mc.Mesh(x=2)} | options)
    assert isinstance(refusal.value, mc.Error)


def test_the_solvers_own_lines_stay_out_of_the_output(capfd):
    with without_solver_lines():
        ctypes.CDLL(None).puts(b"HighsMipSolverData::transformNewIntegerFeasibleSolution tmpSolver.run();")
        os.write(1, b"from another thread\n")
    os.write(1, b"later\n")
    assert capfd.readouterr().out == "from another thread\nlater\n"
