"""The job that `mpicoll doctor` runs."""

import numpy as np

import mpicoll as mc


def main() -> None:
    comm = mc.world()
    if comm.size != 2:
        raise mc.LaunchError(f"the launcher does not match the MPI library: 2 tasks gave a world of size {comm.size}")
    for length in (4, 1 << 18):
        x = np.arange(length, dtype=np.float32)
        for algorithm in ("auto", "ring"):  # the second goes through MPI's messages
            np.testing.assert_array_equal(comm.allreduce(x * (comm.rank + 1), algorithm=algorithm), 3 * x)
    if comm.rank == 0:
        print(f"allreduce of 16 B and 1 MiB gave NumPy's answer, by {comm.engine}")


if __name__ == "__main__":
    main()
