"""Events in the Trace Event format, which Perfetto and Chrome read. Each rank is a process."""

import socket
from collections.abc import Iterator
from typing import Any

from mpicoll.tracing.events import Event


def timeline_entries(events: list[Event], rank: int, origin: float) -> Iterator[dict[str, Any]]:
    """`origin` is time zero, by this rank's clock."""
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank} on {socket.gethostname()}"}}
    yield {"ph": "M", "pid": rank, "name": "process_sort_index", "args": {"sort_index": rank}}
    threads = {name: number for number, name in enumerate(dict.fromkeys(event.thread for event in events), 1)}
    for name, number in threads.items():
        yield {"ph": "M", "pid": rank, "tid": number, "name": "thread_name", "args": {"name": name}}
    for event in events:
        yield {
            "ph": "X",
            "pid": rank,
            "tid": threads[event.thread],
            "name": event.collective,
            "ts": round((event.start - origin) * 1e6, 3),
            "dur": round(event.seconds * 1e6, 3),
            "args": {
                "algorithm": event.algorithm,
                "waiting, us": round(event.waiting * 1e6, 3),
                "bytes sent": {f"to rank {peer}": count for peer, count in sorted(event.sent.items())},
                "place": event.place,
            },
        }
