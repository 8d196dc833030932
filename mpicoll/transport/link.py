"""Prepares the MPI calls that the compiled agreement makes.

Each is a function's address and its arguments as machine words, with handles copied from mpi4py's objects. So the
compiled code needs to know nothing of which MPI it calls.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll import native
from mpicoll.algorithms.auto import MOST_LISTED_INPUTS
from mpicoll.algorithms.doubling import Exchange
from mpicoll.native import layout
from mpicoll.transport.fabric import AGREEMENT_TAG
from mpicoll.transport.mpi import MPI
from mpicoll.transport.node import new_record

if TYPE_CHECKING:
    from mpicoll.transport.group import Group


@cache
def _function(name: str) -> int:
    """Found as mpi4py's own calls find it: a preloaded profiler comes first."""
    function = getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(MPI.__file__), name)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _handle(value: Any) -> int:
    return int.from_bytes(ctypes.string_at(MPI._addressof(value), MPI._sizeof(value)), sys.byteorder, signed=True)


class _Leftover:
    """A request that was given up, with the buffer that MPI may yet use. Only `Test` calls MPI."""

    def __init__(self, request: MPI.Request, buffer: np.ndarray, cancel: bool) -> None:
        self._request, self._buffer, self._cancel = request, buffer, cancel

    def Test(self) -> bool:
        if self._cancel:
            self._cancel = False
            self._request.Cancel()
        return self._request.Test()


class Link:
    def __init__(self, group: Group, exchanges: Sequence[Exchange], peers: Sequence[int]) -> None:
        self._group, self._exchanges, self._peers = group, exchanges, peers
        self._status, self._verify = MPI.Status(), self._raise_what_is_wrong
        self._requests: list[tuple[MPI.Request, np.ndarray]] = []  # the receive and the send
        self._calls = np.zeros((len(peers) + 1, 2), layout.CALL)
        self._words = np.zeros(MOST_LISTED_INPUTS + 7, np.int64)
        words = native.address_of(self._words)
        self._record = new_record(
            layout.LINK,
            tests=native.address_of(self._calls),
            exchanges=native.address_of(self._calls[1:]),
            done=words,
            buffers=words + 8,
            addresses=words + 48,
            verify=id(self._verify),
        )
        self.address = native.address_of(self._record)

    def renew(self, known: np.ndarray, outbox: np.ndarray, inbox: np.ndarray) -> None:
        self.abandon()
        group, comm, byte = self._group, _handle(self._group.fabric.comm), _handle(MPI.BYTE)
        self._known, self._requests = known, [(MPI.Request(), inbox), (MPI.Request(), outbox)]
        receiving, sending = (MPI._addressof(request) for request, _ in self._requests)
        at_known, at_outbox, at_inbox = map(native.address_of, (known, outbox, inbox))
        self._words[3:6] = at_known, at_outbox + layout.DIGEST_BYTES, at_inbox + layout.DIGEST_BYTES
        test = int(self._record["done"]), MPI._addressof(self._status), 0, 0, 0, 0
        self._calls[0] = [(_function("MPI_Test"), request, *test) for request in (receiving, sending)]
        for calls, exchange, peer in zip(self._calls[1:], self._exchanges, self._peers, strict=True):
            member = group.members[peer]
            own_tag, their_tag = (group.tags[receiver] + AGREEMENT_TAG for receiver in (group.rank, peer))
            if exchange.gets:
                calls[0] = _function("MPI_Irecv"), at_inbox, len(inbox), byte, member, own_tag, comm, receiving
            if exchange.gives:
                calls[1] = _function("MPI_Isend"), at_outbox, 0, byte, member, their_tag, comm, sending

    def abandon(self) -> None:
        for (request, buffer), cancel in zip(self._requests, (True, False), strict=False):
            if request:
                self._group.fabric.abandon(_Leftover(request, buffer, cancel))  # type: ignore[arg-type]
        self._requests = []

    def _raise_what_is_wrong(self) -> None:
        try:
            if code := int(self._record["error"]):
                self._record["error"] = 0
                raise MPI.Exception(code)
            self._group.verify()
        except BaseException as error:
            self._group.interrupt(error)
            raise
