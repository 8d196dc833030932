"""NCCL between processes, over files. As in the real one, work runs on the stream and a send waits for its receive."""

import atexit
import itertools
import os
import shutil
import tempfile
import time
from collections import defaultdict
from functools import reduce
from pathlib import Path

import numpy as np

from cupy import _device

available = True
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT32, NCCL_FLOAT64 = 7, 8
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN = range(4)
_DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])]
_OPS = [np.add, np.multiply, np.fmax, np.fmin]  # NaN does not win
_group = None


class NcclError(RuntimeError):
    pass


def get_unique_id():
    folder = tempfile.mkdtemp(prefix="stand-in-nccl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder.encode()


def groupStart():
    global _group
    assert _group is None
    _group = []


def groupEnd():
    global _group
    transfers, _group = _group, None
    if transfers:
        (stream,) = {stream for stream, _ in transfers}
        _device.stream_at(stream)._enqueue(_together([transfer for _, transfer in transfers]))


def _together(transfers):
    while transfers := [transfer for transfer in transfers if not next(transfer, True)]:
        yield


def _publish(path, data):
    path.with_suffix(".draft").write_bytes(data)
    path.with_suffix(".draft").rename(path)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._folder, self._size, self._rank, self._aborted = Path(commId.decode()), ndev, rank, False
        self._serials, self._collectives = defaultdict(itertools.count), []
        _publish(self._folder / f"rank{rank}", b"%d" % _device.Device().id)
        while len(joined := list(self._folder.glob("rank*[0-9]"))) < ndev:
            time.sleep(0.001)
        if len({path.read_bytes() for path in joined}) < ndev:
            self.abort()
            raise NcclError("NCCL_ERROR_INVALID_USAGE: Duplicate GPU detected")

    def abort(self):
        self._aborted = True
        (self._folder / f"left{self._rank}").touch()
        if all((self._folder / f"left{rank}").exists() for rank in range(self._size)):
            shutil.rmtree(self._folder, ignore_errors=True)

    def __del__(self, write=os.write):
        if not self._aborted:
            write(2, b"ncclCommDestroy, which can wait for ever for its peers\n")

    def check_async_error(self):
        assert not self._aborted

    def _path(self, sender, receiver):
        return self._folder / f"{sender}-{receiver}-{next(self._serials[sender, receiver])}"

    def _sending(self, cells, path):
        if not self._aborted:
            _publish(path, cells.tobytes())
        while os.path.exists(path) and not self._aborted:
            yield

    def _receiving(self, cells, path):
        while not (self._aborted or os.path.exists(path)):
            yield
        if not self._aborted:
            cells.view(np.uint8)[:] = np.fromfile(path, np.uint8).reshape(cells.nbytes)
            path.unlink()

    def send(self, sendbuf, count, datatype, peer, stream):
        _group.append((stream, self._sending(_typed(sendbuf, count, datatype), self._path(self._rank, peer))))

    def recv(self, recvbuf, count, datatype, peer, stream):
        _group.append((stream, self._receiving(_typed(recvbuf, count, datatype), self._path(peer, self._rank))))

    def _collective(self, name, source, target, finish, stream):
        """All ranks get all sources."""
        self._collectives.append(name)
        sources = np.empty((self._size, len(source)), source.dtype)
        ranks = range(self._size)
        transfers = [self._sending(source, self._path(self._rank, peer)) for peer in ranks if peer != self._rank]
        transfers += [
            self._receiving(sources[peer], self._path(peer, self._rank)) for peer in ranks if peer != self._rank
        ]

        def work():
            sources[self._rank] = source
            yield from _together(transfers)
            if target is not None and not self._aborted:
                with np.errstate(all="ignore"):
                    target[:] = finish(sources)

        _device.stream_at(stream)._enqueue(work())

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        ends = _typed(sendbuf, count, datatype), _typed(recvbuf, count, datatype)
        self._collective("allReduce", *ends, lambda sources: reduce(_OPS[op], sources), stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        ends = _typed(sendbuf, count, datatype), _typed(recvbuf, count, datatype) if self._rank == root else None
        self._collective("reduce", *ends, lambda sources: reduce(_OPS[op], sources), stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        ends = _typed(sendbuf, recvcount * self._size, datatype), _typed(recvbuf, recvcount, datatype)
        own = slice(self._rank * recvcount, (self._rank + 1) * recvcount)
        self._collective("reduceScatter", *ends, lambda sources: reduce(_OPS[op], sources[:, own]), stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        ends = _typed(sendbuff if self._rank == root else recvbuff, count, datatype), _typed(recvbuff, count, datatype)
        self._collective("broadcast", *ends, lambda sources: sources[root], stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        ends = _typed(sendbuf, count, datatype), _typed(recvbuf, count * self._size, datatype)
        self._collective("allGather", *ends, np.ravel, stream)


def _typed(address, count, datatype):
    return _device.cells_at(address, count * _DTYPES[datatype].itemsize).view(_DTYPES[datatype])
