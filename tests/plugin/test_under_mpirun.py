import pytest


def test_pytest_mpi_markers_and_rank_counts(suite):
    source = """
        @pytest.mark.mpi(min_size=2)
        def test_whole_job(comm, mpi_tmp_path):
            (mpi_tmp_path / str(comm.rank)).touch()
            comm.barrier()
            assert len(os.listdir(mpi_tmp_path)) == comm.size == 4

        @pytest.mark.mpi(min_size=5)
        def test_too_few(): 1 / 0

        @pytest.mark.mpi_skip
        def test_not_under_mpi(): 1 / 0

        @pytest.mark.mpi
        def test_only_rank_3_fails(comm):
            assert comm.rank != 3

        @pytest.mark.ranks(2, 4, 5)
        def test_counts(comm, request):
            assert request.node.name == f"test_counts[{comm.allreduce(1)}ranks]"
    """
    run = suite(source, "--basetemp=base", launched=4)
    assert run.outcomes == {
        "test_whole_job": "passed",
        "test_too_few": "skipped",
        "test_not_under_mpi": "skipped",
        "test_only_rank_3_fails": "failure",
        "test_counts[2ranks]": "passed",
        "test_counts[4ranks]": "passed",
        "test_counts[5ranks]": "skipped",
    }, run.output
    assert run.returncode == 1 and run.output.count("1 failed, 3 passed, 3 skipped") == 1
    assert "rank 3: assert 3 != 3" in run.output


def test_rank_stuck_in_mpi_ends_the_run_with_a_whole_report(suite):
    source = """
        from mpi4py import MPI
        def test_before(): pass
        def test_deadlock():
            assert MPI.COMM_WORLD.rank == 0, "too early"
            MPI.COMM_WORLD.barrier()
        def test_never_reached(): pass
    """
    run = suite(source, launched=2)
    assert (run.returncode, run.outcomes) == (1, {"test_before": "passed", "test_deadlock": "failure"}), run.output
    assert all(text in run.output for text in ("too early", "rank 0 was stuck", "1 failed, 1 passed", "were not run"))


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("@pytest.mark.parametrize('n', [rank, 1 - rank])\ndef test_a(n): pass", "rank 1 has test_user.py::test_a[1]"),
        ("assert rank == 0, 'bad import'\ndef test_a(): pass", "bad import"),
        ("assert rank == 1, 'bad import'\ndef test_a(): pass", "bad import"),
    ],
)
def test_ranks_that_collect_differently_run_nothing(suite, source, complaint):
    run = suite(f"from mpi4py import MPI\nrank = MPI.COMM_WORLD.rank\n{source}", launched=2)
    assert run.returncode == pytest.ExitCode.INTERRUPTED and complaint in run.output
    assert "passed" not in run.outcomes.values()


@pytest.mark.parametrize("with_mpi", [True, False])
def test_passing_suite_exits_cleanly(suite, with_mpi):
    run = suite("def test_a(comm): assert comm.allreduce(1) == 2", launched=2, with_mpi=with_mpi)
    assert (run.returncode, run.outcomes, run.output.count("1 passed")) == (0, {"test_a": "passed"}, 1)
