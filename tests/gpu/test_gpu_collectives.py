"""The collectives on CuPy arrays give NumPy's answer, by every transport."""

import itertools

import numpy as np
import pytest
from oracle import DTYPES, MOVEMENTS, REDUCTIONS, algorithms_of, assert_same, data, expected, inputs, ops_of

GPU_DTYPES = [dtype for dtype in DTYPES if dtype != np.longdouble]


def check(comm, cupy, collective, xs, x=None, **options):
    x = cupy.asarray(xs[comm.rank]) if x is None else x
    result = getattr(comm, collective)(x, **options)
    wanted = expected(collective, xs, comm.rank, **{k: v for k, v in options.items() if k not in ("algorithm", "out")})
    if wanted is not None:
        assert isinstance(result, cupy.ndarray) and result.device.id == cupy.cuda.Device().id
        assert result is options.get("out", result)
    assert_same(None if result is None else result.get(), wanted)
    if options.get("out") is None:
        assert_same(x.get(), xs[comm.rank])


@pytest.mark.ranks(1, 3)
def test_every_collective_and_algorithm(comm, cupy, transport, small_waves):
    for collective, shape in itertools.product(REDUCTIONS + MOVEMENTS, [(0, 2), (2,), (6, 5), (1301, 3)]):
        rooted = {"root": comm.size - 1} if collective in ("reduce", "broadcast", "gather", "scatter") else {}
        for algorithm in algorithms_of(collective):
            check(comm, cupy, collective, inputs(comm.size, shape), algorithm=algorithm, **rooted)
    check(comm, cupy, "scan", inputs(comm.size, (700,), np.int8), exclusive=True)
    assert comm.gpu_transport == transport


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["nccl", "ipc"], indirect=True)
def test_every_op_and_dtype(comm, cupy, transport):
    for dtype in GPU_DTYPES:
        for op in ops_of(dtype):
            check(comm, cupy, "allreduce", inputs(comm.size, (37,), dtype), op=op)
        check(comm, cupy, "allgather", inputs(comm.size, (5,), dtype))


@pytest.mark.ranks(2)
def test_megabytes_are_right_to_the_last_element(comm, cupy, transport):
    xs = [np.arange(2_600_001, dtype=np.float64) * (rank + 1) for rank in range(comm.size)]
    check(comm, cupy, "broadcast", xs)
    check(comm, cupy, "allreduce", [x[: len(x) // 2] for x in xs], algorithm="ring")


@pytest.mark.ranks(3)
def test_layouts_axes_and_outs(comm, cupy, own_gpu):
    xs = inputs(comm.size, (7, 6))
    own = xs[comm.rank]
    views = [cupy.asarray(own.T.copy()).T, cupy.asarray(own.repeat(2, 1))[:, ::2], cupy.asarray(own[::-1].copy())[::-1]]
    for collective in REDUCTIONS + MOVEMENTS:
        check(comm, cupy, collective, xs, views[comm.rank])
    for collective in ("reduce_scatter", "allgather", "gather", "scatter"):
        check(comm, cupy, collective, xs, axis=1)
    check(comm, cupy, "allreduce", xs, out=cupy.empty((6, 14), np.float32)[:, ::2].T)
    check(comm, cupy, "allgather", [data(rank, (2 * rank, 3)) for rank in range(comm.size)])
    for collective in ("allreduce", "broadcast", "allgather"):
        check(comm, cupy, collective, inputs(comm.size, ()))


@pytest.mark.ranks(3)
def test_out_may_overlap_the_input(comm, cupy, transport, small_waves):
    xs = inputs(comm.size, (3001,))
    for shift, algorithm in itertools.product((0, 1), ("auto", "ring", "tree")):
        room = cupy.asarray(np.append(xs[comm.rank], np.float32(0)))
        check(comm, cupy, "allreduce", xs, room[:-1], op="mean", out=room[shift:][:3001], algorithm=algorithm)


@pytest.mark.ranks(3)
def test_what_nccl_would_get_wrong(comm, cupy, transport):
    nans = [np.where(np.arange(3) == rank, np.nan, 1.0) for rank in range(comm.size)]
    check(comm, cupy, "allreduce", nans, op="max")
    check(comm, cupy, "allreduce", [np.float16([2048 if rank == 0 else 1]) for rank in range(3)])  # 2050, not 2048
    check(comm, cupy, "allreduce", [np.arange(50, dtype=np.float32) * (rank == 0) for rank in range(3)], op="mean")
    check(comm, cupy, "allreduce", [np.int32([2**31 - 1])] * 3)


@pytest.mark.ranks(3)
def test_a_function_gets_gpu_arrays_in_rank_order(comm, cupy, transport):
    def append_digit(left, right):
        assert isinstance(left, cupy.ndarray) and isinstance(right, cupy.ndarray)
        return left @ right

    xs = inputs(comm.size, (2, 2), np.float64)
    result = comm.allreduce(cupy.asarray(xs[comm.rank]), append_digit)
    assert_same(result.get(), xs[0] @ xs[1] @ xs[2])


@pytest.mark.ranks(3)
def test_a_receiver_needs_no_array_and_gets_one_on_its_own_gpu(comm, cupy, own_gpu):
    sent = data(0, (4, 3), np.int16)
    x = cupy.asarray(sent) if comm.rank == 1 else None
    results = [comm.broadcast(x, root=1), comm.broadcast(("label", x), root=1)[1]]
    results.append(comm.scatter([x] * comm.size, root=1))
    for result in results:
        assert result.device.id == cupy.cuda.Device().id
        assert_same(result.get(), sent)


@pytest.mark.ranks(2)
def test_send_and_receive(comm, cupy, own_gpu):
    peer = 1 - comm.rank
    for shape in [(), (0,), (5, 3), (300, 101)]:
        xs = inputs(2, shape)
        x = cupy.asarray(xs[comm.rank].T.copy()).T
        arrived = comm.sendrecv(x, peer, peer)
        assert arrived.device.id == cupy.cuda.Device().id
        assert_same(arrived.get(), xs[peer])
        assert_same(comm.sendrecv(x, peer, peer, out=np.empty(shape, np.float32)), xs[peer])
        assert comm.sendrecv(xs[comm.rank], peer, peer, out=x) is x
        assert_same(x.get(), xs[peer])


@pytest.mark.ranks(2)
def test_work_is_ordered_on_the_current_stream(comm, cupy, transport):
    """Nothing here synchronizes before the last line, and the output is still being zeroed when the call starts."""
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            x = cupy.ones(20_000, np.float64)
            for turn in range(10):
                for _ in range(10):
                    x = x + 1
                out = cupy.zeros(len(x), np.float64)
                x = comm.allreduce(x, out=out, algorithm="auto" if turn % 2 else "ring") / 2
                x = comm.broadcast(x, root=turn % 2, out=cupy.zeros(len(x), np.float64))
            assert (x.get() == 101).all()
