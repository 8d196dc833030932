"""Layouts from shapes alone. Nothing here starts MPI."""

import pickle
import time

import numpy as np
import pytest

import mpicoll as mc
from mpicoll.sharding.graph import trace
from mpicoll.sharding.routes import reshard_bytes, route

MESH = mc.Mesh(x=2, y=2)


def spec(shape, *entries, mesh=MESH, **options):
    return mc.Spec(shape, mc.Layout(mesh, entries, **options))


def mapped(shape, mapping):
    return mc.Spec(shape, mc.Layout.from_dims_mapping(MESH, mapping))


def texts(specs):
    return [repr(one).removeprefix("float32") for one in specs]


def test_tile_gives_up_only_the_cuts_of_repeated_dimensions():
    found = mc.propagate(lambda x: np.tile(x, (2, 2, 1, 1)), mapped((6, 8, 10), [0, -1, 1]))
    assert found.inputs[0].layout.dims_mapping == [-1, -1, 1]
    assert found.outputs[0].shape == (2, 12, 8, 10)
    assert (found.outputs[0].layout.dims_mapping, found.outputs[0].layout.partial) == ([-1, -1, -1, 1], {})


def test_tile_backward_keeps_the_gradients_cut_and_leaves_a_sum_pending():
    x, out_grad = mapped((6, 8, 10), [0, -1, 1]), mapped((2, 12, 8, 10), [0, -1, -1, 1])
    found = mc.propagate_grad(lambda x: np.tile(x, (2, 2, 1, 1)), [x], out_grad)
    assert [one.layout.dims_mapping for one in found.inputs] == [[-1, -1, 1], [0, -1, -1, 1]]
    (grad,) = found.outputs
    assert (grad.shape, grad.layout.dims_mapping, grad.layout.partial) == (x.shape, [-1, -1, 1], {"x": "sum"})


ROWS, COLUMNS, GRID = spec((8, 6), "x", None), spec((8, 6), None, "x"), spec((8, 6), "x", "y")
PENDING = spec((8, 6), None, "y", partial={"x": "sum"})


@pytest.mark.parametrize(
    ("function", "specs", "inputs", "output"),
    [
        (np.add, [ROWS, COLUMNS], ["[8@x,6]", "[8@x,6]"], "[8@x,6]"),
        (np.add, [spec((6,), "x"), ROWS], ["[6]", "[8@x,6]"], "[8@x,6]"),
        (np.add, [ROWS, spec((6,), "y")], ["[8@x,6@y]", "[6@y]"], "[8@x,6@y]"),
        (np.add, [ROWS, spec((8, 6), ("x", "y"), None)], ["[8@(x,y),6]"] * 2, "[8@(x,y),6]"),
        (np.exp, [spec((8, 6), None, None)], ["[8,6]"], "[8,6]"),
        (np.matmul, [GRID, spec((6, 4), None, None)], ["[8@x,6@y]", "[6@y,4]"], "[8@x,4]{sum pending on y}"),
        (np.matmul, [ROWS, spec((6, 100), None, "x")], ["[8,6]", "[6,100@x]"], "[8,100@x]"),
        (np.matmul, [ROWS, spec((6, 2), None, "x")], ["[8@x,6]", "[6,2]"], "[8@x,2]"),
        (np.sum, [GRID], ["[8@x,6@y]"], "[]{sum pending on x,y}"),
        (lambda a: a.max(0), [GRID], ["[8@x,6@y]"], "[6@y]{max pending on x}"),
        (lambda a: a.reshape(48), [GRID], ["[8@x,6]"], "[48@x]"),
        (lambda a: a[1:].cumsum(0), [GRID], ["[8@x,6@y]"], "[7@x,6@y]"),
        (lambda a: (2 * a - a).T, [PENDING], texts([PENDING]), "[6@y,8]{sum pending on x}"),
        (lambda a: a + 1, [PENDING], ["[8,6@y]"], "[8,6@y]"),
        (lambda a: a * np.inf, [PENDING], ["[8,6@y]"], "[8,6@y]"),
        (lambda a: a.max(0), [PENDING], ["[8,6@y]"], "[6@y]"),
        (lambda a: a.reshard(("y", "x")), [ROWS], ["[8@y,6@x]"], "[8@y,6@x]"),
    ],
)
def test_cuts_are_kept_never_invented_and_conflicts_go_to_the_fewest_bytes(function, specs, inputs, output):
    found = mc.propagate(function, *specs)
    assert (texts(found.inputs), texts(found.outputs)) == (inputs, [output])


def test_gradients_of_a_matrix_product():
    x, w = spec((8, 6), "x", None), spec((6, 4), None, "y")
    found = mc.propagate_grad(np.matmul, [x, w], spec((8, 4), "x", "y"))
    assert texts(found.outputs) == ["[8@x,6]{sum pending on y}", "[6,4@y]{sum pending on x}"]


def test_a_sums_gradient_is_cut_like_its_input():
    assert mc.propagate(mc.grad(lambda a: (2 * a).mean()), GRID).outputs == [GRID]


def test_thousands_of_devices_and_petabytes_need_no_mpi(job):
    done = job(
        """
        import sys
        import numpy as np
        import mpicoll as mc

        mesh = mc.Mesh(data=128, model=64)
        x = mc.Spec((1 << 30, 1 << 18), mc.Layout(mesh, ("data", None)))
        w = mc.Spec((1 << 18, 1 << 18), mc.Layout(mesh, (None, "model")))
        print(*mc.propagate(mc.grad(lambda w, x: (np.tanh(x @ w) @ w.T - x).var()), w, x).outputs)
        print({"mpi4py.MPI", "numba"} & set(sys.modules))
        """,
        ranks=None,
    )
    assert done.stdout.splitlines() == ["float32[262144,262144@model]{sum pending on data}", "set()"], done.stderr


def test_many_operands_in_conflict_are_settled_quickly():
    mesh = mc.Mesh(x=8, y=8, z=8)
    orders = [np.random.default_rng(seed).permutation(["x", "y", "z"]).tolist() for seed in range(30)]
    started = time.process_time()
    found = mc.propagate(lambda *xs: np.stack(xs), *(spec((64, 64, 64), *order, mesh=mesh) for order in orders))
    assert len(set(found.inputs)) == 1 and time.process_time() - started < 10


def test_control_flow_on_data_is_refused_in_a_trace():
    with pytest.raises(TypeError, match="cannot depend on data"):
        mc.propagate(lambda a: a if a.sum() > 0 else -a, ROWS)


def test_a_trace_reports_writes_to_its_inputs_and_drops_unused_ops():
    def step(u, v):
        np.exp(v)
        u[1:][:2] += 1

    graph = trace(step, ROWS, ROWS)
    assert list(graph.written) == [0] and "exp" not in [node.rule.name for node in graph.nodes]


@pytest.mark.parametrize(
    ("source", "target", "collectives", "elements"),
    [
        (spec((8, 6), None, None), GRID, ["slice"], 0),
        (ROWS, COLUMNS, ["alltoallv"], 48),
        (GRID, ROWS, ["allgather"], 48),
        (GRID, spec((8, 6), "y", "x"), ["alltoallv"], 24),
        (PENDING, GRID, ["reduce_scatter"], 48),
        (PENDING, PENDING.finished(), ["allreduce"], 96),
        (GRID, PENDING, ["pad"], 0),
    ],
)
def test_routes(source, target, collectives, elements):
    assert [leg.collective for leg in route(source, target)] == collectives
    assert reshard_bytes(source, target) == 4 * elements


def test_uneven_cuts_nest_axis_by_axis():
    assert spec((10,), ("x", "y")).bounds == ((0, 3, 5, 8, 10),)
    assert [spec((10,), ("y", "x")).box(rank)[0].start for rank in range(4)] == [0, 5, 3, 8]


def test_layouts_and_specs_are_values():
    assert mc.Layout(MESH, ("x", None, "y")) == mc.Layout.from_dims_mapping(mc.Mesh(x=2, y=2), [0, -1, 1])
    assert (
        spec((8, 6), "x", None, bounds=[(0, 4, 8), None]) == ROWS != spec((8, 6), "x", None, bounds=[(0, 1, 8), None])
    )
    assert {pickle.loads(pickle.dumps(PENDING))} == {PENDING}
    assert repr(spec((8, 4), "x", None)) == "float32[8@x,4]"


def test_drawing():
    assert mc.Layout(MESH, (None, "y")).draw((4, 5)).splitlines()[2::2] == [
        "|     | 0:3            | 3:5            |",
        "| 0:4 | rank 0, rank 2 | rank 1, rank 3 |",
    ]
    assert len(spec((4096, 4096), "x", "y", mesh=mc.Mesh(x=64, y=64)).draw().splitlines()) < 80


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mc.Mesh(x=0), "at least 1"),
        (lambda: mc.Mesh(x=2.0), "integer"),
        (lambda: mc.Layout(MESH, ("x", "x")), "used twice"),
        (lambda: mc.Layout(MESH, ("x",), partial={"x": "sum"}), "used twice"),
        (lambda: mc.Layout(MESH, ("z",)), "no axis 'z'"),
        (lambda: mc.Layout(MESH, "x"), "one entry per dimension"),
        (lambda: mc.Layout(MESH, (), partial={"x": "sum", "y": "max"}), "one op"),
        (lambda: mc.Layout.from_dims_mapping(MESH, [2]), "lacks"),
        (lambda: spec((8,), "x", None), r"2 entries, but shape \(8,\)"),
        (lambda: spec((8,), "x", bounds=[(0, 3, 7)]), "from 0 to 8"),
        (lambda: mc.zeros(4, MESH, ("x",)), r"comm\.mesh"),
        (lambda: mc.propagate(np.add, ROWS, spec((8, 6), "x", None, mesh=mc.Mesh(x=4))), "different meshes"),
    ],
)
def test_bad_descriptions_are_refused(make, message):
    with pytest.raises(mc.Error, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError | TypeError)
