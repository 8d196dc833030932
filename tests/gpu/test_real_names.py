"""Holds our CUDA source and our calls, and the stand-in, against the installed CuPy. No GPU is needed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.toolkit,
    pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy: run `make test-nvrtc`"),
]


@pytest.mark.parametrize(
    ("check", "at_least"),
    [
        ("our_names_exist", 25),
        ("stand_in_is_true", 150),
        ("real_arrays_are_described", 1),
        ("kernels_compile", 400),
        ("a_kernel_loads_widely_and_rounds_as_numpy", 1),
    ],
)
def test_with_the_real_cupy(check, at_least):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_cupy.py"), check], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= at_least
