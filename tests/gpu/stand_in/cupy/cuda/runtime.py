from cupy import _device
from cupy._device import CUDARuntimeError as CUDARuntimeError
from cupy._device import eventQuery as eventQuery
from cupy._device import ipcGetMemHandle as ipcGetMemHandle
from cupy._device import ipcOpenMemHandle as ipcOpenMemHandle
from cupy._device import memcpyAsync as memcpyAsync

memcpyDefault = 4


def getDevice():
    return _device.Device().id


def getDeviceCount():
    if not _device.Machine.devices:
        raise CUDARuntimeError(100)
    return _device.Machine.devices


def getDeviceProperties(device):
    return {"name": b"Stand-in", "uuid": bytes([device + 1] * 16)}
