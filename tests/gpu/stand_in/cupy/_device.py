"""Devices, streams, events and memory."""

import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections import deque
from types import GeneratorType
from typing import ClassVar

import numpy as np

RUBBISH = 0xA5
_NOT_READY = 600


class Machine:
    """What tests may change."""

    devices = int(os.environ.get("STAND_IN_DEVICES", "8"))
    largest_allocation = 1 << 34
    status = 0  # as after a kernel's fault, if it is not 0
    contexts: ClassVar[set] = set()  # the devices that some thread has set, each of which starts a context


class _Current(threading.local):
    device, stream, context = 0, None, 0


_current, _lock = _Current(), threading.RLock()
_streams, _allocations = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
_serial = itertools.count(3)  # past the numbers of the default streams


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def use(self):
        if not 0 <= self.id < Machine.devices:
            raise CUDARuntimeError(101)
        _current.device, _current.context = self.id, 1
        Machine.contexts.add(self.id)
        return self

    def __enter__(self):
        self._before = _current.device
        return self if self.id == self._before else self.use()

    def __exit__(self, *exception):
        Device(self._before).use()

    def synchronize(self):
        for stream in list(_streams.values()):
            stream.synchronize()

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02x}:00.0"


class Stream:
    """No stream waits for another, as with CUDA's non-blocking streams."""

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_serial)
        self._queue, self._issued, self._finished, self._outer = deque(), 0, 0, threading.local()
        _streams[self.ptr] = self

    def _enqueue(self, work):
        """`work` is a function, or a generator that yields while it is blocked."""
        with _lock:
            # CuPy's pool gives freed memory only to later work on the same stream, so to this work it is still there.
            self._queue.append((work, list(_allocations.values())))
            self._issued += 1

    def _advance(self):
        with _lock:
            if self._queue:
                work = self._queue[0][0]
                if not isinstance(work, GeneratorType):
                    with np.errstate(all="ignore"):
                        work()
                elif next(work, True) is None:
                    return os.sched_yield()
                self._queue.popleft()
                self._finished += 1

    def _reach(self, count):
        """Whether that much work was done. Asking lets one more piece run."""
        done = self._finished >= count
        if not done:
            self._advance()
        return done

    def synchronize(self):
        goal = self._issued
        while not self._reach(goal):
            pass

    @property
    def done(self):
        return self._reach(self._issued)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        def blocked(stream, count):
            while not stream._reach(count):
                yield

        self._enqueue(blocked(*event._mark))

    def use(self):
        _current.stream = self
        return self

    def __enter__(self):
        vars(self._outer).setdefault("streams", []).append(_current.stream)
        return self.use()

    def __exit__(self, *exception):
        _current.stream = self._outer.streams.pop()


Stream.null = Stream(null=True)
_events = weakref.WeakValueDictionary()


def get_current_stream(device_id=-1):
    return _current.stream or Stream.null


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self._mark = next(_serial), (Stream.null, 0)
        _events[self.ptr] = self

    def record(self, stream=None):
        stream = stream or get_current_stream()
        self._mark = stream, stream._issued

    @property
    def done(self):
        return self._mark[0]._reach(self._mark[1])

    def synchronize(self):
        while not self.done:
            pass


def eventQuery(event):
    return Machine.status or (0 if _events[event].done else _NOT_READY)


class _Allocation:
    def _adopt(self, cells, device_id):
        self._cells, self.ptr, self.size, self.device_id = cells, cells.ctypes.data, len(cells), device_id
        _allocations[self.ptr] = self


def _check_room(size):
    if size > Machine.largest_allocation:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")


class Pooled(_Allocation):
    def __init__(self, size):
        _check_room(size)
        cells = np.full(size + 512, RUBBISH, np.uint8)
        self._adopt(cells[-cells.ctypes.data % 256 :][: size + 1], _current.device)
        self.size = size


class Memory(_Allocation):
    """The only kind that another process can open."""

    def __init__(self, size):
        _check_room(size)
        self._file = os.memfd_create("stand-in")
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, size)
        self._adopt(np.frombuffer(mmap.mmap(self._file, size), np.uint8), _current.device)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def alloc_pinned_memory(size):
    cells, allocation = np.empty(size, np.uint8), _Allocation()
    allocation._adopt(cells, None)
    pinned = (ctypes.c_uint8 * size).from_buffer(cells)
    pinned._allocation = allocation
    return pinned


def allocation_at(address, size, pinned_too=False):
    for allocation in list(_allocations.values()):
        if allocation.ptr <= address and address + size <= allocation.ptr + allocation.size:
            assert pinned_too or allocation.device_id is not None, "pinned memory, where GPU memory is needed"
            return allocation
    raise AssertionError(f"{size} bytes at {address:#x} are not within an allocation that CUDA knows")


def cells_at(address, size, pinned_too=False):
    allocation = allocation_at(address, size, pinned_too)
    return allocation._cells[address - allocation.ptr :][:size]


def stream_at(pointer):
    return _streams[pointer]


def memcpyAsync(dst, src, size, kind, stream):
    assert kind == 4, "only cudaMemcpyDefault"
    target, source = cells_at(dst, size, True), cells_at(src, size, True)
    stream_at(stream)._enqueue(lambda: np.copyto(target, source))


_opened = {}


def ipcGetMemHandle(devPtr):
    memory = _allocations[devPtr]
    assert isinstance(memory, Memory), "only the base of an unpooled allocation can be exported"
    return f"{os.getpid()} {memory._file} {devPtr}".ljust(64).encode()


def ipcOpenMemHandle(handle, flags=1):
    process, file, _ = map(int, handle.split())
    assert process != os.getpid(), "a process cannot open its own handle"
    assert (handle, _current.device) not in _opened, "a handle may be opened only once on a device"
    with open(f"/proc/{process}/fd/{file}", "rb") as memory:
        cells = np.frombuffer(mmap.mmap(memory.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    allocation = _opened[handle, _current.device] = _Allocation()
    allocation._adopt(cells, _current.device)
    return allocation.ptr
