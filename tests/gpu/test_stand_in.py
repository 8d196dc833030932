"""The stand-in is only worth having if it punishes what a GPU punishes."""

import pickle

import numpy as np
import pytest

from mpicoll.payloads import devices


def test_the_host_cannot_touch_its_arrays(stand_in):
    x = stand_in.arange(4)
    for touch in (np.asarray, memoryview, lambda x: x + np.ones(4), lambda x: np.concatenate([x, np.ones(4)])):
        with pytest.raises(TypeError):
            touch(x)


def test_work_is_not_done_until_its_own_stream_is_waited_for(stand_in):
    with stand_in.cuda.Stream() as stream:
        x = stand_in.arange(4) * 2
    assert x.get().tolist() != [0, 2, 4, 6]
    stand_in.cuda.get_current_stream().wait_event(stream.record())
    assert x.get().tolist() == [0, 2, 4, 6]


def test_an_array_names_its_namespace(cupy):
    x = cupy.asarray(np.arange(6).reshape(2, 3))
    assert (devices.namespace(x), devices.device_of(x)) == (cupy, "gpu")
    assert (devices.namespace(x.get()), devices.device_of(1.5)) == (np, "cpu")
    assert devices.to_host(pickle.loads(pickle.dumps(x.T))).tolist() == [[0, 3], [1, 4], [2, 5]]
