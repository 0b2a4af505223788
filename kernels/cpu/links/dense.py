"""Dense weights on the CPU.

An event is a source that is not zero. While a product has few, it adds the weight row of each. With many, it is a
GEMM. Both add in ascending order of source, so the choice, which each call of a routine makes anew, changes no bit.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from snn.kernels.cpu import memory
from snn.kernels.cpu.links import cheap_transposes
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.links.packing import aligned_copy
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.products import Method
from snn.kernels.cpu.records import BOOLEANS, FLOATS
from snn.kernels.cpu.rows import copy_rows, find_events, sort_by_source
from snn.kernels.cpu.workspace import Lists, Needed, open_call, submit
from snn.kernels.fused.padding import LANES, padded

_DENSE_SHARE = 0.42  # with more nonzero sources than this, GEMM is faster than adding rows, if those are long
_FINDING = 3  # finding an event takes as long as adding this many vectors
_FEW_ROWS = 64  # a call this short reads its weights too little to repay an aligned copy of them
_PAGE = 4096


@register_jitable
def _most_events(rows: int, sources: int, cells: int) -> int:
    """Past this many, a product is a GEMM. One row has no weights to reuse, so it would gain nothing."""
    vectors = (cells + 15) // 16
    return sources if rows == 1 else int(rows * sources * _DENSE_SHARE * vectors / (vectors + _FINDING))


def _needs(rows: int, sources: int, cells: int) -> Needed:
    """The search for events overshoots its limit by up to a row, and a GEMM copies both of its operands."""
    room = 4 * (rows + 1) * (memory.odd_pitch(sources) + memory.odd_pitch(cells))
    return Needed(sources + 1, _most_events(rows, sources, cells) + 2 * sources + 64, room)


@inlined
def _has_few_events(call: Any, lists: Lists) -> bool:
    """If so, they are now listed, and the task is set up to add a row for each."""
    limit, task = _most_events(call.rows, call.sources, call.cells), lists.task[0]
    task.method, task.ends = Method.EVENTS, lists.ends.ctypes.data
    task.value = (call.element != BOOLEANS) * lists.value.ctypes.data
    return find_events(lists, lists.sources, call.rows, call.sources, call.element, limit)


@internal
def _pack(rows: Any, count: int, width: int, element: int, address: int, pitch: int, gap: int, spare: Any) -> None:
    """Copy scattered rows to floats at `address`: rows lie `pitch` bytes apart, and their vectors `gap` bytes."""
    for r in range(count):
        spare[r] = address + r * pitch
    copy_rows(spare, rows, count, width, element, width, np.bool_(False), gap)


@inlined
def _multiply(call: Any, lists: Lists, try_events: bool) -> None:
    task, count, sources, element = lists.task[0], call.rows, call.sources, call.element
    task.width, task.add, task.b = (call.cells + 15) // 16 * VECTOR, call.add, call.weight + 4 * call.first_cell
    if try_events and _has_few_events(call, lists):
        events, pitch = lists.ends[count - 1], call.weight_stride
        for e in range(np.uint64(events)):
            lists.terms[e] = lists.index[e] * pitch
        submit(call, lists, lists.targets, count, lists.terms.ctypes.data, events)
        return
    task.method = Method.GEMM
    task.depth, task.a_step, task.b_row, task.b_strip = sources, 4, call.weight_stride, VECTOR
    if element != FLOATS:
        pitch = ((sources + 15) // 16 | 1) * VECTOR
        _pack(lists.sources, count, sources, element, lists.room, pitch, np.int64(VECTOR), lists.spare)
    left = lists.sources if element == FLOATS else lists.spare
    submit(call, lists, lists.targets, count, left.ctypes.data, count * sources)


def _product(address: int) -> None:
    call, lists = open_call(address)
    _multiply(call, lists, np.bool_(True))


def _transpose(address: int) -> None:
    """Gradients are seldom zero, so looking for events is worth it only for a single row."""
    call, lists = open_call(address)
    _multiply(call, lists, call.rows == 1)


def _weight_gradient(address: int) -> None:
    """Each event adds its row of the drive's gradient to its source's row of the weight's gradient."""
    call, lists = open_call(address)
    task, count, sources, pitch = lists.task[0], call.rows, call.sources, call.weight_stride
    task.width, task.add = (call.cells + 15) // 16 * VECTOR, call.add
    if _has_few_events(call, lists):
        events, written, ends = lists.ends[count - 1], 0, lists.spare
        sort_by_source(lists, count, sources, call.element)
        task.b, task.value = 0, (call.element != BOOLEANS) * lists.sorted_value.ctypes.data
        for k in range(sources):  # a source without events is left out, unless its row has yet to be zeroed
            lists.targets[written], lists.ends[written] = call.weight + k * pitch, ends[k]
            written += ends[k] > (ends[k - 1] if k else 0) or not call.add
        submit(call, lists, lists.targets, written, lists.terms.ctypes.data, events)
        return
    # Both operands are read down a strip of columns, so each strip is made contiguous.
    strip, row = (count | 1) * VECTOR, np.int64(VECTOR)
    task.method = Method.GEMM
    task.depth, task.a_step, task.b_row, task.b_strip = count, row, row, strip
    task.b = lists.room + (sources + 15) // 16 * strip
    _pack(lists.sources, count, sources, call.element, lists.room, row, strip, lists.spare)
    _pack(lists.targets, count, task.width // 4, np.int64(FLOATS), task.b, row, strip, lists.spare)
    for k in range(sources):
        lists.targets[k], lists.sources[k] = call.weight + k * pitch, lists.room + k // 16 * strip + k % 16 * 4
    submit(call, lists, lists.targets, sources, lists.sources.ctypes.data, count * sources)


PRODUCT = Routine("a weight row for each event, or GEMM if there are many", _product, _needs, splits=True)
TRANSPOSE = Routine("GEMM", _transpose, _needs)
WEIGHT_GRADIENT = Routine("a gradient row for each event, or GEMM if there are many", _weight_gradient, _needs)


class CpuDense(CpuLink):
    def product(self) -> Routine:
        return PRODUCT

    def transpose(self, rows: int) -> Routine:
        return TRANSPOSE

    def cheaper_transpose(self, routine: Routine, gated: bool, bfloat16: bool) -> Routine:
        return (routine is TRANSPOSE and cheap_transposes.choose(self.cells, gated, bfloat16)) or routine

    def weight_gradient(self) -> Routine:
        return WEIGHT_GRADIENT

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        if routine.gated or routine.bfloat16:
            return cheap_transposes.packed_weight(routine, weight)
        if routine is PRODUCT and _can_read_in_place(weight, rows):
            return weight
        return aligned_copy(weight, transposed=routine is TRANSPOSE)

    def gradient_sums(self, slices: int) -> Tensor:
        return memory.empty(slices, self.sources, padded(self.cells))

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        return super().gradient(sums[:, :, : self.cells], weight)


def _can_read_in_place(weight: Tensor, rows: int) -> bool:
    """Whether a weight is safe to read where it is, and would gain too little from an aligned copy."""
    end = weight.data_ptr() + weight.nbytes
    past = end + 4 * (-weight.shape[1] % LANES)  # the last vector reaches here, which cannot fault within a page
    safe = weight.is_contiguous() and (end - 1) // _PAGE == (past - 1) // _PAGE
    aligned = weight.shape[1] % LANES == 0 and weight.nbytes <= 1 << 15
    return safe and (aligned or rows <= _FEW_ROWS)
