import dataclasses
import math

import numpy as np
import pytest

import mpicoll as mc


def test_a_model_is_a_frozen_value():
    machine = mc.Machine(ranks_per_node=np.int64(4), network_bandwidth=125_000_000)
    assert {machine} == {mc.Machine(ranks_per_node=4, network_bandwidth=1.25e8)}
    assert machine.nodes(9) == 3
    assert machine.network.seconds(2, 1.25e8) == pytest.approx(1 + 2 * machine.network_latency)
    with pytest.raises(dataclasses.FrozenInstanceError):
        machine.flops = 1


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("node_latency", -1e-6, ValueError),
        ("network_latency", math.inf, ValueError),
        ("network_bandwidth", 0, ValueError),
        ("flops", math.nan, ValueError),
        ("memory_bandwidth", "20 GB/s", TypeError),
        ("ranks_per_node", 0, ValueError),
        ("ranks_per_node", 2.5, TypeError),
    ],
)
def test_bad_values_are_refused_by_name(name, value, kind):
    with pytest.raises(kind, match=name) as caught:
        mc.Machine(**{name: value})
    assert isinstance(caught.value, mc.Error)


@pytest.mark.ranks(1, 3)
def test_all_ranks_measure_the_same_model(comm):
    machine, default = mc.Machine.measure(comm), mc.Machine()
    assert comm.broadcast(machine) == machine
    assert machine.ranks_per_node == comm.allreduce(comm.local_size, "max")
    assert (machine.node != default.node) == (machine.ranks_per_node > 1)
    assert (machine.network != default.network) == (comm.local_size < comm.size)
    assert machine.flops != default.flops


@pytest.mark.ranks(3)
def test_a_job_on_two_nodes_measures_both_links(on_nodes):
    machine, default = mc.Machine.measure(on_nodes("abb")), mc.Machine()
    assert machine.ranks_per_node == 2 and machine.node != default.node and machine.network != default.network
