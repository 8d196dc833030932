"""Finds the user's line that the current call came from. It is looked up only when there is something to report."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_OURS = (str(Path(__file__).parent.parent) + "/", contextlib.__file__)
_this_thread = threading.local()


class Location(NamedTuple):
    call: str
    place: str

    def __str__(self) -> str:
        return f"{self.call} at {self.place}"


def locate() -> Location:
    frame, call = sys._getframe(), "mpicoll"
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        if not frame.f_code.co_name.startswith(("_", "<")):
            call = frame.f_code.co_name
        frame = frame.f_back
    if frame.f_code.co_filename == threading.__file__ and hasattr(_this_thread, "place"):
        return Location(call, _this_thread.place)
    return Location(call, f"{frame.f_code.co_filename}:{frame.f_lineno}")


@contextlib.contextmanager
def calling_from(place: str) -> Iterator[None]:
    """For a thread of ours, which has no line of the user's on its stack."""
    _this_thread.place = place
    yield
    del _this_thread.place
