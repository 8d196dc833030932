"""send, recv and sendrecv. They involve two ranks, so a bad argument raises only where it was passed."""

from typing import Any

import numpy as np

from mpicoll.calls.description import as_integer, as_rank, require_fit
from mpicoll.calls.movement import check_out_dtype
from mpicoll.errors import ArgumentValueError
from mpicoll.failure.notices import Letter
from mpicoll.payloads import arrays, foreign, parcels, trees
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.devices import CPU, GPU, device_of, namespace_for, to_host
from mpicoll.payloads.filling import copy_into, filler
from mpicoll.payloads.structured import Structured
from mpicoll.transport.fabric import Offer
from mpicoll.transport.group import Group
from mpicoll.transport.task import as_bytes


def send_and_receive(group: Group, x: Any, dest: Any, source: Any, tag: Any, out: Any, already_sent: bool) -> Any:
    arguments = x, out, dest, source, tag
    tag = as_integer("tag", tag)
    dest = None if dest is None else as_rank("dest", dest, group.size)
    source = None if source is None else as_rank("source", source, group.size)
    output = None if source is None or out is None else _as_output(out)
    group.meter.collective = "recv" if dest is None else "send" if source is None else "sendrecv"
    group.fabric.poll()
    group.check_in_step()
    sending = Offer() if dest is None or already_sent else group.post.start_send(dest, tag, *_wrap(x, output))
    value = letter = None
    try:
        if source is not None:
            letter = group.post.next_letter(source, tag)
            value = _receive(group, source, letter, output, out)
    except (ValueError, TypeError):
        group.post.finish_send(dest, sending)  # so that the caller may change `x` again
        raise
    group.post.finish_send(dest, sending)
    if _may_replay(group, arguments, value, letter):
        sent = None if dest is None else _description(x, False, CPU, None)
        group.post.express.remember(arguments, sent, letter and letter.description)  # type: ignore[union-attr]
    return value


def _may_replay(group: Group, arguments: tuple[Any, ...], value: Any, letter: Letter | None) -> bool:
    """Whether all that a call like this one needs is to copy the bytes of NumPy arrays."""
    x, out, dest, source, _ = arguments

    def is_plain(array: Any) -> bool:
        return type(array) is np.ndarray and _is_builtin(array.dtype)

    if not (group.local and all(number is None or isinstance(number, int | np.integer) for number in arguments[2:])):
        return False
    if not (is_plain(x) or (x is None and dest is None)) or not (out is None or is_plain(out)):
        return False
    fills = (
        letter
        and is_plain(value)
        and value.flags.c_contiguous
        and letter.description == _description(value, False, CPU, None)
    )
    return source is None or bool(fills)


def _is_builtin(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isbuiltin == 1


def _description(array: np.ndarray, scalar: bool, device: str, library: str | None) -> tuple[Any, ...]:
    # A dtype's name pickles far faster than the dtype.
    return array.shape, array.dtype.str if _is_builtin(array.dtype) else array.dtype, scalar, device, library


def _as_output(out: Any) -> Any:
    if type(out) is not np.ndarray:
        if trees.is_tree(out):
            return trees.flatten(out, written=True)
        if isinstance(out, Structured):
            return out
        out = foreign.unwrap(out, written=True)[0]
    return arrays.as_output(out)


def _wrap(x: Any, output: Any) -> tuple[Any, ...]:
    """A message's description, its payload, and any further segments with their places."""
    view, library = (x, None) if type(x) is np.ndarray else foreign.unwrap_to_send(x)
    array, is_composite = arrays.as_array(view), isinstance(output, trees.Leaves | Structured)
    if array is None or array.dtype.hasobject:
        parcel = parcels.pack(x)
        if output is not None and len(parcel) > 1:  # which may be filled while these are still being read
            return None, parcels.join(parcel)
        return None, parcel[0], list(zip(parcels.starts_of(map(len, parcel))[1:], parcel[1:], strict=False))
    device, array = device_of(array), to_host(array)  # a GPU transport would need all ranks to start it
    if not array.flags.c_contiguous or is_composite or arrays.overlap(array, output) != "none":
        array = array.copy()
    return _description(array, isinstance(x, arrays.SCALAR_TYPES), device, library), as_bytes(array)


def _receive(group: Group, source: int, letter: Letter, output: Any, out: Any) -> Any:
    """`output` is `out`, as `_as_output` sees it. If it does not fit, the message stays, for the next `recv`."""
    is_composite = isinstance(output, trees.Leaves | Structured)
    if letter.description is None:
        landing = np.empty(letter.payload_bytes, np.uint8)
        group.post.fetch(source, letter, landing)
        fill = filler(output if is_composite else out, parcels.unpack(landing))
        group.post.remove(source, letter)
        return fill()
    shape, dtype, scalar, device, library = letter.description
    dtype = np.dtype(dtype)
    if is_composite:
        raise ArgumentValueError(f"out is a {type(out).__name__}, but what arrives is {ArraySpec(shape, dtype)}")
    if output is not None:
        require_fit(ArraySpec(output.shape, output.dtype), shape)
        check_out_dtype(ArraySpec(output.shape, output.dtype), dtype)
    elif library:
        foreign.maker(library)  # which fails now if the library is missing
    if output is None and device == GPU:
        output = namespace_for(GPU).empty(shape, dtype)
    ready = isinstance(output, np.ndarray) and output.flags.c_contiguous and output.dtype == dtype
    value = output if ready else np.empty(shape, dtype)
    group.post.fetch(source, letter, as_bytes(value))
    group.post.remove(source, letter)
    if output is None:
        return value[()] if scalar else foreign.from_numpy(value, library)
    if not ready:
        copy_into(output, value)
    return foreign.from_numpy(output, library) if out is None else out
