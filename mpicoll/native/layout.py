"""The structures that Python and the compiled node driver share. Addresses and Python objects are held as integers."""

import numpy as np


def _record(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names], align=True)


# In shared memory. A rank has two flags and two buffers, which it uses in turn.
FLAG = _record("step", "digest")
FLAG_BYTES = 128  # CPUs fetch cache lines in pairs
INLINE_BYTES = FLAG_BYTES - FLAG.itemsize  # a payload this small lies beside the flag

# One rank's private view of its node.
NODE = _record(
    "rounds",  # agreements begun
    "step",  # flags raised
    "first_step",  # steps up to this one are from before the last reset
    "rank",
    "size",
    "flags",  # address of rank 0's first flag
    "given_up",  # address of a shared word: the step at which a rank stopped waiting
    "spins",  # how often to look at a flag before yielding the core
    "addresses",  # room for a kernel's table of addresses
    "copy",  # the kernel that copies bytes
    "scratch",  # room for a run of results on its way to a large output
    "streams",  # the arrays of the running job are too large for the caches
    "idle",  # the Python function that a long wait calls
    "idles",  # how often this wait has called it
    "partner",  # the group's rank that this wait is streaming an array with, or NOBODY
    "timed",  # whether a trace wants to know
    "waited",  # nanoseconds, since Python last cleared it
    "thread",  # CPython's thread state, while the GIL is released
    "busy",  # a replayed call is running
    "held",  # reasons, counted, for which calls must go through Python
    "outcome",  # of a replayed call that did not agree, until Python has dealt with it
    "replays",  # address of the table of REPLAY
    "ndarray",  # Python objects
    "float",  # the commonest scalar types, which hold their value just after the object's header
    "float64",
    "float32",
    "unwrap",
    "pack",
    "segment",
    "none",
    "missed",
    "half_done",
)

NOBODY = -1

REPLAY = _record("signature", "job")
REPLAY_SLOTS = 2048

# One prepared collective.
JOB = _record(
    "method",
    "digest",
    "stage",  # 1 if it is part of a call that spans nodes, and so no agreement of its own
    "steps",  # how many pieces the data moves in
    "piece",  # elements in one piece
    "count",  # elements in all
    "source_size",  # bytes per element
    "output_size",
    "source_bytes",
    "output_bytes",
    "footprint",  # bytes of input and output, for each rank that shares the caches
    "buffers",  # address of rank 0's first buffer
    "buffer_bytes",  # distance from one buffer to the next
    "slice_bytes",  # distance between the slices of a buffer
    "kernel",  # 0 if this rank computes nothing
    "sources",  # the kernel reads ranks 0 to sources - 1
    "shares",  # whether other ranks need this rank's input, or its slice of the result
    "writes_back",  # whether each rank's operand is overwritten with the result
    "output_start",  # the index of the output's first element in the whole result
    "collects",  # whether this rank needs the other ranks' slices of the result
    "window_start",  # the stretch of the source that others read, which may wrap around its end
    "window_bytes",
    "own_from",  # the part of the source that goes straight to this rank's output
    "own_to",
    "own_bytes",
    "table",  # address of the method's own list
    "entries",
    "allocate",  # the Python function that makes a new output, or 0 if this rank gets none
)
READ = _record("peer", "start", "target", "length")  # an entry of a move's list

# Point to point. A ring starts with its head, which counts the bytes ever written, and then its tail.
# The words after those are for `rendezvous.py`.
RING_TAIL, RING_TICKET, RING_FILLED, RING_EMPTIED, RING_DATA = range(128, 768, 128)
# A frame is this, then the payload, then a label: the pickled tag and description.
FRAME = _record("length", "payload_bytes", "label_bytes", "digest", "number", "clock")
FRAME_BYTES = FRAME.itemsize

# One rank's private view of its messages to and from another.
CHANNEL = _record(
    "sent",  # messages, by any route
    "sorted",  # messages that have arrived and been put in order
    "taken",  # of those, the ones received or dropped
    "outgoing",  # the rings' addresses
    "incoming",
    "capacity",
    "head",  # of the outgoing ring
    "known_tail",  # of the outgoing ring, when last read
    "tail",  # of the incoming ring
)

# One prepared sendrecv.
EXCHANGE = _record(
    "dest",  # ranks of the group
    "source",
    "to",  # address of the channel to send on, or 0
    "source_bytes",
    "output_bytes",
    "large",  # bytes from which an array goes by rendezvous
    "piece",  # bytes that it then moves at a time
    "frame_bytes",
    "label",
    "label_bytes",
    "digest",  # of the tag and description
    "clock",  # address of the count of guards entered and left
    "origin",  # address of the channel to receive from, or 0
    "expected",  # digest
    "unsent",  # the Python class that wraps what was received, if the sending is left to Python
    "allocate",
)

UNCACHED_BYTES = 16 << 20  # the footprint from which a job's arrays are taken to lie in main memory

# Methods
WHOLE = 0  # every rank publishes its input, and each reduces all that it needs
SLICED = 1  # each rank reduces one slice, and publishes the result
IN_PLACE = 2  # the inputs are already in shared memory
IN_OUTPUTS = 3  # the outputs are, and the reduction is done there
MOVE = 4
MOVE_IN_PLACE = 5
RELAY = -1  # a program for `relay.py`, whose `buffers` is the address of a LINK

# A group's way to the other nodes.
LINK = _record(
    "exchanges",  # address of a receiving and a sending CALL for each exchange of the agreement
    "tests",  # address of the two CALLs that test them
    "done",  # address of the flag that those set
    "buffers",  # address of a program's table of buffers
    "addresses",  # room for an instruction's addresses
    "error",  # what MPI last returned
    "verify",  # the Python function that raises that error, or one that another rank has reported
    "verified",  # when, in nanoseconds, the last agreement ended
)
# A call into MPI, or none if the function is 0. The fields are named for MPI_Isend.
CALL = _record("function", "buffer", "count", "datatype", "peer", "tag", "comm", "request")
INSTRUCTION = _record("kind", "what", "amount", "places")
COMPUTE, MEET, TALK, VERIFY = range(4)
DIGEST_BYTES = 8  # at the head of each message

# Outcomes
AGREED, DISAGREED, FAILED = 0, 1, 2
