"""What holds both under plain pytest and under mpirun."""

import pytest

both_ways = pytest.mark.parametrize("launched", [None, 2], ids=["plain", "mpirun"])

EVERYDAY = """
import unittest, warnings
from hypothesis import assume, given, strategies as st
pytestmark = pytest.mark.ranks(2)

@pytest.fixture(scope="module")
def tally():
    calls = []
    yield calls
    with open("torn-down", "a") as file:
        file.write(f"{calls}\\n")

@pytest.fixture
def broken(comm):
    assert comm.rank == 0, "no device"

@pytest.fixture
def leaky(comm):
    yield
    assert comm.rank == 0, "leaked"

@pytest.mark.parametrize("n", [3, 4])
def test_passes(comm, n, tally, tmp_path):
    tally.append(n)
    assert comm.allreduce(n) == 2 * n
    assert len(set(comm.allgather(hash(tmp_path.parent)))) == 2

def test_last_rank_fails(comm):
    print("greeting from", comm.rank)
    if comm.rank:
        warnings.warn("only on one rank")
    assert comm.rank == 0, "odd one out"

def test_each_fails_differently(comm):
    raise [KeyError("first"), OSError("second")][comm.rank]

def test_setup_fails_on_one(broken): pass
def test_teardown_fails_on_one(leaky): pass

def test_breaks_its_communicator(comm):
    comm.timeout = 0.05
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            comm.barrier()

def test_gets_a_sound_communicator(comm):
    assert comm.timeout is None and comm.allreduce(1) == 2

def test_skips_on_one(comm):
    if comm.rank:
        pytest.skip("not here")

def test_failure_outranks_skip(comm):
    assert comm.rank == 0
    pytest.skip("not here")

@pytest.mark.skipif(True, reason="never")
def test_skipif(comm): 1 / 0

@pytest.mark.xfail(strict=True)
def test_expected_on_one(comm):
    assert comm.rank == 0

@pytest.mark.xfail(strict=True)
def test_expected_on_none(comm): pass

@pytest.mark.xfail(raises=KeyError)
def test_unexpected_beside_expected(comm):
    raise [KeyError, OSError][comm.rank]

@pytest.mark.filterwarnings("error")
def test_warning_filters():
    warnings.warn("fatal")

@given(st.lists(st.integers(-99, 99), min_size=1), st.data())
def test_examples_agree(comm, values, data):
    value = data.draw(st.sampled_from(values))
    assert comm.broadcast(value) == value
    assume(comm.rank == 0 or value % 5 != 2)

@pytest.fixture
def literals(comm):
    if comm.rank:
        open("literals.py", "w").write(repr([*range(1000, 9000, 77), *map(str, range(1000, 1099))]))
        __import__("importlib").invalidate_caches()
        import literals

@given(st.text(), st.integers())
def test_examples_are_the_same(comm, literals, text, number):
    assert comm.broadcast(repr((text, number))) == repr((text, number))

def test_inner_examples_are_the_same(comm):
    seen = []
    given(st.integers())(lambda number: seen.append(number))()
    assert comm.broadcast(repr(seen)) == repr(seen)

@given(st.integers(0, 10**6))
def test_example_shrinks(comm, n):
    assert comm.allreduce(n) == 2 * n
    assert comm.rank == 0 or n < 1234

class TestOldStyle(unittest.TestCase):
    def test_unittest(self):
        from mpi4py import MPI
        self.assertEqual(MPI.COMM_WORLD.rank, 0)
"""


@both_ways
def test_everyday_pytest_features(suite, tmp_path, launched):
    run = suite(EVERYDAY, "-o", "ranks_grace=30", launched=launched)
    assert {name.replace("[2ranks]", ""): outcome for name, outcome in run.outcomes.items()} == {
        "test_passes[2ranks-3]": "passed",
        "test_passes[2ranks-4]": "passed",
        "test_last_rank_fails": "failure",
        "test_each_fails_differently": "failure",
        "test_setup_fails_on_one": "error",
        "test_teardown_fails_on_one": "error",
        "test_breaks_its_communicator": "passed",
        "test_gets_a_sound_communicator": "passed",
        "test_skips_on_one": "skipped",
        "test_failure_outranks_skip": "failure",
        "test_skipif": "skipped",
        "test_expected_on_one": "xfail",
        "test_expected_on_none": "failure",
        "test_unexpected_beside_expected": "failure",
        "test_warning_filters": "failure",
        "test_examples_agree": "passed",
        "test_examples_are_the_same": "passed",
        "test_inner_examples_are_the_same": "passed",
        "test_example_shrinks": "failure",
        "test_unittest": "failure",
    }, run.output
    assert run.returncode == 1 and run.output.count("test session starts") == 1
    for name, expected in {
        "test_last_rank_fails": ["rank 1 failed", "odd one out", "greeting from 0", "greeting from 1"],
        "test_each_fails_differently": ["rank 0 failed", "KeyError: 'first'", "rank 1 failed", "OSError: second"],
        "test_setup_fails_on_one": ["rank 1 failed in setup", "no device"],
        "test_example_shrinks": ["rank 1 failed", "n=1234"],
    }.items():
        assert all(text in run.cases[f"{name}[2ranks]"].text and text in run.output for text in expected), name
    assert run.output.count("UserWarning: only on one rank") == 1
    assert (tmp_path / "torn-down").read_text() == "[3, 4]\n" * 2


@both_ways
def test_run_goes_on_after_a_rank_is_left_waiting(suite, launched):
    source = """
        from hypothesis import given, strategies as st

        @pytest.mark.ranks(2)
        def test_asserts_before_a_barrier(comm):
            assert comm.rank == 0, "too early"
            comm.barrier()

        @pytest.mark.ranks(2)
        @given(st.integers(0, 99))
        def test_example_fails_before_a_barrier(comm, n):
            assert comm.rank == 1 or n < 50
            comm.barrier()

        @pytest.mark.ranks(2, timeout=2)
        def test_hangs(comm):
            if comm.rank == 1:
                time.sleep(1000)

        @pytest.mark.ranks(2)
        def test_after(comm):
            assert comm.allreduce(1) == 2
    """
    run = suite(source, launched=launched)
    assert list(run.outcomes.values()) == ["failure", "failure", "failure", "passed"], run.output
    early, example, hang, _ = (case.text for case in run.cases.values())
    assert all(text in early for text in ("rank 1 failed", "too early", "rank 0 was stopped", "comm.barrier()"))
    assert "rank 0 failed" in example and "AssertionError" in example and "'n': " in example
    assert "on rank 1 at its time limit of 2 s" in hang and "time.sleep(1000)" in hang


@both_ways
def test_selecting_and_stopping_early(suite, launched):
    source = """
        pytestmark = pytest.mark.ranks(2)
        def test_left_out(): 1 / 0
        def test_first(comm): assert comm.rank == 0
        def test_second(): open("ran", "w")
    """
    run = suite(source, "-x", "-k", "not left_out", launched=launched)
    assert (run.returncode, run.outcomes) == (1, {"test_first[2ranks]": "failure"})
