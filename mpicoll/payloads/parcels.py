"""Any other value, as bytes. It is pickled, with the data of its arrays laid beside the pickle and not through it."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError

_ALIGNMENT = 64


class ParcelSpec(NamedTuple):
    """What other ranks are told about some packed values."""

    sizes: tuple[int, ...]
    kind: str

    def __str__(self) -> str:
        return self.kind


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _pieces(value: Any) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"cannot send a {type(value).__name__}: {error}") from error
    pieces = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    return [np.array([len(pieces), *map(len, pieces)], np.int64).data.cast("B"), *pieces]


def pack(values: Sequence[Any]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The values, one after another, and the size of each."""
    parcels = [_pieces(value) for value in values]
    sizes = tuple(sum(_padded(len(piece)) for piece in parcel) for parcel in parcels)
    packed, start = np.zeros(sum(sizes), np.uint8), 0
    for piece in (piece for parcel in parcels for piece in parcel):
        packed.data[start : start + len(piece)] = piece
        start += _padded(len(piece))
    return packed, sizes


def unpack(packed: np.ndarray) -> list[Any]:
    """The values that were packed. Their arrays are views of `packed`."""
    values, start = [], 0
    while start < len(packed):
        count = int(packed[start : start + 8].view(np.int64)[0])
        lengths = packed[start + 8 : start + 8 + 8 * count].view(np.int64).tolist()
        start += _padded(8 + 8 * count)
        pieces = []
        for length in lengths:
            pieces.append(packed.data[start : start + length])
            start += _padded(length)
        values.append(pickle.loads(pieces[0], buffers=pieces[1:]))
    return values
