"""Moving flat buffers between ranks: through a node's shared memory, or as MPI messages."""
