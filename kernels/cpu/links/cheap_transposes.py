"""Transposes of a dense weight that do less than a float32 GEMM.

Behind a gate, only the entries whose gate is open are computed, as dot products, unless so many are open that the GEMM
is faster. The two add in different orders, so the last bits of a gradient depend on the samples beside it.

Under autocast, the weight and the drive's gradient are rounded to bfloat16, and their products are summed in float32.
Two such values fill the place of one float, so both kinds of operand are laid out alike, in *words* of 4 bytes.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from numba.extending import register_jitable
from torch import Tensor

from snn.kernels.cpu import dots, memory, sharing, simd
from snn.kernels.cpu.image_tiles import load_first
from snn.kernels.cpu.links.base import Routine
from snn.kernels.cpu.links.packing import copy_transposed
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal, with_arrays
from snn.kernels.cpu.processor import HAS_BFLOAT16
from snn.kernels.cpu.products import Method
from snn.kernels.cpu.rows import clear_row
from snn.kernels.cpu.workspace import Lists, Needed, open_call, submit
from snn.kernels.fused.padding import LANES, padded

_UNIT, _PANEL = dots.LENGTHS[0], dots.LENGTHS[-1]
_ROWS = 36  # so many rows of a panel stay in the L1 cache
_GEMM_ROWS = 120  # so many rows are rounded to bfloat16 at a time
_SHORTEST_GATED = 128  # words. A shorter sum gains less than its gate costs
_SHORTEST_ROUNDED = 32  # cells. A shorter sum gains less than the rounding costs
# One panel of a dot product has a cost for each vector, and a fixed cost, both in multiply-adds of the GEMM.
# A dot product needs a load for each multiply-add, so it wins only until a little over half of the gates are open.
_VECTOR_COST, _PANEL_COST = 1.5, 2
_FEWEST_ROWS = 3  # with fewer, a GEMM waits for its weights, and is no faster


@register_jitable
def _panels(words: int) -> tuple[int, int]:
    """How many panels a row is cut into, and the vectors in each."""
    count = (words + _PANEL * LANES - 1) // (_PANEL * LANES)
    unit = count * _UNIT * LANES
    return count, (words + unit - 1) // unit * _UNIT


def _needs(rows: int, sources: int, cells: int) -> Needed:
    """The room holds the lists of `dots.Dots`, then copies of rows."""
    count, vectors = _panels(sources)
    return Needed(0, 0, 16 * (padded(cells) + LANES) + min(rows, _GEMM_ROWS) * (count * vectors + 1) * VECTOR)


@inlined
def _floats(row: int, vector: int, sources: int, pairs: bool) -> Any:
    return load_first(row + vector * VECTOR, sources - vector * LANES)


@inlined
def _floats_or_pairs(row: int, vector: int, sources: int, pairs: bool) -> Any:
    if pairs:
        return simd.round_to_pairs(
            _floats(row, 2 * vector, sources, pairs), _floats(row, 2 * vector + 1, sources, pairs)
        )
    return _floats(row, vector, sources, pairs)


_words = _floats_or_pairs if HAS_BFLOAT16 else _floats
"""One vector of a row's words, with zeros past its end."""


@internal
def _gemm(call: Any, lists: Lists, top: int, count: int, words: int, room: int, pairs: bool) -> None:
    """Does `count` rows from `top` in full. For bfloat16 `pairs`, it first makes rounded copies of them in `room`."""
    task, vectors = lists.task[0], (words + LANES - 1) // LANES
    for r in range(top, top + count if pairs else top):
        copy = room + (r - top) * (vectors | 1) * VECTOR
        for v in range(vectors):
            simd.store(copy + v * VECTOR, _words(lists.sources[r], v, call.sources, pairs))
        lists.sources[r] = copy
    task.method = Method.BFLOAT16_GEMM.value if pairs else Method.GEMM.value
    task.width, task.add, task.b = (call.cells + LANES - 1) // LANES * VECTOR, call.add, call.weight
    task.depth, task.a_step, task.b_row, task.b_strip = words, 4, call.weight_stride, VECTOR
    submit(call, lists, lists.targets[top:], count, lists.sources.ctypes.data + 8 * top, count * words)


@with_arrays
def _dots(call: Any, lists: Lists, top: int, count: int, words: int, room: int, pairs: bool) -> bool:
    """Computes these rows' open entries. If a GEMM would be faster, it writes none of them and returns false."""
    address, (panels, vectors) = lists.task.ctypes.data, _panels(words)
    task = carray(simd.pointer(address), 1, dots.DOTS)[0]
    task.rows, task.chosen, task.columns = count, lists.room, (lists.room + room) // 2
    entries = dots.choose(task, lists.spare.ctypes.data + 8 * top, call.cells)
    cost = (entries + task.listed) * panels * int(vectors * _VECTOR_COST + _PANEL_COST)
    if cost > max(count, _FEWEST_ROWS) * words * ((call.cells + LANES - 1) // LANES):
        return False
    for r in range(count):
        row = lists.sources[top + r]
        if not call.add:
            clear_row(lists.targets[top + r], call.cells)
        for panel in range(panels):
            copy = room + (panel * count + r) * vectors * VECTOR
            for v in range(vectors):
                simd.store(copy + v * VECTOR, _words(row, panel * vectors + v, call.sources, pairs))
    task.method, task.targets, task.a = Method.DOTS, lists.targets.ctypes.data + 8 * top, room
    task.panels, task.length, task.pairs = panels, vectors * VECTOR, pairs
    task.b, task.b_panel = call.weight + words * call.weight_stride, call.cells * task.length
    sharing.multiply(lists.job, call.offer, address, cost * VECTOR, task.listed)
    return True


@with_arrays
def _transpose(address: int, gated: bool, pairs: bool) -> None:
    """Cuts the rows into nearly equal parts, and chooses dot products or the GEMM for each."""
    call, lists = open_call(address)
    words = (call.sources + 1) // 2 if pairs else call.sources
    room = lists.room + 16 * ((call.cells + LANES - 1) // LANES + 1) * LANES  # past the two lists, as in `_needs`
    most = _ROWS if gated else _GEMM_ROWS
    parts = (call.rows + most - 1) // most
    for part in range(parts):
        top = call.rows * part // parts
        count = call.rows * (part + 1) // parts - top
        if not (gated and _dots(call, lists, top, count, words, room, pairs)):
            _gemm(call, lists, top, count, words, room, pairs)


def _gated(address: int) -> None:
    _transpose(address, np.bool_(True), np.bool_(False))


def _rounded(address: int) -> None:
    _transpose(address, np.bool_(False), np.bool_(True))


def _gated_and_rounded(address: int) -> None:
    _transpose(address, np.bool_(True), np.bool_(True))


_GATED = "a dot product for each cell whose surrogate derivative is not zero, or GEMM if there are many"
_ROUTINES = {
    (routine.gated, routine.bfloat16): routine
    for routine in (
        Routine(_GATED, _gated, _needs, gated=True),
        Routine("GEMM, in bfloat16", _rounded, _needs, bfloat16=True),
        Routine(f"{_GATED}, in bfloat16", _gated_and_rounded, _needs, gated=True, bfloat16=True),
    )
}


def choose(cells: int, gated: bool, bfloat16: bool) -> Routine | None:
    """The routine for a link to so many cells, if one would gain."""
    bfloat16 = bfloat16 and HAS_BFLOAT16 and cells >= _SHORTEST_ROUNDED
    return _ROUTINES.get((gated and cells >= _SHORTEST_GATED * (1 + bfloat16), bfloat16))


def packed_weight(routine: Routine, weight: Tensor) -> Tensor:
    """The transpose of the weight's words, for the GEMM. With a gate, their panels follow it in the same memory."""
    sources, cells = weight.shape
    if routine.bfloat16:
        halves = torch.empty(sources, cells + cells % 2, dtype=torch.bfloat16, device="cpu")
        halves[:, cells:].zero_()
        halves[:, :cells].copy_(weight)
        weight = halves.view(torch.float32)
    words, pitch = weight.shape[1], memory.odd_pitch(sources)
    count, vectors = _panels(words) if routine.gated else (0, 0)
    length = vectors * LANES
    whole = memory.empty(words * pitch + count * sources * length)
    for i, panel in enumerate(whole[words * pitch :].view(count, sources, length)):
        part = weight[:, i * length : (i + 1) * length]
        panel[:, : part.shape[1]].copy_(part)
        panel[:, part.shape[1] :].zero_()
    return copy_transposed(whole[: words * pitch].view(words, pitch)[:, :sources], weight)
