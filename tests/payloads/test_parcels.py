import tracemalloc

import numpy as np
import pytest
from oracle import BFLOAT16, algorithms_of, assert_same, data


def item(sender, receiver):
    """Large and small arrays of awkward lengths and layouts, among other things."""
    frozen = data(sender, 9, "i2", receiver)
    frozen.flags.writeable = False
    return {
        "name": f"{sender} to {receiver}",
        "large": data(sender, 131_073 * ((sender + receiver) % 3), "u1", receiver),
        "fortran": data(sender, (300, 201), "f4", receiver).T,
        "strided": data(sender, 20, BFLOAT16, receiver)[::3],
        "frozen": frozen,
        "masked": np.ma.array([1, 2, 3], mask=[sender % 2, 0, 1]),
    }


def assert_item(result, sender, receiver):
    wanted = item(sender, receiver)
    assert list(result) == list(wanted) and result["name"] == wanted["name"]
    assert result["masked"].tolist() == wanted["masked"].tolist()
    for key in ("large", "fortran", "strided", "frozen"):
        assert_same(result[key], wanted[key])
        assert result[key].flags.writeable and result[key].flags.aligned


@pytest.mark.ranks(1, 3)
def test_anything_goes_through_every_algorithm(each_comm):
    comm, root = each_comm, each_comm.size - 1
    own = [item(comm.rank, receiver) for receiver in range(comm.size)]
    for algorithm in algorithms_of("broadcast"):
        assert_item(comm.broadcast(own[0], root=root, algorithm=algorithm), root, 0)
    for algorithm in algorithms_of("scatter"):
        assert_item(comm.scatter(own, root=root, algorithm=algorithm), root, comm.rank)
    for algorithm in algorithms_of("alltoall"):
        arrived = comm.alltoall(own, algorithm=algorithm)
        assert len(arrived) == comm.size and not np.shares_memory(
            arrived[comm.rank]["fortran"], own[comm.rank]["fortran"]
        )
        for sender, result in enumerate(arrived):
            assert_item(result, sender, comm.rank)
    before = (comm.rank - 1) % comm.size
    assert_item(comm.sendrecv(own[0], (comm.rank + 1) % comm.size, before), before, 0)


@pytest.mark.ranks(2)
def test_both_ranks_may_send_large_trees_first(comm):
    comm.send(item(comm.rank, 1), 1 - comm.rank)
    assert_item(comm.recv(1 - comm.rank), 1 - comm.rank, 1)


@pytest.mark.ranks(2)
def test_out_takes_the_arrays_of_a_tree_with_other_leaves(comm):
    weights = np.full(40_000, float(comm.rank))
    state = {"step": 7 + comm.rank, "weights": weights}
    result = comm.broadcast(state, root=1, out=state)
    assert result["step"] == 8 and result["weights"] is weights and (weights == 1).all()
    tree = {"a": np.full(40_000, comm.rank), "b": [np.full(2, comm.rank)]}
    assert comm.sendrecv(tree, 1 - comm.rank, 1 - comm.rank, out=tree) is tree
    assert (tree["a"] == 1 - comm.rank).all() and (tree["b"][0] == 1 - comm.rank).all()
    items = [np.full(3, 10 * comm.rank + receiver) for receiver in range(2)]
    assert comm.alltoall(items, out=items) is items
    assert [each[0] for each in items] == [comm.rank, 10 + comm.rank]


@pytest.mark.ranks(1)
def test_a_tree_that_does_not_fit_stays_for_the_next_recv(comm):
    comm.send({"a": np.ones(2), "b": np.ones(3)}, 0)
    first = np.zeros(2)
    for out, message in [
        ({"a": first, "b": np.zeros(4)}, r"leaf \['b'\].*shape \(4,\)"),
        ({"a": first}, "another structure"),
        (first, "what arrives is a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            comm.recv(0, out=out)
    assert not first.any() and comm.recv(0)["b"].tolist() == [1, 1, 1]


@pytest.mark.ranks(2)
def test_a_mask_is_never_written_into_a_plain_out(comm):
    with pytest.raises(TypeError, match="mask"):
        comm.broadcast([np.ma.masked_all(2)], out=[np.zeros(2)])


@pytest.mark.ranks(2)
def test_a_list_that_holds_itself(comm):
    loop = [np.ones(2)]
    loop.append(loop)
    result = comm.broadcast(loop)
    assert result[1] is result


@pytest.mark.ranks(2)
def test_large_arrays_are_copied_only_to_where_they_arrive(each_comm):
    comm, large = each_comm, np.ones(2 << 20)
    for call, arriving in [
        (lambda: comm.alltoall([large, large]), 2),
        (lambda: comm.scatter([large, large]), 1),
        (lambda: comm.broadcast({"name": "w", "value": large}), 1),
        (lambda: comm.sendrecv([large], 1 - comm.rank, 1 - comm.rank), 1),
    ]:
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (arriving + 0.5) * large.nbytes


@pytest.mark.ranks(3)
def test_no_rank_learns_the_lengths_of_others_items(comm):
    for length in range(5):
        assert comm.alltoall(["x" * length * comm.rank] * 3) == ["", "x" * length, "xx" * length]
    assert [call.x.sizes for call in comm._session._guesses] == [()]
