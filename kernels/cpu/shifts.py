"""Products in which each connection has its own delay, as shifted multiply-adds over a whole chunk.

The values are transposed into columns. A column holds one input at every step, for a tile of samples, with the samples
of a step side by side. A delay is then an offset into the column, and costs the same however long it is. Each output
sums its inputs in ascending order, so its bits depend on neither the tile nor the chunk.

Addresses, strides and pitches are in bytes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir

from snn.kernels.cache import jit
from snn.kernels.cpu import instructions as write
from snn.kernels.cpu import simd
from snn.kernels.cpu.instructions import I32, I64
from snn.kernels.cpu.lowlevel import VECTOR, internal
from snn.kernels.cpu.rows import clear_row, copy_rows
from snn.kernels.cpu.tiles import Sums, one_of
from snn.kernels.cpu.transposes import spaced
from snn.kernels.private.numba import cgutils

TERM = np.dtype([("input", np.int32), ("shift", np.int32), ("first", np.float32), ("second", np.float32)])
"""A connection, which adds `first` times its input `shift` steps on, and `second` times the step after that."""

# The vectors of a column that are held in registers at once, and fewer for the end of a chunk.
_LONG, _SHORT = (16, 4) if binding.get_host_cpu_features().get("avx512f") else (6, 2)
_SUM_BYTES = (_LONG | 1) * VECTOR  # an odd number of cache lines, so that the sums use all cache sets


class Rows(NamedTuple):
    """A (steps, samples, width) tensor."""

    address: int
    time_stride: int
    sample_stride: int
    element: int
    steps: int
    width: int


def _each_term(builder: Any, terms: Any, first: Any, end: Any, columns: Any, pitch: Any, step: Any) -> Any:
    """Yields once, inside a loop: a term's index and address, and where its two taps start."""
    with cgutils.for_range(builder, end, first) as loop:
        term = builder.add(terms, builder.mul(loop.index, I64(TERM.itemsize)))
        column, shift = (builder.sext(write.load(builder, builder.add(term, I64(k)), I32), I64) for k in (0, 4))
        tap = builder.add(builder.add(columns, builder.mul(column, pitch)), builder.mul(shift, step))
        yield loop.index, term, (write.opaque(builder, tap), write.opaque(builder, builder.add(tap, step)))


def _vector(builder: Any, address: Any, v: int) -> Any:
    return builder.add(address, I64(v * VECTOR))


def _tap_vectors(builder: Any, taps: Any, vectors: int, whole: bool) -> Iterator[tuple[Any, Any]]:
    """Each vector of both taps. If a step is a `whole` vector, the second tap is the first one's next vector."""
    second = None
    for v in range(vectors):
        first = second if whole and v else write.load(builder, _vector(builder, taps[0], v))
        second = write.load(builder, _vector(builder, taps[0], v + 1) if whole else _vector(builder, taps[1], v))
        yield first, second


def _add_terms(vectors: int, whole: bool, builder: Any, out: Any, add: Any, *terms: Any) -> None:
    sums = Sums(builder, [_vector(builder, out, v) for v in range(vectors)], add)
    for _, term, taps in _each_term(builder, *terms):
        weights = [write.broadcast(builder, builder.add(term, I64(place))) for place in (8, 12)]
        for v, pair in enumerate(_tap_vectors(builder, taps, vectors, whole)):
            for weight, x in zip(weights, pair, strict=True):
                sums.add(v, weight, x)
    sums.store()


def _correlate(vectors: int, whole: bool, builder: Any, d_out: Any, gradients: Any, *terms: Any) -> None:
    """Adds, to each term's pair of `gradients`, the dot products of its two taps with the vectors at `d_out`."""

    def lanes(a: Any, b: Any, picks: Any) -> Any:
        return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))

    held = [write.load(builder, _vector(builder, d_out, v)) for v in range(vectors)]
    for index, _, taps in _each_term(builder, *terms):
        chains = [[None, None], [None, None]]  # two for each tap, so that an FMA need not wait for the last
        for v, pair in enumerate(_tap_vectors(builder, taps, vectors, whole)):
            for chain, x in zip(chains, pair, strict=True):
                so_far = chain[v % 2]
                chain[v % 2] = write.math(builder, "fmuladd", x, held[v], so_far) if v > 1 else builder.fmul(x, held[v])
        dots = [builder.fadd(*chain) for chain in chains]
        # The two sums take alternate lanes, and are then halved together.
        total = builder.fadd(
            *(lanes(dots[0], dots[1], [half + i // 2 + i % 2 * 16 for i in range(16)]) for half in (0, 8))
        )
        for n in 8, 4, 2:
            total = builder.fadd(lanes(total, total, range(n)), lanes(total, total, range(n, 2 * n)))
        pair = builder.add(gradients, builder.mul(index, I64(8)))
        write.store(builder, pair, builder.fadd(write.load(builder, pair, total.type), total))


add_terms, correlate = (
    one_of({2 * n + whole: partial(build, n, whole) for n in (_LONG, _SHORT) for whole in (False, True)}, 8)
    for build in (_add_terms, _correlate)
)
"""The case is twice the number of vectors, plus one if a step is a whole vector."""


@internal
def _transpose(
    rows: Rows, first: int, count: int, samples: int, columns: int, pitch: int, back: bool, room: Any
) -> None:
    """Copies `count` rows of a tile, from row `first` on, to the starts of the columns, or `back`.

    Rows past the tensor's last step read as zeros, and are not written.
    """
    lists, scratch = room
    length = ((rows.width + 15) // 16 | 1) * VECTOR
    for start in range(0, count, 16):
        real = min(max(rows.steps * samples - first - start, 0), 16)
        for r in range(16):
            step, sample = divmod(first + start + r, samples)
            lists[0, r] = rows.address + step * rows.time_stride + sample * rows.sample_stride
            lists[1, r] = scratch + r * length
            if r >= real:
                clear_row(lists[1, r], rows.width)
        if not back:
            copy_rows(lists[1], lists[0], real, rows.width, rows.element, rows.width, np.bool_(False), np.int64(VECTOR))
        for k in range(0, rows.width, 8):
            for r in range(0, 16, 8):
                across, down = (
                    spaced(scratch + r * length + 4 * k, length),
                    spaced(columns + k * pitch + 4 * (start + r), pitch),
                )
                if back:
                    simd.transpose(across, down)
                else:
                    simd.transpose(down, across)
        if back:
            copy_rows(lists[0], lists[1], real, rows.width, rows.element, rows.width, np.bool_(False), np.int64(VECTOR))


def column_pitch(steps: int, samples: int) -> int:
    """The last vectors of a chunk read past its end."""
    return ((steps * samples + 15) // 16 + _LONG | 1) * VECTOR


def room_bytes(inputs: int, outputs: int, steps: int, samples: int) -> int:
    """For `run_tile`: the columns of `steps` steps of the inputs, the sums, and 16 rows of either."""
    return (inputs + 8) * column_pitch(steps, samples) + (outputs + 8) * _SUM_BYTES + 64 * (max(inputs, outputs) + 32)


@jit
def run_tile(
    inputs: Rows,
    outputs: Rows,
    samples: int,
    terms: np.ndarray,
    ends: np.ndarray,
    add: bool,
    gradients: np.ndarray,
    room: int,
    pitch: int,
) -> None:
    """Sets or adds to the outputs of a tile. If there are `gradients`, it reads the outputs and adds to those instead.

    The terms are sorted by a block of inputs whose columns fit the cache, and then by output. Those of block `b` and
    output `k` start at `ends[b * outputs.width + k]`.
    """
    mode = simd.swap_float_mode(simd.FLUSH_DENORMALS)
    sums = room + (inputs.width + 8) * pitch
    spare = np.empty((2, 16), np.int64), sums + (outputs.width + 8) * _SUM_BYTES
    first, total, forward = inputs.steps * 0, outputs.steps * samples, len(gradients) == 0
    _transpose(inputs, first, pitch // 4, samples, room, pitch, np.bool_(False), spare)
    while first < total:
        vectors = _LONG if total - first > 16 * (_LONG - _SHORT) else _SHORT
        case = 2 * vectors + (samples == 16)
        if add or not forward:
            _transpose(outputs, first, 16 * vectors, samples, sums, np.int64(_SUM_BYTES), np.bool_(False), spare)
        for block in range(0, len(ends) - 1, outputs.width):
            for k in range(outputs.width):
                out, top, bottom = sums + k * _SUM_BYTES, ends[block + k], ends[block + k + 1]
                where = np.int64(terms.ctypes.data), top, bottom, room + 4 * first, pitch, 4 * samples
                if forward:
                    add_terms(case, (out, np.int64(add or block > 0), *where))
                else:
                    correlate(case, (out, np.int64(gradients.ctypes.data), *where))
        if forward:
            _transpose(outputs, first, 16 * vectors, samples, sums, np.int64(_SUM_BYTES), np.bool_(True), spare)
        first += 16 * vectors
    simd.swap_float_mode(mode)
