"""The errors that mpicoll raises, and the wording they share."""

from collections.abc import Iterable, Sequence


class Error(Exception):
    """Base of every mpicoll error."""


class ArgumentValueError(Error, ValueError):
    """An argument has a value that the call cannot take."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a type that the call cannot take."""


class ArgumentIndexError(Error, IndexError):
    """A subscript does not fit its array."""


class FileError(Error, OSError):
    """A file could not be read or written on some rank."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder is not there on some rank."""


class MismatchError(Error):
    """The ranks made different calls. No output was touched, and the communicator still works."""


class ValueMismatchError(MismatchError, ArgumentValueError):
    """Some ranks, but not all, passed a bad value."""


class TypeMismatchError(MismatchError, ArgumentTypeError):
    """Some ranks, but not all, passed an argument of a bad type."""


class OutOfMemoryError(Error, MemoryError):
    """A rank could not allocate what the call needs. No output was touched, and the communicator still works."""


class CollectiveTimeout(Error, TimeoutError):
    """A wait outlasted the communicator's timeout. `missing` lists the ranks that never arrived."""

    def __init__(self, message: str, missing: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class RankError(Error):
    """Another rank, `rank`, raised an exception or exited."""

    def __init__(self, message: str, rank: int = -1, exit_status: int | None = None) -> None:
        super().__init__(message)
        self.rank, self.exit_status = rank, exit_status


class LaunchError(Error):
    """MPI is missing, or the job was started in a way that cannot work."""


class StrategyError(Error, ValueError):
    """A way of cutting an operation is impossible, or no plan fits. `least_memory` is then the limit that would."""

    def __init__(self, message: str, least_memory: int | None = None) -> None:
        super().__init__(message)
        self.least_memory = least_memory


class NeedsDataError(StrategyError, ArgumentTypeError):
    """A function that is traced on shapes alone asked for values."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as `rank 0, rank 2 to rank 9`, which stays short for large jobs."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return ", ".join(
        f"rank {run[0]} to rank {run[-1]}" if len(run) > 4 else ", ".join(f"rank {rank}" for rank in run)
        for run in runs
    )
