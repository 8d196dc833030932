"""Algorithms as pure functions from a rank to its schedule of sends, receives and combines. No MPI here."""
