"""Host files. Each launcher has its own syntax and its own way to deal out ranks, so both are settled here."""

import re
from collections import Counter
from pathlib import Path

from mpicoll.errors import LaunchError

_LINE = re.compile(
    r"(?P<host>\w[\w.@-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*|\s+)(?P<slots>0*[1-9][0-9]*))?(?:\s+max[_-]slots\s*=\s*[0-9]+)?"
)


def read_hosts(path: str) -> dict[str, int]:
    """Each host's slots. A host without a count has one for every line that names it, as in a PBS node file."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read the host file {path}: {error.strerror}") from None
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    slots: Counter[str] = Counter()
    for number, line in enumerate(text.splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            match = _LINE.fullmatch(entry)
            if match is None:
                raise LaunchError(
                    f"cannot understand the host file {path}, line {number}: {entry!r}. "
                    "Write `name`, `name:4` or `name slots=4`."
                )
            slots[match["host"]] += int(match["slots"] or 1)
    if not slots:
        raise LaunchError(f"the host file {path} names no host")
    return slots


def place_ranks(ranks: int, slots: dict[str, int]) -> dict[str, int]:
    """How many consecutive ranks each host gets: slots are filled in order, and again if there are too few."""
    rounds, left = divmod(ranks, sum(slots.values()))
    placed = {}
    for host, count in slots.items():
        extra = min(left, count)
        left -= extra
        if rounds or extra:
            placed[host] = rounds * count + extra
    return placed
