"""A strict stand-in for CuPy, for machines with no GPU.

Its arrays refuse host access, new memory holds rubbish, and work waits on its stream until somebody waits for it, so
code that forgets to wait gets wrong numbers. Kernels are the real CUDA source, compiled for the host. It offers only
names that CuPy has, which `test_real_names.py` checks.
"""

from cupy import cuda as cuda
from cupy._arrays import FUNCTIONS, UFUNCS
from cupy._arrays import ndarray as ndarray

__version__ = "stand-in"
globals().update(FUNCTIONS | UFUNCS)
