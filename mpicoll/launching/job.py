"""A job that a Python process starts and answers for."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import psutil

from mpicoll.launching.segments import unlink_segments_of

_TAG = "MPICOLL_JOB"
_CLEAN_UP_SECONDS = 3


class Job(subprocess.Popen):
    """A launcher, and through a tag in their environment every local process that descends from it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], **options: Any) -> None:
        self._tag = f"{_TAG}_{uuid4().hex}"
        options.setdefault("stdin", subprocess.DEVNULL)
        super().__init__(command, env={**environment, self._tag: "1"}, start_new_session=True, **options)
        self._started = psutil.Process(self.pid).create_time()

    def processes(self) -> list[psutil.Process]:
        """Those still running, orphans included."""
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.create_time() >= self._started and self._tag in process.environ():
                    found.append(process)
        return found

    def end(self) -> None:
        """Let the launcher remove its files, then kill whatever is left."""
        if self.poll() is None:
            unlink_segments_of(process.pid for process in self.processes())
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(_CLEAN_UP_SECONDS)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.wait()


@contextmanager
def running(command: Sequence[str], environment: Mapping[str, str], **options: Any) -> Iterator[Job]:
    """Start a job with `subprocess.Popen`'s options, and leave none of it behind."""
    with Job(command, environment, **options) as job:
        try:
            yield job
        finally:
            job.end()
