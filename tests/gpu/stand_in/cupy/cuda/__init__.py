from cupy._device import Device as Device
from cupy._device import Event as Event
from cupy._device import Memory as Memory
from cupy._device import MemoryPointer as MemoryPointer
from cupy._device import Stream as Stream
from cupy._device import alloc_pinned_memory as alloc_pinned_memory
from cupy._device import get_current_stream as get_current_stream
from cupy.cuda import runtime as runtime
