import numpy as np
import pytest

from mpicoll import native
from mpicoll.reduction import axis


@pytest.fixture(params=["compiled", "numpy"])
def kernels(request, monkeypatch):
    """Runs a test with compiled kernels, and again as if Numba were missing."""
    native.address_of(np.empty(1))  # settled for good by its first use
    if request.param == "numpy":
        monkeypatch.setattr(native, "why_unavailable", lambda: "this test says so")
    axis._cached_plan.cache_clear()
    yield request.param
    axis._cached_plan.cache_clear()
