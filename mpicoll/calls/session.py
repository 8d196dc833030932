"""Takes one group's calls, one at a time, from description to result."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from mpicoll.calls.background import Background
from mpicoll.calls.description import Call, Finished, Plan, Request, require_same_options
from mpicoll.calls.refusal import shared_error
from mpicoll.errors import Error
from mpicoll.failure import process
from mpicoll.payloads import foreign
from mpicoll.tracing.events import Recording
from mpicoll.transport.group import Group
from mpicoll.transport.mpi import MPI
from mpicoll.transport.node import BUSY
from mpicoll.transport.task import Disagreed

_MOST_PLANS = 1024
_REFUSED = b""
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_sessions: dict[Group, "Session"] = {}


def _keep(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    if len(cache) >= _MOST_PLANS:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


def inner_calls(group: Group) -> Callable[..., Any]:
    """`inner(describe, *arguments)`, by which a plan that has agreed makes further calls. An error there ends it."""
    return _sessions[group]._perform_inner


def _rehearsal(group: Group, plan: Plan, digest: int) -> Plan:
    def rehearse(x: None, out: None) -> Plan:
        group.agree(digest)
        return plan

    return rehearse


class Session:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._lock = threading.Lock()
        self._only_thread = None if MPI.Query_thread() == MPI.THREAD_MULTIPLE else threading.get_ident()
        self._guesses: dict[Call, tuple[bytes, Plan]] = {}  # the pickle is kept, since equal calls may pickle unequally
        self._plans: dict[int, Plan] = {}
        self._recording: Recording | None = None
        self.background = Background(group, threads_allowed=self._only_thread is None)
        _sessions[group] = self

    def __enter__(self) -> None:
        """Take the group for one call."""
        group = self.group
        if process.forked:
            group.check_unbroken()
        if self.background.pending:
            self.background.wait()
        if self._only_thread not in (None, threading.get_ident()):
            raise Error(
                "MPI was started without MPI_THREAD_MULTIPLE, so only the thread that made a communicator may use it"
            )
        if (group.local and group.local.words[BUSY]) or not self._lock.acquire(blocking=False):
            error = Error(
                f"two threads of rank {group.rank} used a communicator at once: give each its own, by comm.split"
            )
            group.break_off(error)
            raise error
        group.hold_replays(1)
        process.this_thread.communicates = True
        if group.fabric.traces:
            self._recording = Recording(group)

    def __exit__(self, *exception: object) -> None:
        if self._recording:
            self._recording.finish()
            self._recording = None
        self.group.hold_replays(-1)
        self._lock.release()
        if exception[0] is None:
            foreign.hand_back()

    def perform(self, describe: Callable[..., Request], *arguments: Any) -> tuple[Any, Plan]:
        """Make the collective call that `describe(group, *arguments)` describes. Returns its result and its plan."""
        group = self.group
        with self:
            disagreed = group.take_disagreement()
            group.check_in_step()
            number = group.calls + (not disagreed)
            try:
                outcome = self._carry_out(describe, arguments, disagreed)
            except Finished as finished:
                outcome = finished.args[0]
            except BaseException as error:
                group.interrupt(error)
                raise
            group.uncounted_rounds = group.rounds - number
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:
                del outcome  # or the traceback would hold the arguments in a cycle
        return outcome

    def _carry_out(
        self, describe: Callable[..., Request], arguments: tuple[Any, ...], disagreed: bool
    ) -> tuple[Any, Plan] | Exception:
        """Returns an error, and does not raise it, if all ranks have it and are still in step."""
        group = self.group
        try:
            request = describe(group, *arguments)
            group.meter.collective = request.call.name
            pickled, guess = self._guesses.get(request.call) or (pickle.dumps(request.call), None)
        except Exception as problem:
            return self._refuse(None, problem, disagreed)
        if guess and not disagreed:
            before = group.rounds
            try:
                return guess(request.x, request.out), guess
            except Disagreed:
                disagreed = True
            except Exception:
                # Before its first job, the fault may be the guess's, so the true plan gets its own try.
                if group.rounds != before:
                    raise
        calls = self._exchange(pickled, disagreed)
        if _REFUSED in calls:
            return shared_error(group, request.call, None)
        before = group.rounds
        try:
            plan = self._plan(request, calls)
            _keep(self._guesses, request.call, (pickled, plan))
            return plan(request.x, request.out), plan
        except Disagreed:  # on the plan that all ranks have just made, so one of them could not start it
            return self._refuse(request.call, None, disagreed=True)
        except Exception as problem:
            if group.rounds != before:
                raise
            return self._refuse(request.call, problem, disagreed=False)

    def _exchange(self, pickled: bytes, disagreed: bool) -> list[bytes]:
        if not disagreed:
            with suppress(Disagreed):
                self.group.agree(0)
        self.group.uncounted_rounds += 1  # for the plan's own agreement
        return self.group.exchange_bytes(pickled)

    def _refuse(self, call: Call | None, problem: Exception | None, disagreed: bool) -> Exception:
        self._exchange(_REFUSED, disagreed)
        return shared_error(self.group, call, problem)

    def _plan(self, request: Request, pickles: list[bytes]) -> Plan:
        digest = int.from_bytes(hashlib.blake2b(b"".join(pickles), digest_size=8).digest()) >> 1 | 1
        if digest in self._plans:
            return self._plans[digest]
        distinct = {pickled: pickle.loads(pickled) for pickled in set(pickles)}
        require_same_options(list(distinct.values()))
        planner = next((call.planner for call in distinct.values() if call.planner), request.planner)
        plan = planner(self.group, [distinct[one] for one in pickles], digest)
        return _keep(self._plans, digest, _rehearsal(self.group, plan, digest) if request.call.rehearsal else plan)

    def _perform_inner(self, describe: Callable[..., Request], *arguments: Any) -> Any:
        name = self.group.meter.collective
        outcome = self._carry_out(describe, arguments, disagreed=False)
        self.group.meter.collective = name
        if isinstance(outcome, Exception):
            raise Finished(outcome)
        return outcome[0]

    def release(self) -> None:
        self.background.stop()
        if self._lock.locked() or (self.group.local and self.group.local.words[BUSY]):
            return self.group.shut("it has been closed")  # another thread is still using its memory
        self.group.release()
        _sessions.pop(self.group, None)
        self._guesses.clear()
        self._plans.clear()
