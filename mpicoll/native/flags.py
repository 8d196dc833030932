"""How the ranks of a node wait for each other. Compiled by Numba.

All ranks take the same numbered steps. For step s a rank fills its buffer s % 2, stores s in its flag s % 2 with
release order, and loads every other rank's flag with acquire order until it holds s. So:

- After step s, everything that any rank wrote before step s is visible.
- A rank finishes reading the buffers of step s before it raises its flag for s + 1, and their owners refill them only
  after step s + 1. No closing barrier is needed.
- In that time it may also leave a result in another's buffer, which the owner reads after step s + 1, before refilling.
- Two ranks need only two buffers: the one that a rank reads after step s is one that the other is done with, so the
  reader fills it for step s + 1. Every cache line then carries data each time it changes cores.
"""

from typing import Any

from mpicoll.native import intrinsics as raw
from mpicoll.native.intrinsics import compiled
from mpicoll.native.layout import AGREED, DISAGREED, FAILED, FLAG, FLAG_BYTES

_YIELDS = 200
flag_at = raw.record_at(FLAG)


@compiled
def turn(node: Any, rank: int, step: int) -> int:
    """Which of the node's flags, and which of its buffers, a rank fills for a step."""
    return (rank + step) & 1 if node.size == 2 else 2 * rank + (step & 1)


@compiled
def release_gil(node: Any) -> None:
    if node.thread == 0:
        node.thread = raw.save_thread()


@compiled
def acquire_gil(node: Any) -> None:
    if node.thread != 0:
        raw.restore_thread(node.thread)
        node.thread = 0


@compiled
def idle(node: Any) -> bool:
    """Let Python look for signals, failures and deadlines, and sleep. False if it raised."""
    acquire_gil(node)
    result = raw.call_object(node.idle)
    node.idles += 1
    raw.decrease_references(result)
    if result == 0:
        raw.store_release(node.given_up, node.step)
    return result != 0


@compiled
def start_waiting(node: Any) -> None:
    if node.timed:
        node.waited -= raw.nanoseconds()


@compiled
def stop_waiting(node: Any) -> None:
    if node.timed:
        node.waited += raw.nanoseconds()


@compiled
def wait_briefly(node: Any, flag: int, step: int) -> bool:
    """Spin, then yield the core. This may release the GIL."""
    for _ in range(node.spins):
        if raw.load_acquire(flag) >= step:
            return True
        raw.relax()
    release_gil(node)
    for _ in range(_YIELDS):
        if raw.load_acquire(flag) >= step:
            return True
        raw.yield_core()
    return False


@compiled
def wait(node: Any, flag: int, step: int) -> bool:
    if wait_briefly(node, flag, step):
        return True
    while raw.load_acquire(flag) < step:
        if not idle(node):
            return False
    release_gil(node)
    return True


@compiled
def meet(node: Any, digest: int) -> int:
    """Take one step with all ranks, and compare digests. A digest of 0 agrees with nothing."""
    step = node.step + 1
    node.step, node.idles = step, 0
    mine = node.flags + turn(node, node.rank, step) * FLAG_BYTES
    flag_at(mine).digest = digest
    raw.store_release(mine, step)
    outcome = AGREED if digest != 0 else DISAGREED
    for peer in range(node.size):
        if peer != node.rank:
            theirs = node.flags + turn(node, peer, step) * FLAG_BYTES
            if raw.load_acquire(theirs) < step:
                start_waiting(node)
                arrived = wait(node, theirs, step)
                stop_waiting(node)
                if not arrived:
                    return FAILED
            if flag_at(theirs).digest != digest:
                outcome = DISAGREED
    # A rank that gave up has left its flag raised. Its notice is on the way, and makes `idle` raise.
    while node.first_step < raw.load_acquire(node.given_up) <= step:
        if not idle(node):
            return FAILED
    return outcome
