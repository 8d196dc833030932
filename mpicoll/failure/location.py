"""Finds the user's line that the current call came from. It is looked up only when there is something to report."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

_OURS = (str(Path(__file__).parent.parent) + "/", contextlib.__file__)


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
    return Location(call, f"{frame.f_code.co_filename}:{frame.f_lineno}")
