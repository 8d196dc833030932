from cupy._device import _current


def ctxGetCurrent():
    return _current.context
