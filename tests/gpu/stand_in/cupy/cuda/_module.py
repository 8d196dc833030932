import ctypes

import numpy as np

from cupy._device import get_current_stream


class Module:
    def load(self, cubin):
        self._library = ctypes.CDLL(cubin.decode())

    def get_function(self, name):
        assert hasattr(self._library, name)

        def function(grid, block, args):
            assert type(grid) is type(block) is tuple and 0 < grid[0] < 1 << 31 and 0 < block[0] <= 1024
            assert all(type(argument) is np.int64 for argument in args), "CuPy checks no argument's width"
            words = (ctypes.c_int64 * len(args))(*args)
            get_current_stream()._enqueue(lambda: self._library.launch(grid[0], block[0], words, len(args)))

        return function
