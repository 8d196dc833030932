import warnings

import numpy as np
import pytest
from layouts import assert_matches, meshes, pick, spread
from programs import PROGRAMS
from test_rules import cases

import mpicoll as mc


@pytest.fixture
def gpu(comm, cupy):
    cupy.cuda.Device(comm.local_rank % cupy.cuda.runtime.getDeviceCount()).use()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield cupy


@pytest.mark.ranks(2)
def test_programs_and_their_results_stay_on_the_gpu(comm, gpu):
    grids = meshes(comm)
    for name in sorted(set(PROGRAMS) - {"ufunc", "users_rule"}):
        for trial, rng, function, arrays in cases(name, 4, smooth=True):
            try:
                want = function(*arrays)
            except (TypeError, ValueError, IndexError):
                continue
            mesh = pick(rng, grids)
            try:
                got = function(
                    *(x if i == 1 + trial else spread(rng, mesh, x, gpu.asarray) for i, x in enumerate(arrays))
                )
                assert_matches(got, want, close=True)
            except Exception as error:
                error.add_note(f"{name}, trial {trial}")
                raise
            assert not isinstance(got, mc.ShardedArray) or isinstance(got.gather(), gpu.ndarray)


@pytest.mark.ranks(3)
def test_creation_files_and_gradients(comm, gpu, tmp_path):
    mesh, data, path = comm.mesh(x=3), np.random.default_rng(0).random((5, 4)), comm.broadcast(tmp_path / "a.npy")
    a, like = mc.shard(gpu.asarray(data), mesh, ("x", None)), gpu.empty(0)
    mc.save(path, a)
    for same in [
        a.reshard((None, "x")),
        mc.shard(gpu.asarray(data) if comm.rank == 1 else None, mesh, (None, "x"), root=1),
        mc.load(path, mesh, (None, "x"), like=like),
        mc.random((5, 4), mesh, ("x", None), seed=0, like=like),
        mc.zeros((5, 4), mesh, ("x", None), like=like) + data,
        mc.grad(lambda a: (a[1:] ** 2).sum() / 2 + (a[0] * data[0]).sum())(a),
    ]:
        assert isinstance(same.local, gpu.ndarray)
        assert_matches(same, data, close=True)
    assert f"{a.sum():.6f}" == f"{data.sum():.6f}"
    comm.barrier()
