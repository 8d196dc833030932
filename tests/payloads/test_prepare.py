import gc
import weakref

import numpy as np
import pytest
from oracle import LAYOUTS, MOVEMENTS, REDUCTIONS, algorithms_of, assert_same, expected, inputs, laid_out

import mpicoll as mc


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", REDUCTIONS + MOVEMENTS)
def test_a_step_replays_on_other_buffers(each_comm, name):
    comm = each_comm
    options = {"op": "max"} if name in REDUCTIONS else {}
    options |= {"root": comm.size - 1} if name in ("reduce", "broadcast", "gather", "scatter") else {}
    passes = name not in ("broadcast", "scatter") or comm.rank == options["root"]
    for algorithm in algorithms_of(name)[:2]:
        step = mc.prepare(
            getattr(comm, name), np.zeros((7, 2), "f4") if passes else None, algorithm=algorithm, **options
        )
        assert isinstance(step.workspace_bytes, int)
        for seed, layout in enumerate(["c", "c", *LAYOUTS]):
            xs = inputs(comm.size, (7, 2), seed=seed)
            x, wanted = laid_out(xs[comm.rank], layout) if passes else None, expected(name, xs, comm.rank, **options)
            assert_same(step(x), wanted)
            out = None if wanted is None else np.empty_like(wanted)
            assert step(x, out=out) is out
            assert_same(out, wanted)


@pytest.mark.ranks(2)
def test_scalars_trees_weights_counts_and_barriers(each_comm):
    comm = each_comm
    mean, tree = (
        mc.prepare(comm.allreduce, 0.0, "mean"),
        mc.prepare(comm.allreduce, {"a": np.ones(2)}, op="mean", weight=1),
    )
    deal, wait = mc.prepare(comm.alltoallv, np.ones(3), [1, 2]), mc.prepare(comm.barrier)
    for _ in range(2):
        assert mean(4.0 * comm.rank) == 2 and mean(4.0 * comm.rank, weight=1 + 2 * comm.rank) == 3
        x = {"a": np.full(2, 4.0 * comm.rank)}
        assert tree(x)["a"][0] == 2 and tree(x, x, 3 - 2 * comm.rank)["a"][0] == 1
        assert deal(np.arange(3.0)).tolist() == [[0, 0], [1, 2, 1, 2]][comm.rank]
        assert wait() is None and comm.submit(mean, 1.0).result() == 1
    with pytest.raises(ValueError, match=r"prepared for shape \(2,\).* got shape \(3,\).* leaf \['a'\]"):
        tree({"a": np.ones(3)})
    with pytest.raises(ValueError, match="another structure"):
        tree({"b": np.ones(2)})
    with pytest.raises(TypeError, match="takes no weight"):
        deal(np.ones(3), weight=1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["allreduce", "allgather"])
def test_other_shapes_and_dtypes_are_refused_on_every_rank(each_comm, name):
    comm, x = each_comm, np.ones((2, 3), "f4")
    step = mc.prepare(getattr(comm, name), x)
    for other in (np.ones((3, 3), "f4"), np.ones((2, 3), "i4"), [x]):
        getattr(comm, name)(other)  # a plain call that is ready to replay must not let the step through
        out = step(x) * 0
        for culprits in ([0, 1, 2], [1]):
            with pytest.raises(ValueError, match=r"(?s)prepared for shape \(2, 3\), dtype float32.*test_prepare.py"):
                step(other) if comm.rank in culprits else step(x, out)
        assert not out.any() and step(x, out).all()


@pytest.mark.ranks(2)
def test_mistakes_show_when_preparing(comm):
    with pytest.raises(mc.MismatchError, match="differ in shape"):
        mc.prepare(comm.allreduce, np.ones(2 + comm.rank))
    with pytest.raises(TypeError, match="colour"):
        mc.prepare(comm.allreduce, np.ones(2), **({"colour": 1} if comm.rank else {}))
    with pytest.raises(mc.MismatchError, match="which call"):
        mc.prepare(comm.allreduce, 1) if comm.rank else comm.allreduce(1)
    with pytest.raises(TypeError, match="takes a collective"):
        mc.prepare(comm.send, np.ones(2), 0)


@pytest.mark.ranks(2)
def test_preparing_touches_and_keeps_no_buffer_and_a_step_ends_with_its_communicator(comm):
    part, x = comm.split(0), np.ones(4)
    step, alive = mc.prepare(part.allreduce, x, out=x), weakref.ref(x)
    assert (x == 1).all() and step(x, x)[0] == 2 and step(x, x)[0] == 4
    del x
    gc.collect()
    assert alive() is None
    part.close()
    with pytest.raises(mc.Error, match="closed"):
        step(np.ones(4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_the_workspace_is_told_beforehand_and_does_not_grow_with_the_array(each_comm, algorithm):
    sizes = [
        mc.prepare(each_comm.allreduce, np.empty(n, "f4"), algorithm=algorithm).workspace_bytes
        for n in (1 << 22, 1 << 27)
    ]
    assert sizes[0] > 0 and sizes[1] < 32 << 20
    gathered = mc.prepare(each_comm.allgather, np.empty((2, 1 << 24), "u1")[:, ::2])
    assert gathered.workspace_bytes >= 1 << 24  # a strided input is copied


def test_reduce_axis():
    step = mc.prepare(mc.reduce_axis, np.empty((2, 3, 20, 5), "i2"), "sum", 1, keepdims=True)
    x = inputs(1, (2, 3, 20, 5), "i2")[0]
    assert_same(step(x), x.sum(1, keepdims=True))
    assert step.workspace_bytes >= 0
    with pytest.raises(ValueError, match="prepared for"):
        step(x[1:])
