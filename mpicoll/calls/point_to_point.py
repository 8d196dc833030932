"""send, recv and sendrecv. They involve two ranks, so a bad argument raises only where it was passed."""

from typing import Any

import numpy as np

from mpicoll.calls.description import as_integer, as_rank, require_fit
from mpicoll.calls.movement import check_out_dtype
from mpicoll.calls.parcel_plan import fill, require_fillable
from mpicoll.payloads import arrays, parcels
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.devices import GPU, device_of, namespace_for, to_host
from mpicoll.transport.group import Group
from mpicoll.transport.task import as_bytes


def send_and_receive(group: Group, x: Any, dest: Any, source: Any, tag: Any, out: Any) -> Any:
    tag = as_integer("tag", tag)
    dest = None if dest is None else as_rank("dest", dest, group.size)
    source = None if source is None else as_rank("source", source, group.size)
    output = None if source is None else arrays.as_output(out)
    group.meter.collective = "recv" if dest is None else "send" if source is None else "sendrecv"
    group.fabric.poll()
    group.check_in_step()
    if dest is None:
        return None if source is None else _receive(group, source, tag, output)
    requests = group.post.start_send(dest, tag, *_wrap(x, output))
    try:
        value = None if source is None else _receive(group, source, tag, output)
    except (ValueError, TypeError):
        group.post.finish_send(dest, requests)  # so that the caller may change `x` again
        raise
    group.post.finish_send(dest, requests)
    return value


def _wrap(x: Any, output: np.ndarray | None) -> tuple[tuple[Any, ...] | None, np.ndarray]:
    array = arrays.as_array(x)
    if array is None or array.dtype.hasobject:
        return None, parcels.pack([x])[0]
    device, array = device_of(array), to_host(array)  # a GPU transport would need all ranks to start it
    if not array.flags.c_contiguous or arrays.overlap(array, output) != "none":
        array = array.copy()
    # A dtype's name pickles far faster than the dtype.
    dtype = array.dtype.str if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1 else array.dtype
    return (array.shape, dtype, isinstance(x, arrays.SCALAR_TYPES), device), as_bytes(array)


def _receive(group: Group, source: int, tag: int, out: np.ndarray | None) -> Any:
    """If `out` does not fit, the message stays where it is, for the next `recv`."""
    letter = group.post.next_letter(source, tag)
    if letter.description is None:
        packed = np.empty(letter.payload_bytes, np.uint8)
        group.post.fetch(source, letter, packed)
        (value,) = parcels.unpack(packed)
        require_fillable(out, value)
        group.post.remove(source, letter)
        return fill(out, value)
    shape, dtype, scalar, device = letter.description
    dtype = np.dtype(dtype)
    if out is not None:
        require_fit(ArraySpec(out.shape, out.dtype), shape)
        check_out_dtype(ArraySpec(out.shape, out.dtype), dtype)
    elif device == GPU:
        out = namespace_for(GPU).empty(shape, dtype)
    ready = isinstance(out, np.ndarray) and out.flags.c_contiguous and out.dtype == dtype
    value = out if ready and out is not None else np.empty(shape, dtype)
    group.post.fetch(source, letter, as_bytes(value))
    group.post.remove(source, letter)
    return value if ready else fill(out, value[()] if scalar else value)
