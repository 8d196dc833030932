"""Which transport is taken, and what happens when one does not work."""

import threading
import time

import numpy as np
import pytest

import mpicoll as mc


def total(comm, cupy, length=5):
    result = comm.allreduce(cupy.asarray(np.arange(length, dtype=np.float32) * (comm.rank + 1)))
    np.testing.assert_array_equal(result.get(), np.arange(length) * sum(range(comm.size + 1)))
    return result


@pytest.fixture
def gpus(comm, stand_in, monkeypatch):
    monkeypatch.delenv("MPICOLL_GPU_TRANSPORT", raising=False)
    stand_in.cuda.Device(comm.rank).use()
    return stand_in


def fail(*arguments):
    raise RuntimeError("out of order")


@pytest.mark.ranks(2)
def test_nccl_runs_its_own_collectives_only_where_they_give_our_result(comm, gpus):
    assert comm.gpu_transport is None
    total(comm, gpus)
    assert comm.gpu_transport == "nccl"
    used = comm._group.gpu._comm._collectives
    used.clear()
    x = gpus.ones(4, np.float32)
    comm.allreduce(x, "mean"), comm.reduce(x), comm.reduce_scatter(x), comm.broadcast(x), comm.allgather(x)
    assert used == ["allReduce", "reduce", "reduceScatter", "broadcast", "allGather"]
    comm.allreduce(x, "max"), comm.allreduce(x.astype(np.float16)), comm.allreduce(x, algorithm="ring")
    comm.reduce_scatter(x[:3]), comm.allgather(x[comm.rank :])
    assert len(used) == 5


@pytest.mark.ranks(2)
def test_ranks_that_share_a_gpu_work_without_nccl(comm, cupy, monkeypatch):
    monkeypatch.delenv("MPICOLL_GPU_TRANSPORT", raising=False)
    total(comm, cupy)
    assert comm.gpu_transport == "ipc (not nccl: some ranks share a GPU)"


@pytest.mark.ranks(3)
def test_a_transport_that_fails_on_one_rank_is_passed_over_by_all(comm, gpus, monkeypatch):
    from cupy.cuda import nccl

    monkeypatch.setattr(nccl, "available", comm.rank != 2)
    if comm.rank == 1:
        monkeypatch.setattr("mpicoll.gpu.ipc._open", fail)
    total(comm, gpus)
    assert comm.gpu_transport.startswith(
        "staging (not nccl: on rank 2, CuPy cannot load NCCL; ipc: on rank 1, RuntimeError: out of order; mpi: the MPI"
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["wrong data", "wrong sum", "stuck"])
def test_the_self_test_catches(comm, gpus, monkeypatch, fault):
    from cupy.cuda import nccl

    def stuck(self, *arguments):
        while not self._aborted:
            yield

    def losing(self, cells, path, receiving=nccl.NcclCommunicator._receiving):
        return receiving(self, cells.copy(), path)

    if fault == "wrong sum":
        monkeypatch.setattr(nccl, "_OPS", [np.multiply])
    elif comm.rank == 1:
        monkeypatch.setattr(nccl.NcclCommunicator, "_receiving", stuck if fault == "stuck" else losing)
    monkeypatch.setattr("mpicoll.gpu.choice.SECONDS_PER_STEP", 1.5)
    comm.timeout = 0.5  # which choosing does not count against
    total(comm, gpus)
    assert comm.gpu_transport.startswith("ipc (not nccl: ") and comm.timeout == 0.5
    assert ("did not finish in time" if fault == "stuck" else fault) in comm.gpu_transport


@pytest.mark.ranks(2)
def test_a_forced_transport_that_cannot_work_is_an_error_and_the_communicator_survives(comm, gpus, monkeypatch):
    monkeypatch.setattr("mpicoll.gpu.aware_mpi.mpi_knows_cuda", lambda: False)
    refusals = {
        "mpi": (mc.Error, "is mpi, which does not work here\n  mpi: the MPI library says that it does not take GPU"),
        "fast": (ValueError, "must be auto, nccl, ipc, mpi, staging, not 'fast'"),
        ["ipc", "nccl"][comm.rank]: (mc.MismatchError, "the ranks differ in MPICOLL_GPU_TRANSPORT: ipc, nccl"),
    }
    for wish, (error, message) in refusals.items():
        monkeypatch.setenv("MPICOLL_GPU_TRANSPORT", wish)
        with pytest.raises(error, match=message):
            total(comm, gpus)
    monkeypatch.setenv("MPICOLL_GPU_TRANSPORT", "staging")
    total(comm, gpus)


@pytest.mark.ranks(2)
def test_mpi_is_asked_whether_it_knows_cuda(comm, stand_in):
    from mpi4py import MPI

    from mpicoll.gpu.aware_mpi import mpi_knows_cuda

    assert mpi_knows_cuda() in ((True, False) if MPI.get_vendor()[0] in ("MPICH", "Open MPI") else (True, False, None))


@pytest.mark.ranks(2)
def test_mixing_numpy_and_cupy_is_one_clear_error(comm, cupy):
    on_gpu, on_host = cupy.ones(4), np.ones(4)
    mixed = on_gpu if comm.rank else on_host
    calls = [
        lambda: comm.allreduce(mixed),
        lambda: comm.allgather(mixed),
        lambda: comm.allreduce(on_gpu, out=on_host),
        lambda: comm.broadcast(on_gpu if comm.rank else None, root=1, out=mixed),
    ]
    for call in calls:
        with pytest.raises(mc.MismatchError, match=r"(?s)some arrays are on the GPU and some are not.*on the GPU"):
            call()
    assert (on_host == 1).all()
    total(comm, cupy)


@pytest.mark.ranks(2)
def test_a_mismatch_touches_no_output(comm, cupy, transport):
    out = total(comm, cupy)
    with pytest.raises(mc.MismatchError, match="shape"):
        comm.allreduce(cupy.ones(5 + comm.rank, np.float32), out=None if comm.rank else out)
    assert out.get().tolist() == [0, 3, 6, 9, 12]
    total(comm, cupy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first_call", [True, False])
@pytest.mark.parametrize("given_out", [True, False])
def test_running_out_of_memory_on_one_rank_is_an_error_on_all(comm, gpus, monkeypatch, first_call, given_out):
    x = gpus.ones(1 << 20, np.float32)
    if not first_call:
        total(comm, gpus)
    with monkeypatch.context() as patch:
        if comm.rank == 1:
            patch.setattr(gpus._device.Machine, "largest_allocation", 3 << 19)
        with pytest.raises(MemoryError, match="on rank 1: OutOfMemoryError") as caught:
            comm.allreduce(x, out=x if given_out else None, algorithm="ring")
    assert isinstance(caught.value, mc.Error) and (x.get() == 1).all()
    total(comm, gpus)


@pytest.mark.ranks(2)
def test_an_array_or_a_communicator_on_another_gpu_is_refused(comm, gpus):
    x = total(comm, gpus)
    with gpus.cuda.Device(5 if comm.rank else 0):
        with pytest.raises(ValueError, match="on rank 1: the array is on GPU 1, but the current GPU is 5"):
            comm.allreduce(x)
        if comm.rank:
            with pytest.raises(ValueError, match="the array is on GPU 1"):
                mc.SparseRows(x, range(5), 5).coalesce()
        with pytest.raises(ValueError, match="on rank 1: this communicator works on GPU 1, but the current GPU is 5"):
            total(comm, gpus)
        with comm.split(0) as other:
            total(other, gpus)
    total(comm, gpus)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cupy", ["stand-in"], indirect=True)
def test_a_gpu_fault_in_mid_transfer_reaches_all_ranks(comm, cupy, transport, monkeypatch):
    total(comm, cupy)
    monkeypatch.setattr(cupy._device.Machine, "status", 700 if comm.rank == 1 else 0)
    with pytest.raises(RuntimeError if comm.rank == 1 else mc.RankError, match="cudaError 700"):
        comm.allreduce(cupy.ones(50_000), algorithm="ring")
        comm.barrier()  # a rank may have had all that it needed


def hold_up(cupy, seconds):
    def stuck(until):
        while time.monotonic() < until:
            yield

    cupy.cuda.get_current_stream()._enqueue(stuck(time.monotonic() + seconds))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cupy", ["stand-in"], indirect=True)
def test_a_guard_interrupts_a_transfer_and_recovers(comm, cupy, transport):
    with comm.split(comm.rank // 2) as part:
        total(part, cupy)
        with pytest.raises(KeyError if comm.rank == 2 else mc.RankError, match="lost"), comm.guard():
            if comm.rank == 2:
                time.sleep(0.1)
                raise KeyError("lost")
            hold_up(cupy, 0.4 * comm.rank)
            part.allreduce(cupy.ones(50_000), algorithm="ring")
        total(part, cupy, 50_000)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cupy", ["stand-in"], indirect=True)
def test_a_stream_that_is_stuck_on_one_rank_times_out(comm, cupy, transport):
    x = total(comm, cupy)
    comm.timeout = 0.2
    hold_up(cupy, 0.8 * comm.rank)
    with pytest.raises(mc.CollectiveTimeout):
        comm.allreduce(x)


@pytest.mark.ranks(2)
def test_closed_communicators_give_back_their_memory(comm, stand_in, monkeypatch):
    from mpicoll.gpu import ipc

    monkeypatch.setenv("MPICOLL_GPU_TRANSPORT", "ipc")
    before = len(ipc._exported)
    for _ in range(4):
        with comm.split(0) as part:
            total(part, stand_in)
    assert len(ipc._exported) <= before + 1


@pytest.mark.ranks(2)
def test_a_view_of_a_type_that_cupy_cannot_make_is_reduced_on_the_host(comm, cupy):
    x = cupy.asarray(np.int64([1, 2, 3])).view("m8[s]")
    with pytest.raises(ValueError, match="Unsupported dtype"):
        comm.allreduce(x)
    np.testing.assert_array_equal(comm.allreduce(x, out=x).get(), np.array([2, 4, 6], "m8[s]"))


@pytest.mark.ranks(2)
def test_a_failure_is_raised_even_if_nccl_waits_for_peers_to_abort(comm, gpus, monkeypatch):
    from cupy.cuda import nccl

    x, released, abort = total(comm, gpus), threading.Event(), nccl.NcclCommunicator.abort
    monkeypatch.setattr(nccl.NcclCommunicator, "abort", lambda self: (abort(self), released.wait()))
    monkeypatch.setattr("mpicoll.gpu.nccl._SECONDS_TO_ABORT_ALONE", 0.05)
    monkeypatch.setattr(gpus._device.Machine, "status", 700 if comm.rank == 1 else 0)
    with pytest.raises(RuntimeError if comm.rank == 1 else mc.RankError, match="cudaError 700"):
        comm.allreduce(x)
        comm.barrier()
    released.set()
