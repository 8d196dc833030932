"""Exact sums, weights and background calls, on CuPy arrays."""

import itertools
import math

import numpy as np
import pytest
from oracle import BFLOAT16, REDUCTIONS, assert_same, inputs

import mpicoll as mc
from mpicoll.payloads.devices import to_host


def same_as_on_the_cpu(comm, cupy, collective, x, *arguments, **options):
    call = getattr(comm, collective)
    result, wanted = call(cupy.asarray(x), *arguments, **options), call(x, *arguments, **options)
    assert result is None or isinstance(result, cupy.ndarray)
    assert_same(to_host(result), wanted)
    return to_host(result)


@pytest.mark.ranks(3)
def test_exact_sums(comm, cupy, transport):
    rng = np.random.default_rng(1)
    xs = rng.normal(size=(3, 400)) * 2.0 ** rng.integers(-60, 60, (3, 400))
    xs[:, :3] = np.transpose(
        [[1e308, 1e308, -1e308], [1, 2.0**-53, 2.0**-200], [np.inf, 1, 1]]
    )  # all in doubt at first
    for collective, algorithm in itertools.product(REDUCTIONS, ("auto", "ring")):
        result = same_as_on_the_cpu(comm, cupy, collective, xs[comm.rank], exact=True, algorithm=algorithm)
        if collective == "allreduce":
            assert result.tolist() == [1e308, *map(math.fsum, xs.T[1:])]
    x = cupy.asarray(xs[comm.rank])
    assert comm.allreduce(x, exact=True, out=x).get()[0] == 1e308
    for dtype in (np.float32, np.complex64, BFLOAT16):
        same_as_on_the_cpu(
            comm, cupy, "allreduce", xs[comm.rank, 3:].astype(dtype), "mean", exact=True, algorithm="tree"
        )
    assert comm.gpu_transport == transport


@pytest.mark.ranks(3)
def test_weighted_means(comm, cupy, own_gpu):
    for collective, dtype in itertools.product(REDUCTIONS, (np.float16, np.int8, np.complex64)):
        xs = inputs(3, (5, 7), dtype)
        result = same_as_on_the_cpu(comm, cupy, collective, xs[comm.rank], "mean", weight=[3, 0, 5][comm.rank])
        if collective == "allreduce":
            assert (result == np.average(xs, 0, [3, 0, 5])).all()
    same_as_on_the_cpu(comm, cupy, "allreduce", np.empty(0), "mean", weight=cupy.asarray(2.0))
    assert comm.gpu_transport


@pytest.mark.ranks(2)
def test_a_trace_shows_what_ran(comm, cupy, transport):
    x = cupy.ones(1000, np.float32)
    with comm.trace() as trace:
        comm.allreduce(x, algorithm="ring"), comm.allreduce(x)
    ring, auto = trace.events
    assert (ring.algorithm, ring.sent) == ("ring", {1 - comm.rank: 4000})
    assert (auto.algorithm == "nccl") == (transport == "nccl")


@pytest.mark.ranks(2)
def test_a_submitted_call_follows_the_callers_gpu_and_stream(comm, cupy, transport):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1000, np.float32)
        for _ in range(20):
            x = x + 1
        futures = [comm.submit(comm.allreduce, x * turn, out=cupy.zeros(2000, np.float32)[::2]) for turn in range(3)]
        assert [set(future.result().tolist()) for future in futures] == [{0}, {40}, {80}]


@pytest.mark.ranks(2)
def test_the_per_thread_default_stream_is_not_handed_to_another_thread(comm, stand_in):
    stream = stand_in.cuda.Stream()
    stream.ptr = 2
    with stream, pytest.raises(mc.Error, match="per-thread default stream"):
        comm.submit(comm.barrier)


@pytest.mark.ranks(2)
def test_a_submitted_call_starts_no_context_on_another_gpu(comm, stand_in):
    stand_in._device.Machine.contexts.clear()
    stand_in.cuda.Device(1 + comm.rank).use()
    comm.submit(comm.allreduce, stand_in.ones(3)).result()
    assert stand_in._device.Machine.contexts == {1 + comm.rank}
