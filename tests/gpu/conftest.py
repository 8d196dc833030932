import pytest

TRANSPORTS = ["nccl", "ipc", "mpi", "staging"]


@pytest.fixture
def own_gpu(comm, cupy):
    """Each rank on its own GPU, as far as they go round."""
    cupy.cuda.Device(comm.local_rank % cupy.cuda.runtime.getDeviceCount()).use()


@pytest.fixture(params=TRANSPORTS)
def transport(request, comm, cupy, own_gpu, monkeypatch):
    """Forces each transport in turn. A real machine skips those that it cannot offer, and none for failing."""
    from mpicoll.gpu import aware_mpi

    monkeypatch.setenv("MPICOLL_GPU_TRANSPORT", request.param)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(aware_mpi, "mpi_knows_cuda", lambda: True)  # the stand-in's addresses are the host's
    elif request.param == "nccl" and comm.local_size > cupy.cuda.runtime.getDeviceCount():
        pytest.skip("NCCL needs a GPU for each rank")
    elif request.param == "mpi" and not aware_mpi.mpi_knows_cuda():
        pytest.skip("this MPI library does not take GPU memory")
    return request.param


@pytest.fixture
def small_waves(cupy, monkeypatch):
    """Makes small arrays take many waves and overflow their slots, as large ones do."""
    from mpicoll.algorithms import schedule
    from mpicoll.gpu import choice, ipc, staging

    monkeypatch.setattr(schedule, "SEGMENT_BYTES", 256)
    monkeypatch.setattr(choice, "_TEST_BYTES", (12, 2001))
    monkeypatch.setattr(staging, "_LONGEST_SLOT", 1000)
    monkeypatch.setattr(ipc, "_LONGEST_SLOT", 1000)
