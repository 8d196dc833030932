"""Random meshes, layouts and arrays. Every rank draws the same numbers."""

import numpy as np

import mpicoll as mc


def meshes(comm):
    grids = [{"x": comm.size}, {"x": 1, "y": comm.size}]
    if comm.size == 4:
        grids += [{"x": 2, "y": 2}, {"x": 2, "y": 2}, {"x": 2, "y": 1, "z": 2}]
    if comm.size == 6:
        grids += [{"x": 2, "y": 3}, {"x": 3, "y": 2}]
    return [comm.mesh(**grid) for grid in grids]


def pick(rng, items):
    return items[rng.integers(len(items))]


def random_layout(rng, mesh, shape, pending=None):
    """Each mesh axis cuts a dimension, is left over or has `pending` pending. Half the cuts are at random places."""
    axes, partial = [[] for _ in shape], {}
    for name in rng.permutation(mesh.names).tolist():
        use = rng.random()
        if pending and use < 0.3:
            partial[name] = pending
        elif shape and use < 0.9:
            axes[rng.integers(len(shape))].append(name)
    bounds = [
        [0, *sorted(rng.integers(0, length + 1, mesh.count(names) - 1).tolist()), length]
        if rng.random() < 0.5
        else None
        for length, names in zip(shape, axes, strict=True)
    ]
    return mc.Layout(mesh, axes, partial, bounds=bounds)


def spread(rng, mesh, data, to_device=np.asarray):
    """`data` in a random layout. A pending sum has unequal parts of mixed sign, which add up exactly."""
    adds_exactly = data.dtype.kind in "if" and data.dtype.itemsize >= 4 and np.array_equal(data * 8, np.round(data * 8))
    spec = mc.Spec(data.shape, random_layout(rng, mesh, data.shape, "sum" if adds_exactly else None), data.dtype)
    if spec.layout.pending:
        parts = rng.integers(-9, 10, (mesh.count(spec.layout.pending), *data.shape)).astype(data.dtype)
        parts[0] += data - parts.sum(0)
        data = parts[mesh.index(spec.layout.pending)[mesh.comm.rank], ...]
    return mc.from_local(to_device(data[(*spec.box(mesh.comm.rank), ...)].copy()), mesh, spec.layout)


def assert_matches(got, want, close=False):
    """A sharded result has NumPy's shape, dtype and values, and this rank's piece is its part of them."""
    if isinstance(want, tuple | list):
        assert len(got) == len(want)
        for one, other in zip(got, want, strict=True):
            assert_matches(one, other, close)
        return
    if isinstance(want, bool | int):
        assert type(got) is type(want) and got == want
        return
    want = np.asarray(want)
    assert isinstance(got, mc.ShardedArray)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    pairs = [(got.gather(), want)] + ([] if got.layout.pending else [(got.local, want[(*got.local_slices, ...)])])
    for values, expected in pairs:
        values = values.get() if hasattr(values, "get") else values
        if close and want.dtype.kind in "fc":
            tolerance = 50 * np.finfo(want.dtype).eps
            np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(values, expected, strict=True)
