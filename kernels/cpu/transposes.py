"""Transposes of floats, 8 x 8 at a time. Pitches are in bytes."""

from typing import Any

from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal


@inlined
def spaced(at: int, pitch: int) -> Any:
    half = at + 4 * pitch
    return at, at + pitch, at + 2 * pitch, at + 3 * pitch, half, half + pitch, half + 2 * pitch, half + 3 * pitch


def transpose(target: int, pitch: int, source: int, rows: int, columns: int) -> None:
    """Copy a contiguous matrix of at least 8 x 8, with its columns as rows."""
    for left in range(0, columns, 64):
        for top in range(0, rows, 8):
            r = min(top, rows - 8)
            for k in range(left, min(left + 64, columns), 8):
                c = min(k, columns - 8)
                into = spaced(target + c * pitch + 4 * r, pitch)
                simd.transpose(into, spaced(source + 4 * (r * columns + c), 4 * columns))


@internal
def rows_to_columns(rows: Any, first: int, end: int, width: int, columns: int, back: bool) -> None:
    """Copy up to 16 listed, padded rows to the columns at an address, each of which is a vector, or `back`.

    Rows past the `end` repeat the last.
    """
    last = end - 1
    for r in range(first, end, 8):
        a, b, c, d = rows[r], rows[min(r + 1, last)], rows[min(r + 2, last)], rows[min(r + 3, last)]
        e, f, g, h = rows[min(r + 4, last)], rows[min(r + 5, last)], rows[min(r + 6, last)], rows[min(r + 7, last)]
        for j in range(0, 4 * width, 32):
            across = a + j, b + j, c + j, d + j, e + j, f + j, g + j, h + j
            down = spaced(columns + j // 4 * VECTOR + 4 * (r - first), VECTOR)
            if back:
                simd.transpose(across, down)
            else:
                simd.transpose(down, across)
