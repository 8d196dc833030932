"""Trees, `Ragged`, `SparseRows`, prepared calls and other libraries' arrays, on the GPU."""

import sys
from types import ModuleType

import numpy as np
import optree
import pytest
from oracle import BFLOAT16, MOVEMENTS, REDUCTIONS, assert_same, data, expected, inputs

import mpicoll as mc


def tree_of(rank):
    return {"w": [data(rank, (6, 3)), data(rank, (40_002,))], "steps": data(rank, (3, 2), np.int8).T.repeat(3, 0)}


@pytest.mark.ranks(3)
def test_trees(comm, cupy, transport):
    trees = [tree_of(rank) for rank in range(comm.size)]
    for collective in REDUCTIONS + MOVEMENTS:
        call, x = getattr(comm, collective), optree.tree_map(cupy.asarray, trees[comm.rank])
        result = call(None if comm.rank and collective in ("broadcast", "scatter") else x)
        again = call(x, out=optree.tree_map(cupy.zeros_like, result))
        for leaf, twin, *xs in zip(*map(optree.tree_leaves, (result, again, *trees)), strict=result is not None):
            assert_same(leaf.get(), expected(collective, xs, comm.rank))
            assert_same(twin.get(), leaf.get())
    x = {"w": x["w"]}
    assert comm.allreduce(x, "mean", weight=comm.rank == 1, out=x) is x
    assert_same(x["w"][1].get(), trees[1]["w"][1])


def assert_same_structured(cupy, result, wanted):
    assert type(result) is type(wanted)
    if wanted is not None:
        assert isinstance(result.values, cupy.ndarray)
        assert_same(result.values.get(), wanted.values)
        assert all(map(np.array_equal, result._index(), wanted._index()))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_ragged_and_sparse_rows(comm, cupy, own_gpu, algorithm):
    values = data(comm.rank, (5, 2))
    makers = [lambda v: mc.Ragged(v, [[0, 2, 2, 5]]), lambda v: mc.SparseRows(v, [7, comm.rank, 7, 10**8, 0], 10**9)]
    for make in makers:
        for name in ("broadcast", "gather", "allgather", "scatter", "reduce", "allreduce"):
            result, wanted = (getattr(comm, name)(make(v), algorithm=algorithm) for v in (cupy.asarray(values), values))
            assert_same_structured(cupy, result, wanted)
        assert_same_structured(cupy, comm.sendrecv(make(cupy.asarray(values)), comm.rank, comm.rank), make(values))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int8, bool, BFLOAT16])
def test_repeated_rows_are_added_as_on_the_cpu(cupy, dtype):
    rng = np.random.default_rng(0)
    values, rows = (rng.normal(size=(200, 3, 2)) * 50).astype(dtype), rng.integers(0, 9, 200)
    for cut in (slice(None), slice(0)):
        on_gpu, on_host = (mc.SparseRows(v[cut, ::-1], rows[cut], 12) for v in (cupy.asarray(values), values))
        assert_same_structured(cupy, on_gpu.coalesce(), on_host.coalesce())
        assert_same(on_gpu.to_dense().get(), on_host.to_dense())


@pytest.mark.ranks(2)
def test_prepared_calls(comm, cupy, transport):
    for collective in REDUCTIONS + MOVEMENTS:
        step = mc.prepare(getattr(comm, collective), cupy.empty((4, 3), np.float32))
        for seed in range(2):
            xs = inputs(comm.size, (4, 3), seed=seed)
            result = comm.submit(step, cupy.asarray(xs[comm.rank])).result()
            assert_same(None if result is None else result.get(), expected(collective, xs, comm.rank))
        with pytest.raises(ValueError, match=r"prepared for shape \(4, 3\), dtype float32, on the GPU"):
            step(cupy.ones((2, 3), np.float32))
    step = mc.prepare(mc.reduce_axis, cupy.empty((4, 3), np.float32), "max", 0)
    assert_same(step(cupy.asarray(xs[0])).get(), xs[0].max(0))


@pytest.fixture
def other(cupy, monkeypatch):
    """A library that offers nothing but DLPack, and works on a stream of its own."""
    library = ModuleType("other_library")
    stream = cupy.cuda.Stream(non_blocking=True)

    class Tensor:
        __module__ = library.__name__

        def __init__(self, make):
            with stream:
                self._array = make()
                for _ in range(3):
                    self._array *= 1

        def __dlpack_device__(self):
            return self._array.__dlpack_device__()

        def __dlpack__(self, **options):
            with stream:
                return self._array.__dlpack__(**options)

        def get(self):
            with stream:
                return self._array.get()

    library.tensor = lambda values: Tensor(lambda: cupy.asarray(values))

    def from_dlpack(array):
        stream.wait_event(cupy.cuda.get_current_stream().record())
        return Tensor(lambda: cupy.from_dlpack(array))

    library.from_dlpack, library.Tensor = from_dlpack, Tensor
    monkeypatch.setitem(sys.modules, library.__name__, library)
    return library


@pytest.mark.ranks(2)
def test_another_librarys_arrays_come_back_as_its_own_and_on_its_stream(comm, cupy, own_gpu, other):
    xs, peer = inputs(2, (4, 3)), 1 - comm.rank

    def x():
        return other.tensor(xs[comm.rank])

    def check(result, wanted):
        assert type(result) is other.Tensor
        assert_same(result.get(), wanted)

    check(comm.allreduce(x()), xs[0] + xs[1])
    check(comm.broadcast(None if comm.rank else x()), xs[0])
    check(comm.allgather({"a": x()})["a"], np.concatenate(xs))
    check(comm.sendrecv(x(), peer, peer), xs[peer])
    check(mc.reduce_axis(x(), "sum", 0), xs[comm.rank].sum(0))
    # Each of these ends with work on CuPy's stream, for which the library's own does not wait.
    check(comm.allgather(x(), axis=1, out=other.tensor(np.zeros((4, 6), np.float32))), np.concatenate(xs, 1))
    check(comm.allreduce([x()], out=[x()])[0], xs[0] + xs[1])
    check(comm.sendrecv(x(), peer, peer, out=x()), xs[peer])
    check(comm.allreduce(x(), lambda left, right: right, out=x()), xs[1])
    check(mc.reduce_axis(x(), "sum", 0, out=other.tensor(np.zeros(3, np.float32))), xs[comm.rank].sum(0))


@pytest.mark.ranks(2)
def test_pytorch_on_a_side_stream(comm, real_gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.cuda.set_device(mc.bind_gpu())
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1 << 22, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        total = comm.allreduce(x * 3)
        assert (total.dtype, total.device) == (x.dtype, x.device) and (total == 6).all()
        out = torch.zeros(2 << 22, dtype=x.dtype, device="cuda")[::2]
        assert (comm.submit(comm.allreduce, x * 2, out=out).result() == 4).all()
