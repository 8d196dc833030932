import errno
import os

import ml_dtypes
import numpy as np
import pytest
from layouts import assert_matches, meshes, pick, random_layout

import mpicoll as mc
from mpicoll.sharding import files


@pytest.fixture
def path(comm, tmp_path):
    yield comm.broadcast(tmp_path / "an array.npy")
    comm.barrier()


def on_root(comm, work):
    comm.barrier()
    if comm.rank == 0:
        work()
    comm.barrier()


@pytest.mark.ranks(1, 4)
def test_files_are_numpys_own_under_any_layouts(comm, path):
    rng, grids = np.random.default_rng(0), meshes(comm)
    cases = [((), "f8"), ((0, 3), "i4"), ((5, 3, 4), ">f4"), ((3, 1500), "c8"), ((2000, 3), "?"), ((4, 5), "u1,>i2")]
    for shape, dtype in cases:
        data, mesh = rng.integers(0, 99, shape).astype(dtype), pick(rng, grids)
        mc.save(path, mc.shard(data, mesh, random_layout(rng, mesh, shape)))
        np.testing.assert_array_equal(np.load(path), data, strict=True)
        for order in "CF":
            on_root(comm, lambda data=data, order=order: np.save(path, np.array(data, order=order)))
            assert_matches(mc.load(path, mesh, random_layout(rng, mesh, shape)), data)


@pytest.mark.ranks(2)
def test_narrow_views_and_pending_sums_are_saved_through_a_link(comm, path):
    data, link = np.arange(6000.0).reshape(3, 2000), path.with_name("link.npy")
    a = mc.shard(data, comm.mesh(x=2), ("x", None))
    on_root(comm, lambda: (path.touch(0o640), link.symlink_to(path)))
    for view in (lambda a: a.T, lambda a: a.mean(0), lambda a: a[:, ::-3]):
        mc.save(link, view(a))
        np.testing.assert_array_equal(np.load(path), view(data))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.ranks(2)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(comm, path, monkeypatch):
    a = mc.arange(9, comm.mesh(x=2), ("x",))
    mc.save(path, a)
    with pytest.raises(FileNotFoundError, match="no folder"):
        mc.save(path.parent / "missing" / "a.npy", a)
    with pytest.raises(mc.MismatchError):
        mc.save(path.with_name(f"{comm.rank}.npy"), a)
    with pytest.raises(TypeError, match="bfloat16"):
        mc.save(path, a.astype(ml_dtypes.bfloat16))

    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if comm.rank == 1:
        monkeypatch.setattr(files, "_write_piece", full_disk)
    with pytest.raises(OSError, match=r"on rank 1: .*No space"):
        mc.save(path, -a)
    assert np.load(path).tolist() == list(range(9)) and list(path.parent.iterdir()) == [path]


def test_a_killed_save_leaves_the_old_file(job, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    done = job("""
        import os, signal
        import mpicoll as mc
        from mpicoll.sharding import files

        if mc.world().rank == 1:
            files._write_piece = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        mc.save("a.npy", mc.ones(9, mc.world().mesh(x=2), ("x",)))
    """)
    assert done.returncode and np.load(tmp_path / "a.npy").tolist() == list(range(9))
    assert len(list(tmp_path.glob(".a.npy.*.mpicoll-part"))) == 1


@pytest.mark.ranks(1)
def test_a_save_removes_what_killed_saves_left_and_nothing_else(comm, tmp_path, monkeypatch):
    a, write = mc.arange(9, comm.mesh(x=1), ("x",)), files._write_piece
    gone = [".a.npy.00.mpicoll-part", ".old.npy.00.mpicoll-part"]
    kept = [".recent.npy.00.mpicoll-part", ".a.npy.00.part"]
    for name in gone + kept:
        (tmp_path / name).touch()
    os.utime(tmp_path / gone[1], (0, 0))

    def save_meanwhile(*arguments):
        monkeypatch.setattr(files, "_write_piece", write)
        mc.save(tmp_path / "a.npy", -a)
        write(*arguments)

    monkeypatch.setattr(files, "_write_piece", save_meanwhile)
    mc.save(tmp_path / "a.npy", a)
    assert np.load(tmp_path / "a.npy").tolist() == list(range(9))
    assert sorted(os.listdir(tmp_path)) == sorted(["a.npy", *kept])


@pytest.mark.ranks(3)
def test_a_bad_file_is_one_error_on_all_ranks(comm, path):
    mesh = comm.mesh(x=3)
    mc.save(path, mc.arange(90, mesh, ("x",)))
    whole = path.read_bytes()
    with pytest.raises(FileNotFoundError, match="on rank 2"):
        mc.load(path.with_suffix(".gone") if comm.rank == 2 else path, mesh, ("x",))
    for write, message in [
        (lambda: path.write_bytes(whole[:-1]), "is truncated"),
        (lambda: path.write_bytes(whole[:40]), "not a .npy file"),
        (lambda: path.write_bytes(whole.replace(b"}", b"(", 1)), "not a .npy file"),
        (lambda: path.write_bytes(b""), "not a .npy file"),
        (lambda: path.write_text("1,2,3\n4,5,6\n"), "not a .npy file"),
        (lambda: np.save(path, np.array([{}, 1])), "not a .npy file of plain values"),
    ]:
        on_root(comm, write)
        with pytest.raises(mc.Error, match=message) as caught:
            mc.load(path, mesh, ("x",))
        assert isinstance(caught.value, ValueError) and path.name in str(caught.value)
