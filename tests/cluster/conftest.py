import pytest


@pytest.fixture
def on_nodes(comm):
    """Makes a communicator whose ranks take themselves to be on these nodes, each with its own shared memory."""

    def pretend(homes):
        comm._group.fabric.node_of = list(homes)
        return comm.split(0)

    return pretend
