"""The job that `mpicoll doctor` runs where CuPy is installed."""

import numpy as np

import mpicoll as mc


def check() -> str:
    try:
        device = mc.bind_gpu()
    except mc.Error as error:
        return f"none: {error}"
    import cupy

    comm, x = mc.world(), np.arange(1 << 18, dtype=np.float32)
    for algorithm in ("auto", "ring"):  # the second runs our kernels, whatever the transport
        total = comm.allreduce(cupy.asarray(x * (comm.rank + 1)), algorithm=algorithm)
        np.testing.assert_array_equal(total.get(), 3 * x)
    name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
    found = f"CuPy {cupy.__version__}, {cupy.cuda.runtime.getDeviceCount()} x {name}"
    return f"{found}\nallreduce on two ranks gave NumPy's answer, by {comm.gpu_transport}"


if __name__ == "__main__":
    finding = check()
    if mc.world().rank == 0:
        print(finding)
