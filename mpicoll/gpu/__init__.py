"""CuPy arrays: kernels written from the op table, and wires for the one executor. Loaded by the first GPU call."""
