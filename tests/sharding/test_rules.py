"""Every rule, over random shapes, dtypes, meshes and layouts, against NumPy."""

import warnings

import numpy as np
import optree
import pytest
from layouts import assert_matches, meshes, pick, spread
from programs import PROGRAMS, Draw

import mpicoll as mc
from mpicoll.sharding.graph import trace
from mpicoll.sharding.rule import RULES

TRIALS = 24
ROUNDED = {"ufunc", "reduction", "reduction_options", "table_reduction", "statistic", "running", "users_rule"}


def cases(name, trials, salt=0, smooth=False):
    for trial in range(trials):
        rng = np.random.default_rng([trial, salt, *name.encode()])
        function, *arrays = PROGRAMS[name](Draw(rng, smooth))
        yield trial, rng, function, arrays


def check(rng, mesh, function, arrays, close, to_device=np.asarray):
    keep_plain = rng.integers(1, 6)  # the first operand is always sharded
    operands = [x if i == keep_plain else spread(rng, mesh, x, to_device) for i, x in enumerate(arrays)]
    try:
        want = function(*arrays)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        kinds = tuple(kind for kind in (TypeError, ValueError, IndexError, OverflowError) if isinstance(error, kind))
        with pytest.raises(kinds):
            function(*operands)
        return
    got = function(*operands)
    if isinstance(want, np.ndarray | np.generic | tuple | list):
        assert_matches(got, want, close)
    else:
        assert int(got) == want
    for operand, array in zip(operands, arrays, strict=True):
        if isinstance(operand, mc.ShardedArray):
            assert_matches(operand, array)


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def check_program(comm, name, trials):
    grids = meshes(comm)
    for trial, rng, function, arrays in cases(name, trials, comm.size):
        try:
            check(rng, pick(rng, grids), function, arrays, name in ROUNDED)
        except BaseException as error:
            error.add_note(f"trial {trial}: {[(x.shape, x.dtype) for x in arrays]}")
            raise


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_numpys_answer(comm, name):
    check_program(comm, name, TRIALS)


@pytest.mark.slow
@pytest.mark.ranks(2, 3, 5, 6)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_at_length(comm, name):
    check_program(comm, name, 150 if comm.size == 2 else 30)


def test_the_programs_reach_every_registered_rule():
    reached = set()
    for name in PROGRAMS:
        for _, _, function, arrays in cases(name, TRIALS, 4):
            try:
                function(*arrays)
            except (TypeError, ValueError, IndexError, OverflowError):
                continue
            reached |= {type(node.rule) for node in trace(function, *arrays).nodes}
    assert reached == set(RULES)


def scalar_of(function, rng):
    """A number that depends on every real output, with a weight for each element."""
    seed = rng.integers(1 << 30)

    def loss(*arrays):
        weights = np.random.default_rng(seed)
        outputs = [y for y in optree.tree_leaves(function(*arrays)) if getattr(y, "dtype", None) == np.float64]
        return sum(((y * weights.normal(size=y.shape)).sum() for y in outputs), arrays[0].sum() * 0)

    return loss


def check_gradient(rng, loss, arrays, place):
    floats = tuple(i for i, x in enumerate(arrays) if x.dtype == np.float64)
    directions = [rng.normal(size=x.shape) if i in floats else None for i, x in enumerate(arrays)]

    def shifted(step):
        return loss(*(x if d is None else np.asarray(x + step * d) for x, d in zip(arrays, directions, strict=True)))

    try:
        slope, coarse = ((shifted(h) - shifted(-h)) / (2 * h) for h in (1e-6, 1e-5))
    except (TypeError, ValueError, IndexError):
        return False
    if not np.isclose(slope, coarse, rtol=1e-4, atol=1e-6):  # outside the domain, or at a step
        return False
    operands = [place(x) for x in arrays]
    value, grads = mc.value_and_grad(loss, floats)(*operands)
    assert float(value) == pytest.approx(shifted(0), rel=1e-9, abs=1e-9)
    total = 0
    for i, grad in zip(floats, grads, strict=True):
        assert (grad.shape, grad.dtype) == (arrays[i].shape, arrays[i].dtype)
        if isinstance(operands[i], mc.ShardedArray):
            assert grad.spec == operands[i].spec.finished()
            grad = grad.gather()
        total += (grad * directions[i]).sum()
    assert total == pytest.approx(slope, rel=1e-5, abs=1e-6)
    return True


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradient_on_plain_arrays_matches_finite_differences(name):
    drawn = cases(name, TRIALS * (20 if name == "ufunc" else 2), smooth=True)
    checked = [check_gradient(rng, scalar_of(function, rng), arrays, np.asarray) for _, rng, function, arrays in drawn]
    assert sum(checked) >= len(checked) // 3


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradient_on_sharded_arrays_matches_finite_differences(comm, name):
    grids = meshes(comm)
    for _, rng, function, arrays in cases(name, TRIALS // 4, 1, smooth=True):
        mesh = pick(rng, grids)
        check_gradient(rng, scalar_of(function, rng), arrays, lambda x, rng=rng, mesh=mesh: spread(rng, mesh, x))
