import itertools
import math
import sys

import numpy as np
import optree
import pytest
from layouts import assert_matches
from programs import PROGRAMS
from test_rules import ROUNDED, cases

import mpicoll as mc
from mpicoll.algorithms.simulation import predict, volume_of
from mpicoll.algorithms.topology import Topology

STAGES = [tuple(range(1024)), tuple(range(1024, 1050))]
SHAPE = (2, 4, 8, 16)


def identity(x):
    return x


def test_stages_are_consecutive_runs():
    assert mc.stages(range(1050), [1024, 26]) == STAGES
    assert mc.stages([7, 3, 5], (1, 2)) == [(7,), (3, 5)]
    assert mc.stages(4, [2, 2]) == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("devices", "sizes", "message"),
    [
        (range(8), [4, 5], "take 9 devices, but there are 8"),
        (range(8), [4], "take 4 devices"),
        (range(8), [8, 0], "stage 1"),
        (range(8), [9, -1], "stage 1"),
        ([0, 1, 1], [3], "distinct"),
        ([], [], "from 1 to"),
    ],
)
def test_bad_stages_are_refused(devices, sizes, message):
    with pytest.raises(mc.StrategyError, match=message):
        mc.stages(devices, sizes)


def test_identity_on_the_first_stage():
    s = mc.Strategy(identity, [SHAPE], [SHAPE], STAGES[0])
    assert (s.cuts, s.device_matrix) == ((SHAPE,), SHAPE)
    assert s.input_slice_shapes == s.output_slice_shapes == ((1, 1, 1, 1),)
    assert s.input_tensor_maps == s.output_tensor_maps == ((3, 2, 1, 0),)


@pytest.mark.parametrize(
    ("fn", "shapes", "cuts", "devices", "message"),
    [
        (identity, [SHAPE], [SHAPE, SHAPE], 1024, "cuts for 2 inputs, but shapes for 1: there is no input 1"),
        (identity, [SHAPE], [(2, 4, 8)], 1024, r"input 0 .* 4 dimensions.*dimension 3 has none"),
        (identity, [SHAPE], [(2, 4, 16, 1)], 1024, "input 0, dimension 2 .* 16 does not divide its length, 8"),
        (identity, [SHAPE], [(2, 2, 1, 1)], 26, "input 0, dimension 1.* 4, does not divide the stage of 26"),
        (identity, [SHAPE], [(0, 1, 1, 1)], 8, "input 0, dimension 0 .* at least 1"),
        (identity, [SHAPE], [(1, 2.0, 1, 1)], 8, "input 0, dimension 1 .* whole number"),
        (identity, [SHAPE], SHAPE, 8, "a sequence for each input"),
        (np.matmul, [(4, 8), (8, 4)], [(1, 2), (4, 1)], 8, "input 1, dimension 0 .* input 0, dimension 1 into 2"),
        (lambda x: np.tile(x, (1, 2)), [(4, 4)], [(1, 2)], 2, "input 0, dimension 1 .* tile needs it whole"),
        (lambda x: x + x.T, [(4, 4)], [(2, 1)], 2, "input 0, dimension 0 .* same cut along two"),
    ],
)
def test_a_refusal_names_the_input_the_dimension_and_the_reason(fn, shapes, cuts, devices, message):
    with pytest.raises(mc.StrategyError, match=message):
        mc.Strategy(fn, shapes, cuts, devices)


@pytest.mark.parametrize(("shape", "filling", "every"), [(SHAPE, 2, 120), ((4, 16, 8, 16), 20, 285)])
def test_counts_and_costs_of_listed_strategies(shape, filling, every):
    listed = mc.strategies(identity, [shape], STAGES[0])
    assert len({s.cuts for s in listed}) == len(listed) == filling
    assert len({s.cuts for s in mc.strategies(identity, [shape], STAGES[0], fill=False)}) == every
    assert [s.cost for s in listed] == [mc.Strategy(identity, [shape], s.cuts, STAGES[0]).cost for s in listed]


def test_cuts_need_not_be_powers_of_two():
    listed = mc.strategies(identity, [(26, 39)], STAGES[1])
    assert {s.cuts for s in listed} == {((1, 1),), ((26, 1),), ((2, 13),)}
    assert mc.Strategy(identity, [(26, 39)], [(1, 13)], STAGES[1]).device_matrix == (1, 13, 2)


def test_the_list_is_exactly_what_is_accepted():
    shapes, accepted = [(6, 4), (4, 3)], set()
    for m, k, other_k, n in itertools.product(range(1, 7), range(1, 5), range(1, 5), range(1, 4)):
        try:
            accepted.add(mc.Strategy(np.matmul, shapes, [(m, k), (other_k, n)], 12).cuts)
        except mc.StrategyError:
            continue
    assert {s.cuts for s in mc.strategies(np.matmul, shapes, 12, fill=False)} == accepted
    filling = {(a, b) for a, b in accepted if math.prod(a) * b[1] in (1, 12)}
    assert {s.cuts for s in mc.strategies(np.matmul, shapes, 12)} == filling


def test_matmul_lists_batch_m_k_n_and_then_repeats():
    s = mc.Strategy(lambda a, b: a @ b.mT, [(8, 16), (2, 32, 16)], [(4, 8), (2, 1, 8)], 128)
    assert s.device_matrix == (2, 4, 8, 1, 2)
    assert (s.input_tensor_maps, s.output_tensor_maps) == (((3, 2), (4, 1, 2)), ((4, 3, 1),))
    assert (s.input_slice_shapes, s.output_slice_shapes) == (((2, 2), (1, 32, 2)), ((1, 2, 32),))


def test_transpose_and_broadcasting():
    s = mc.Strategy(np.transpose, [(128, 64)], [(4, 8)], 32)
    assert (s.device_matrix, s.output_tensor_maps, s.output_slice_shapes) == ((4, 8), ((0, 1),), ((8, 32),))
    s = mc.Strategy(np.add, [(64, 1), (32,)], [(2, 1), (4,)], 8)
    assert (s.device_matrix, s.input_tensor_maps) == ((2, 4), ((1, -1), (0,)))


def test_bare_shapes_work_for_ops_on_integers():
    assert len(mc.strategies(np.bitwise_and, [(8, 8), (8, 8)], 4)) == 4
    assert len(mc.strategies(lambda table, rows: table[rows], [(8, 8), (4,)], 2)) == 4


def test_costs_follow_the_machine():
    machine = mc.Machine(flops=1e9, memory_bandwidth=1e8)
    shapes = [(64, 32), (32, 16)]
    rows = mc.Strategy(np.matmul, shapes, [(4, 1), (1, 1)], 4, machine=machine).cost
    held = 4 * (16 * 32 + 32 * 16 + 16 * 16)
    assert rows == (pytest.approx(2 * 16 * 32 * 16 / 1e9 + held / 1e8), 0, held, 0)
    wide = mc.Strategy(np.matmul, [mc.Spec(shape, None, "f8") for shape in shapes], [(4, 1), (1, 1)], 4)
    assert wide.cost.memory == 2 * held

    def summed(devices, **rates):
        return mc.Strategy(np.matmul, [(512, 64), (64, 512)], [(1, 4), (4, 1)], devices, machine=mc.Machine(**rates))

    within = summed(4).cost
    assert within.sent == 2 * 3 * 512 * 512 * 4
    assert summed(4, network_bandwidth=1e6).cost == within
    assert summed(4, node_bandwidth=1e9).cost.communication > within.communication + 1e-3
    assert summed([0, 8, 16, 24], network_bandwidth=1e6).cost.communication == pytest.approx(1.5 * 1.048576, 0.01)
    assert summed(4, ranks_per_node=1, network_latency=1).cost.communication > 2


def valid(name, trials):
    for _, rng, function, arrays in cases(name, trials, 11):
        try:
            yield rng, function, arrays, function(*arrays)
        except (TypeError, ValueError, IndexError, OverflowError):
            continue


@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(4)
def test_strategies_of_every_rule_are_priced_and_run(comm):
    cut = 0
    for name in sorted(PROGRAMS.keys() - {"reshard"}):
        for rng, function, arrays, want in valid(name, 6):
            try:
                listed = mc.strategies(function, arrays, comm.size, fill=False)
            except mc.StrategyError as error:
                assert "depend on data" in str(error)
                continue
            s = listed[rng.integers(len(listed))]
            assert s.cost == mc.Strategy(function, arrays, s.cuts, comm.size).cost
            mesh = comm.mesh(**s.mesh.sizes)
            operands = [mc.shard(x, mesh, layout) for x, layout in zip(arrays, s.input_layouts, strict=True)]
            assert tuple(x.local.shape for x in operands) == s.input_slice_shapes
            assert_matches(function(*operands), want, name in ROUNDED)
            cut += len(listed) > 1
    assert cut > 40


def test_planning_needs_no_mpi(command):
    script = """
import sys
sys.modules["mpi4py"] = None
import numpy as np, mpicoll as mc
assert mc.strategies(np.matmul, [(64, 64), (64, 64)], 1024)[-1].cost.memory
print(mc.plan(mc.grad(lambda w, x: (x @ w).var()), *[mc.Spec((4096, 4096))] * 2, mesh=mc.Mesh(x=32, y=32)).explain())
"""
    finished = command(sys.executable, "-c", script, timeout=60)
    assert finished.returncode == 0, finished.stderr
    assert "matmul" in finished.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"reshard"}))
def test_every_listed_strategy_has_a_cost_and_numpys_shapes(name):
    for _, function, arrays, want in valid(name, 8):
        wanted = [np.shape(result) for result in optree.tree_leaves(want)]
        for s in mc.strategies(function, arrays, 6, fill=False):
            assert 0 <= s.cost.time < math.inf
            results = zip(wanted, s.output_layouts, s.output_slice_shapes, strict=True)
            assert all(mc.Spec(shape, layout).piece_sizes.max() == math.prod(own) for shape, layout, own in results)


@pytest.mark.parametrize("devices", [2, 8, 64, 1024])
@pytest.mark.parametrize("side", [512, 4096])
def test_an_allreduce_costs_about_what_the_simulator_says(devices, side):
    machine, dtype = mc.Machine(), np.dtype("f4")
    s = mc.Strategy(np.matmul, [(side, 1024), (1024, side)], [(1, devices), (devices, 1)], devices)
    volume, topology = volume_of("allreduce", 4 * side * side, dtype, devices), Topology.filled(devices, 8)
    assert 0.6 < s.cost.communication / predict(volume, "auto", topology, machine).seconds < 1.5
