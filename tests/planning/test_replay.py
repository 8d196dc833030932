"""Plans on real ranks: NumPy's answers, the predicted bytes and memory, and errors on every rank."""

import os
import tracemalloc

import numpy as np
import optree
import pytest
from layouts import assert_matches, meshes, pick, random_layout, spread
from networks import attention_loss, perceptron, training_step, transformer, two_layers
from programs import PROGRAMS
from test_rules import ROUNDED, cases, scalar_of

import mpicoll as mc
from mpicoll.planning import search

TRIALS = int(os.environ.get("PLANNING_TRIALS", "4"))
# Cutting pays even for tiny arrays here, so that small tests reach every kind of step.
SLOW_CORES = mc.Machine(flops=1e3, memory_bandwidth=1e9)

pytestmark = pytest.mark.filterwarnings("ignore")


def filled(examples, seed=0, dtype="f8"):
    rng = np.random.default_rng(seed)
    return optree.tree_map(lambda spec: (rng.normal(size=spec.shape) / 4).astype(dtype), examples)


def assert_close(got, want):
    assert optree.tree_structure(got) == optree.tree_structure(want)
    for one, other in zip(optree.tree_leaves(got), optree.tree_leaves(want), strict=True):
        assert not one.layout.pending
        np.testing.assert_allclose(one.gather(), np.asarray(other), rtol=1e-5, atol=1e-7, strict=True)


def bytes_sent(comm, call):
    with comm.trace() as trace:
        call()
    return int(comm.allreduce(sum(sum(event.sent.values()) for event in trace.events)))


@pytest.fixture
def any_plan(monkeypatch):
    """Gives every option a random time, so that the planner picks plans that it otherwise never would."""
    solve, rng = search.solve, np.random.default_rng(0)

    def at_random(problem, limit):
        problem.seconds = {key: table + rng.random(table.shape) for key, table in problem.seconds.items()}
        return solve(problem, limit)

    monkeypatch.setattr(search, "solve", at_random)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_plan_of_any_rule_gives_numpys_answer_and_sends_the_predicted_bytes(comm, name, any_plan):
    grids, ran = meshes(comm), 0
    for trial, rng, function, arrays in cases(name, TRIALS, 7):
        try:
            want = function(*arrays)
        except (TypeError, ValueError, IndexError, OverflowError):
            continue
        mesh = pick(rng, grids)
        fixed = [random_layout(rng, mesh, x.shape) if rng.random() < 0.3 else None for x in arrays]
        try:
            plan = mc.plan(function, *arrays, mesh=mesh, input_layouts=fixed)
            assert_matches(plan(*arrays), want, name in ROUNDED)
            assert_matches(plan(*(spread(rng, mesh, x) for x in arrays)), want, name in ROUNDED)
            laid = plan.shard(*arrays)
            if comm.engine == "shared memory":
                assert bytes_sent(comm, lambda plan=plan, laid=laid: plan(*laid)) == plan.cost.sent
            assert_matches(laid, arrays)
            ran += 1
        except BaseException as error:
            error.add_note(f"trial {trial} on {mesh}: {[(x.shape, x.dtype) for x in arrays]}")
            raise
    assert ran


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_plan_of_a_gradient_gives_the_plain_gradient(comm, name, any_plan):
    for _, rng, function, arrays in cases(name, TRIALS // 2, 8, smooth=True):
        floats = tuple(i for i, x in enumerate(arrays) if x.dtype == np.float64)
        both = mc.value_and_grad(scalar_of(function, rng), floats)
        try:
            want = both(*arrays)
        except (TypeError, ValueError, IndexError):
            continue
        if name != "reshard":  # which plain arrays cannot do
            assert_close(mc.plan(both, *arrays, mesh=pick(rng, meshes(comm)[:3]))(*arrays), want)


@pytest.mark.ranks(1, 3, 4)
def test_training_replays_on_new_data_without_planning_again(comm, monkeypatch):
    examples, traces = perceptron(37, [11, 29, 5]), []

    def step(*arguments):
        traces.append(1)
        return training_step(*arguments)

    want, x, y = filled(examples)
    plan = mc.plan(step, want, x, y, mesh=meshes(comm)[-2], machine=SLOW_CORES, carry={0: 0})
    monkeypatch.delattr(search, "solve")
    layers = want
    for seed in range(3):
        _, x, y = filled(examples, seed)
        (layers, value), (want, wanted_value) = plan(layers, x, y), training_step(want, x, y)
        assert_close((layers, value), (want, wanted_value))
        assert optree.tree_map(lambda array: array.layout, layers) == plan.input_layouts[0]
    assert len(traces) == 1 and bool(plan.collectives) == (comm.size > 1)


@pytest.mark.ranks(4)
def test_a_transformers_gradient(comm):
    arrays, both = filled(transformer(1, 3, 5, 8, 2)), mc.value_and_grad(attention_loss)
    assert_close(mc.plan(both, *arrays, mesh=comm.mesh(x=2, y=2), machine=SLOW_CORES)(*arrays), both(*arrays))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(("batch", "widths"), [(4099, [97, 130, 70]), (90, [301, 2050, 299])])
def test_predicted_bytes_and_memory_are_the_real_ones(comm, batch, widths):
    arrays = filled(perceptron(batch, widths), dtype="f4")
    for mesh in meshes(comm)[:3:2]:
        plan = mc.plan(training_step, *arrays, mesh=mesh, carry={0: 0})
        laid = plan.shard(*arrays)
        assert bytes_sent(comm, lambda plan=plan, laid=laid: plan(*laid)) == plan.cost.sent > 0
        tracemalloc.start()
        plan(*laid)
        peak = tracemalloc.get_traced_memory()[1] + sum(x.local.nbytes for x in optree.tree_leaves(laid))
        tracemalloc.stop()
        assert comm.allreduce(peak, "max") == pytest.approx(plan.cost.memory, rel=0.05)


@pytest.mark.ranks(2)
def test_constants_trees_and_results_that_own_their_memory(comm):
    mesh, table = comm.mesh(x=2), np.arange(12.0).reshape(4, 3)
    closed = mc.shard(table, mesh, ("x", None))

    def fn(tree, unused, other=closed):
        x, z = tree["x"], tree["more"][0]
        y = x * table + other * other
        return {"y": y, "again": y, "view": y.T, "same": x, "real": z.real, "fixed": [table, 2.5, other], "no": None}

    tree = {"x": table + 1, "more": (table * 1j, None)}
    plan, want = mc.plan(fn, tree, table, mesh=mesh), fn(tree, None, table.copy())
    closed += 1
    laid = plan.shard(tree, table)
    for _ in range(2):
        got = plan(*laid)
        assert_close(got, want)
        for number, result in enumerate(optree.tree_leaves(got)):
            result[...] = number
        assert [result.gather().max() for result in optree.tree_leaves(got)] == list(range(8))
    assert_close(laid, (tree, table))
    assert mc.plan(lambda: None, mesh=mesh)() is None


@pytest.mark.ranks(2)
def test_numbers_can_change_between_calls_and_widen_nothing(comm):
    def fn(x, rate, step):
        decayed = rate * 0.5**step / (1 + step)
        return x - decayed * x.sum(0), np.dot(x, rate), decayed, mc.grad(lambda y: (y**step * rate).sum())(x)

    x = np.array([[1, -2], [3, 4], [-1, 7], [-5, -3]], np.float32)
    plan = mc.plan(fn, x, 0.1, 1, mesh=comm.mesh(x=2), machine=SLOW_CORES)
    for rate, step in ((0.1, 1), (3.0, 4), (np.inf, 2)):
        assert_close(plan(x, rate, step), fn(x, rate, step))
    with pytest.raises(TypeError, match=r"argument 2 must be .*int"):
        plan(x, 0.1, 1.5)
    tick, clock = mc.plan(lambda t: t + 1, 0, mesh=comm.mesh(x=2)), 0
    assert int(tick(tick(clock))) == 2


@pytest.mark.ranks(2)
def test_a_constant_is_held_once_until_it_changes(comm):
    def iterate(v, matrix):
        for turn in range(12):
            v = matrix @ v
            if turn == 7:
                matrix[0] = 0
        return v

    mesh, (matrix, v) = comm.mesh(x=2), filled([mc.Spec((60, 60)), mc.Spec((60,))])
    for own in (matrix.copy(), mc.shard(matrix, mesh, ("x", None))):
        plan = mc.plan(lambda v, own=own: iterate(v, own), v, mesh=mesh)
        assert_close(plan(v), iterate(v, matrix.copy()))
        assert plan.cost.memory < 4 * matrix.nbytes


@pytest.mark.ranks(2)
def test_an_assignment_copies_only_what_is_read_again(comm):
    def edges(u):
        v = u * 2
        v[0], v[-1], v[:, 0] = 1, 2, v[:, 1]
        return v

    def reread(u):
        v = u * 2
        v[1] = 0
        return v, mc.grad(doubling)(u)

    def doubling(u):
        v = u * 2
        total = (v.T.T.reshape(-1) ** 3).sum()  # whose gradient reads the view after the write
        v[1] = 0
        return total + (v * v).sum()

    mesh, (u,) = comm.mesh(x=2), filled([mc.Spec((400, 300))])
    plan, alone = mc.plan(edges, u, mesh=mesh), mc.plan(lambda u: u * 2, u, mesh=mesh)
    assert plan.cost.time < 1.1 * alone.cost.time and plan.cost.memory < 1.1 * alone.cost.memory
    laid = plan.shard(u)
    tracemalloc.start()
    got = plan(*laid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close((got, laid), (edges(u), (u,)))
    assert peak < 0.7 * u.nbytes
    assert_close(mc.plan(reread, u, mesh=mesh)(u), reread(u))


@pytest.mark.ranks(2)
def test_changes_in_place_reach_the_callers_array(comm):
    def relax(u, heat):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2]) + heat[1:-1]
        return u.sum()

    mesh, (want, heat) = comm.mesh(x=2), filled([mc.Spec((9, 4))] * 2)
    plan = mc.plan(relax, want, heat, mesh=mesh, machine=SLOW_CORES)
    plain, sharded = want.copy(), mc.shard(want, mesh, (None, "x"))
    for _ in range(2):
        total = relax(want, heat)
        assert_close((plan(plain, heat), plan(sharded, heat), sharded), (total, total, want))
        np.testing.assert_allclose(plain, want)
    with pytest.raises(ValueError, match="share its memory"):
        plan(sharded, sharded)
    with pytest.raises(ValueError, match="writable"):
        plan(np.broadcast_to(1.0, (9, 4)), heat)


@pytest.mark.ranks(2)
def test_new_entries_reach_the_callers_dicts_and_lists(comm):
    def step(state, x):
        state["turn"] += 1
        state["layers"][0] = tuple(w + x * state["turn"] for w in state["layers"][0])
        state["old"], state["new"] = state["new"], state["old"] * x
        return state["new"]

    def fresh():
        return {"turn": 0, "layers": [(x + 1, x + 2)], "old": x + 3, "new": x + 4, "none": None}

    mesh, x = comm.mesh(x=2), np.arange(6.0)
    state, want, plan = fresh(), fresh(), mc.plan(step, fresh(), x, mesh=mesh, machine=SLOW_CORES)
    layers = state["layers"]
    for _ in range(3):
        assert plan(state, x) is state["new"] and state["layers"] is layers
        step(want, x)
        assert_close(state, want)
    with pytest.raises(ValueError, match="adds or removes"):
        mc.plan(lambda log: log.append(x), [], mesh=mesh)


@pytest.mark.ranks(2)
def test_on_the_gpu(comm, cupy):
    def fn(a, b, c, rate):
        return (a * b + np.arange(6.0)).sum(0) * rate, (b + c).T

    mesh, (a, b, c) = comm.mesh(x=2), filled([mc.Spec((10, 6))] * 3)
    plan = mc.plan(fn, a, b, c, 1.0, mesh=mesh, machine=SLOW_CORES)
    got = plan(cupy.asarray(a), mc.shard(cupy.asarray(b), mesh, ("x", None)), c, 0.5)
    for one, other in zip(got, fn(a, b, c, 0.5), strict=True):
        np.testing.assert_allclose(one.gather().get(), other)


@pytest.mark.ranks(3)
def test_all_ranks_get_the_same_plan_though_their_solvers_would_differ(comm, monkeypatch):
    def odd_solver(problem, limit):
        return search.Solution(tuple(comm.rank % size for size in problem.sizes), 0.0)

    if comm.rank:
        monkeypatch.setattr(search, "solve", odd_solver)
    plan = mc.plan(two_layers, *[mc.Spec((64, 64))] * 3, mesh=comm.mesh(x=3))
    assert plan.explain() == comm.broadcast(plan.explain())


@pytest.mark.ranks(3)
def test_a_failure_on_one_rank_is_an_error_on_all(comm, monkeypatch):
    mesh, x, odd = comm.mesh(x=3), np.arange(36.0).reshape(6, 6), comm.rank == 1
    for arguments, options in [
        ((np.exp if odd else np.sin, x), {}),
        ((np.exp, x[: 5 + odd]), {}),
        ((lambda a: a * (x + odd), x), {}),
        ((lambda a: a.sum(int(odd)), x), {}),
        ((np.exp, x), {"memory_limit": 1e6 + odd}),
        ((np.exp, x), {"machine": mc.Machine(flops=1 + odd)}),
        ((lambda a: a * (1 // (not odd)), x), {}),
        ((lambda a: a * float(a[0, 0] if odd else 1), x), {}),
    ]:
        with pytest.raises(mc.MismatchError, match="rank 1"):
            mc.plan(*arguments, mesh=mesh, **options)
    with pytest.raises(mc.StrategyError, match="least memory that would is 192 bytes"):
        mc.plan(np.exp, x, mesh=mesh, memory_limit=191)
    with pytest.raises(mc.StrategyError, match="control flow") as refusal:
        mc.plan(lambda a: a if a.any() else -a, x, mesh=mesh)
    assert "<lambda>" in [entry.name for entry in refusal.traceback]

    rows = np.arange(6)
    plan = mc.plan(
        lambda a, i: a[i].sum(0), x, rows, mesh=mesh, input_layouts=[(None, None), ("x",)], machine=SLOW_CORES
    )
    for arguments in [(x + odd, rows), (x[: 6 - odd], rows), (x, rows)[: 2 - odd], (x, rows / 1 if odd else rows)]:
        with pytest.raises(mc.MismatchError, match="rank 1"):
            plan(*arguments)
    with pytest.raises(ValueError, match=r"argument 0 is float64 of shape \(3, 6\), but was .* \(6, 6\)"):
        plan(x[:3], rows)
    with pytest.raises((IndexError, mc.RankError), match="index 6 is out of bounds"):
        plan(x, rows + 1)
    assert_close(plan(x, rows), x.sum(0))

    monkeypatch.setattr(search, "solve", lambda *_: 1 / 0)
    with pytest.raises(mc.RankError if comm.rank else ZeroDivisionError):
        mc.plan(np.exp, x, mesh=mesh)
    assert comm.allreduce(1) == 3


def cross_entropy(weights, x, labels):
    scores = x @ weights
    scores = scores - scores.max(1, keepdims=True)
    return (np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]).mean()


@pytest.mark.ranks(4)
def test_gradients_of_other_kinds(comm):
    weights, x = filled([mc.Spec((7, 5)), mc.Spec((33, 7))])
    labels = np.arange(33) % 5
    for fn, *arguments in [
        (mc.value_and_grad(cross_entropy), weights, x, labels),
        (mc.grad(lambda table, rows: (table[rows] ** 2).sum()), weights, labels),
        (mc.grad(lambda a: (mc.grad(lambda b: (b**3).sum())(a) ** 2).sum()), x),
        (mc.grad(lambda scale, a: (scale * a).sum()), 2.0, x),
        (mc.grad(lambda w, a: ((a @ w).sum(), {"mean": a.mean()}), has_aux=True), weights, x),
    ]:
        plan = mc.plan(fn, *arguments, mesh=comm.mesh(x=2, y=2), machine=SLOW_CORES)
        assert_close(plan(*arguments), fn(*arguments))


@pytest.mark.ranks(2)
def test_a_zero_d_argument_is_changed_in_place(comm):
    def count(total, x):
        total += x.sum()
        return x * 2

    total, x = np.zeros(()), np.arange(4.0)
    plan = mc.plan(count, total, x, mesh=comm.mesh(x=2))
    sharded, _ = plan.shard(total, x)
    for argument in (total, sharded, sharded):
        plan(argument, x)
    assert (float(total), float(sharded)) == (6, 12)
