import json
import math
from collections import Counter

import numpy as np
import pytest

from mpicoll import Hierarchical, Machine
from mpicoll.algorithms.choice import builder_for, names_for
from mpicoll.algorithms.hierarchy import compose
from mpicoll.algorithms.schedule import PATTERNS
from mpicoll.algorithms.simulation import predict, volume_of
from mpicoll.algorithms.topology import Topology
from mpicoll.cli import main

FLOAT32 = np.dtype(np.float32)
FREE = {"node_latency": 0, "node_bandwidth": math.inf, "memory_bandwidth": math.inf}
ONLY_LINKS = Machine(**FREE, network_latency=0, network_bandwidth=1)
ONLY_STEPS = Machine(**FREE, network_latency=1, network_bandwidth=math.inf)


def seconds(collective, algorithm, topology, machine, nbytes):
    return predict(volume_of(collective, nbytes, FLOAT32, topology.size), algorithm, topology, machine).seconds


@pytest.mark.parametrize("collective", PATTERNS)
@pytest.mark.parametrize(("ranks", "per_node"), [(7, 1), (24, 4)])
def test_a_large_call_costs_what_the_busiest_link_carries_in_all_ranks_schedules(collective, ranks, per_node):
    topology, nbytes = Topology.filled(ranks, per_node), 1 << 34
    data = nbytes * (ranks if collective in ("gather", "allgather") else 1)
    for name in names_for(collective):
        composed = Hierarchical("pairwise" if collective == "alltoall" else "ring", name)
        for algorithm in (name, composed) if per_node == 1 else (composed,):
            carried = Counter()
            for rank in range(ranks):
                flat = builder_for(collective, name)(rank, ranks, 0)
                schedule = flat if algorithm == name else compose(collective, algorithm, topology, rank, 0)
                block = data / (ranks if collective == "alltoall" else schedule.blocks)
                for peer, blocks, _ in (send for step in schedule.rounds for send in step.sends):
                    if peer // per_node != rank // per_node:
                        carried["out", rank // per_node] += len(blocks) * block
                        carried["in", peer // per_node] += len(blocks) * block
            predicted = seconds(collective, algorithm, topology, ONLY_LINKS, nbytes)
            assert predicted == pytest.approx(max(carried.values()), rel=0.02), algorithm


@pytest.mark.parametrize(
    ("collective", "algorithm", "steps"),
    [
        ("allreduce", "ring", 126),
        ("allreduce", "halving", 12),
        ("allreduce", "doubling", 6),
        ("allreduce", "tree", 12),
        ("allreduce", "pairwise", 2),
        ("broadcast", "ring", 63),
        ("reduce", "ring", 63),
        ("gather", "centralized", 1),
        ("scan", "doubling", 6),
    ],
)
def test_a_small_call_costs_its_steps_and_the_agreement(collective, algorithm, steps):
    assert seconds(collective, algorithm, Topology(range(64)), ONLY_STEPS, 256) == pytest.approx(steps + 6, abs=0.01)


def simulate(capsys, *words):
    assert main(["simulate", "--json", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_auto_goes_from_few_steps_to_few_bytes_on_4096_ranks(capsys):
    rows = simulate(capsys, "-n", "4096", "--sizes", "16,256M", "--algorithms", "tree,halving")
    auto = [row for row in rows if row["algorithm"] == "auto"]
    assert [row["runs"] for row in auto] == ["doubling", str(Hierarchical("pairwise", "halving"))]
    for row in auto:
        assert row["simulated_seconds"] == min(r["simulated_seconds"] for r in rows if r["bytes"] == row["bytes"])


@pytest.mark.parametrize("rate", ["1Gbit/s", "1 Gbps", "1gbit", "125MB/s", "1.25e8"])
def test_rates_as_people_write_them(capsys, rate):
    words = "broadcast", "-n", "2", "--ranks-per-node=1", "--sizes=125000000", "--network-latency=20us"
    assert simulate(capsys, *words, "--network-bandwidth", rate)[-1]["simulated_seconds"] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--network-bandwidth", "100G"], "100Gbit/s or 8GB/s"),
        (["--network-bandwidth", "0"], "more than 0"),
        (["-n", "1000000"], "at most 16384 ranks"),
        (["allredcue"], "unknown collective"),
        (["--algorithms", "tree/rign"], "unknown algorithm 'rign'"),
        (["scan", "--algorithms", "tree"], "does not apply to scan"),
        (["--dtype", "half-float"], "a name such as float32"),
        (["--algorithms", "tree:x"], "unknown algorithm 'tree:x'"),
        (["--dtype", "U3"], "not defined for dtype"),
    ],
)
def test_bad_options_are_refused(capsys, words, complaint):
    with pytest.raises(SystemExit) as stop:
        raise SystemExit(main(["simulate", *words]))
    assert stop.value.code and complaint in capsys.readouterr().err


def test_the_table_and_the_plot_say_that_they_are_simulated(capsys, tmp_path):
    assert main(["simulate", "--sizes", "16,1M", "--plot", str(tmp_path / "plot.svg")]) == 0
    table = capsys.readouterr().out
    assert "Simulated allreduce: 64 ranks" in table and "auto chooses" in table
    assert "simulated seconds" in (tmp_path / "plot.svg").read_text()
