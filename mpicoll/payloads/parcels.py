"""Any other value, as bytes. It is pickled, with the data of its arrays laid beside the pickle and not through it.

A parcel is a list of segments. The first, its head, holds a table, the pickle and the small arrays. Each of the others
is a large array's own memory. A receiver lays them out in one buffer, each on a cache line of its own.
"""

import io
import pickle
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads import foreign
from mpicoll.transport.task import as_bytes

_ALIGNMENT = 64
LARGE_BYTES = 128 << 10  # from here, an array's own transfer costs less than copying it

Parcel = list[np.ndarray]


class ParcelSpec(NamedTuple):
    """What other ranks are told about some packed values."""

    sizes: tuple[int, ...]
    kind: str

    def __str__(self) -> str:
        return self.kind


def starts_of(lengths: Iterable[int]) -> list[int]:
    """Where pieces of these lengths start when laid out together, and where the last one ends."""
    return list(accumulate((-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths), initial=0))


def size_of(parcel: Parcel) -> int:
    return starts_of(map(len, parcel))[-1]


def places_in(landing: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    return [landing[start : start + length] for start, length in zip(starts_of(lengths), lengths, strict=False)]


def join(pieces: Sequence[np.ndarray]) -> np.ndarray:
    lengths = [len(piece) for piece in pieces]
    joined = np.zeros(starts_of(lengths)[-1], np.uint8)
    for place, piece in zip(places_in(joined, lengths), pieces, strict=True):
        place[:] = piece
    return joined


def _array_in(buffer: Any, shape: tuple[int, ...], dtype: Any, order: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, buffer, order=order)


class _Packer(pickle.Pickler):
    """NumPy's own pickle copies strided and `bfloat16` arrays through the stream, and keeps an array read-only."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.buffers = buffers = list[np.ndarray]()
        self._stood_for = stood_for = dict[pickle.PickleBuffer, np.ndarray]()

        def take(buffer: pickle.PickleBuffer) -> None:
            buffers.append(stood_for.pop(buffer) if buffer in stood_for else np.frombuffer(buffer.raw(), np.uint8))

        super().__init__(stream, protocol=5, buffer_callback=take)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes:
            stand_in, order = pickle.PickleBuffer(bytearray()), "F" if value.flags.fnc else "C"
            self._stood_for[stand_in] = as_bytes(np.ascontiguousarray(value.T if order == "F" else value))
            return _array_in, (stand_in, value.shape, value.dtype, order)
        # PyTorch's pickle holds a view's whole storage. Anything more than bare data does need it, though.
        if type(value).__name__ == "Tensor" and not (getattr(value, "requires_grad", True) or vars(value)):
            array, library = foreign.unwrap_to_send(value)
            if library:
                return foreign.from_numpy, (array, library)
        return NotImplemented


def pack(value: Any) -> Parcel:
    stream = io.BytesIO()
    packer = _Packer(stream)
    try:
        packer.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"cannot send a {type(value).__name__}: {error}") from error
    pieces = [np.frombuffer(stream.getbuffer(), np.uint8), *packer.buffers]
    table = np.array([len(pieces), *map(len, pieces)], np.int64).view(np.uint8)
    small = [piece for piece in pieces if len(piece) < LARGE_BYTES]
    return [join([table, *small]), *(piece for piece in pieces if len(piece) >= LARGE_BYTES)]


def _table(head: np.ndarray) -> list[int]:
    count = head.data[:8].cast("q")[0]
    return head.data[8 : 8 + 8 * count].cast("q").tolist()


def large_lengths(head: np.ndarray) -> list[int]:
    """The lengths of the segments that follow this head."""
    return [length for length in _table(head) if length >= LARGE_BYTES]


def unpack(landed: np.ndarray) -> Any:
    """The value whose segments are laid out here. Its arrays are views of them."""
    lengths = _table(landed)
    order = sorted(range(len(lengths)), key=lambda index: lengths[index] >= LARGE_BYTES)
    places = places_in(landed, [8 + 8 * len(lengths), *(lengths[index] for index in order)])
    pickled, *buffers = (place.data for _, place in sorted(zip(order, places[1:], strict=True)))
    return pickle.loads(pickled, buffers=buffers)
