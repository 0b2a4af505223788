"""How wide rows are in memory."""

LANES = 16
"""Rows are padded to a multiple of this many floats: one cache line, one CPU vector, one matrix tile."""


def padded(width: int) -> int:
    return -(-width // LANES) * LANES
