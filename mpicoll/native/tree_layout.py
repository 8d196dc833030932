"""The structures that Python and the compiled code for trees share."""

import numpy as np

# A reduction of all the leaves of a tree, which are dealt out in pieces: one for each rank at each step.
TREE_JOB = np.dtype(
    [
        (name, np.int64)
        for name in (
            "digest",
            "steps",  # each has a piece for every rank
            "bytes",
            "buffers",  # address of rank 0's first buffer
            "buffer_bytes",  # distance from one buffer to the next
            "slice_bytes",  # distance between the slices of a buffer
            "shares",  # whether other ranks need this rank's pieces of the result
            "collects",  # whether this rank gets the result
            "pieces",  # address of a list: where each piece's cuts start, and where the last one's end
        )
    ]
)

# The part of one leaf that lies in one piece.
CUT = np.dtype(
    [(name, np.int64) for name in ("leaf", "start", "count", "place", "kernel", "source_size", "output_size")]
)

# What the built-ins need of Python and NumPy: classes, and one function.
KNOWN = np.dtype([(name, np.int64) for name in ("ndarray", "dict", "list", "tuple", "str", "int", "new_array")])

# The arguments of NumPy's `PyArray_NewFromDescr`, then the leaf's place in a buffer. At -1, it has its own.
_ARGUMENTS = ("type", "dtype", "ndim", "shape", "strides", "data", "flags", "model")
NEW_LEAF = np.dtype([(name, np.int64) for name in (*_ARGUMENTS, "start", "bytes")])
