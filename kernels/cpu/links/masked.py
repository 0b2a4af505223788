"""Masked weights on the CPU: the dense routines on a copy with zeros, or, if few connections exist, routines over CSR.

CSR (compressed sparse rows) lists where each source's connections end, then their cells, then their weights.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu import simd
from snn.kernels.cpu.links.base import Routine
from snn.kernels.cpu.links.dense import PRODUCT, TRANSPOSE, CpuDense, aligned_copy
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.memory import odd_pitch
from snn.kernels.cpu.records import BOOLEANS
from snn.kernels.cpu.rows import find_events
from snn.kernels.cpu.tiles import AHEAD_EVENTS
from snn.kernels.cpu.transposes import COLUMN_BYTES, COLUMN_ROWS, rows_to_columns
from snn.kernels.cpu.workspace import Needed, open_call, submit
from snn.kernels.links import Masked

_FEW = 1 / 16  # with a smaller share of connections, adding weights one by one beats adding whole rows
_CONNECTION = 100  # multiply-adds of a GEMM that take as long as one connection of the CSR transpose
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")
_SLACK = torch.zeros(AHEAD_EVENTS, dtype=torch.int64, device="cpu").view(torch.int32)  # what a prefetch reads


def _csr_product(address: int) -> None:
    """Each event adds its source's connections to their cells. The indices are int32, and the ends follow a zero."""
    call, lists = open_call(address)
    columns = call.weight + 4 * (call.sources + 1)
    weights = columns + 4 * simd.read_int(columns - 4)
    for r in range(call.rows):
        target, lists.spare[0] = lists.targets[r], lists.sources[r]
        find_events(lists, lists.spare, np.int64(1), call.sources, call.element, call.sources)
        for j in range(0, 0 if call.add else 4 * call.cells, VECTOR):
            simd.store(target + j, simd.splat(0.0))
        for e in range(lists.ends[0]):
            value, row = np.float32(1) if call.element == BOOLEANS else lists.value[e], call.weight + 4 * lists.index[e]
            for s in range(simd.read_int(row), simd.read_int(row + 4)):
                out = target + 4 * simd.read_int(columns + 4 * s)
                simd.write_float(out, simd.fma_float(value, simd.read_float(weights + 4 * s), simd.read_float(out)))


def _csr_transpose(address: int) -> None:
    """The rows are transposed, so that one cell's gradients in many rows form a vector, which each connection adds.

    That is the sum of events in `products.py`. The indices are int64, and a cell is its column's offset in bytes.
    """
    call, lists = open_call(address)
    task, connections = lists.task[0], simd.read_word(call.weight + 8 * call.cells - 8)
    terms, sums = call.weight + 8 * call.cells, lists.room + (call.sources + 7) // 8 * 8 * COLUMN_BYTES
    task.depth, task.add, task.ends, task.b, task.value = 0, call.add, call.weight, lists.room, terms + 8 * connections
    for k in range(call.cells):
        lists.spare[k] = sums + k * COLUMN_BYTES
    for first in range(0, call.rows, COLUMN_ROWS):
        end = min(first + COLUMN_ROWS, call.rows)
        task.width = (end - first + 15) // 16 * VECTOR
        rows_to_columns(lists.sources, first, end, call.sources, lists.room, np.bool_(False))
        if call.add:
            rows_to_columns(lists.targets, first, end, call.cells, sums, np.bool_(False))
        submit(call, lists, lists.spare, call.cells, terms, connections)
        rows_to_columns(lists.targets, first, end, call.cells, sums, np.bool_(True))


CSR_PRODUCT = Routine(
    "the connections of each event, from CSR", _csr_product, lambda rows, sources, cells: Needed(1, 2 * sources + 64)
)
CSR_TRANSPOSE = Routine(
    "each connection once for many rows, from CSR",
    _csr_transpose,
    lambda rows, sources, cells: Needed(cells, 0, COLUMN_BYTES * (odd_pitch(sources) + odd_pitch(cells))),
)


class CpuMasked(CpuDense):
    def __init__(self, kind: Masked, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._density = int(np.count_nonzero(kind.mask.numpy())) / kind.mask.numel()
        self._indices: dict[Routine, Tensor] = {}

    def product(self) -> Routine:
        return CSR_PRODUCT if self._density < _FEW else PRODUCT

    def transpose(self, rows: int) -> Routine:
        return CSR_TRANSPOSE if self._density * _CONNECTION < min(max(rows, 3), COLUMN_ROWS) else TRANSPOSE

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        if routine is PRODUCT:
            return self._clear_(aligned_copy(weight, transposed=False))
        if routine is TRANSPOSE:
            return self._clear_(aligned_copy(weight, transposed=True).T).T
        if routine not in self._indices:
            ends, cells = self.kind.mask.numpy().sum(1).cumsum(), self._present.numpy() % self.cells
            parts = ([0], ends, cells) if routine is CSR_PRODUCT else (ends, cells * COLUMN_BYTES)
            indices = np.concatenate(parts, dtype=np.int32 if routine is CSR_PRODUCT else np.int64)
            self._indices[routine] = _lasting(indices.view(np.int32))
        values = weight.flatten().index_select(0, self._present)  # several times as fast as `take`
        return torch.cat([self._indices[routine], values.view(torch.int32), _SLACK])

    def gradient(self, sums: Tensor) -> Tensor:
        return self._clear_(super().gradient(sums))

    @cached_property
    def _present(self) -> Tensor:
        """The places of the connections in the flattened matrix."""
        return _lasting(np.flatnonzero(self.kind.mask.numpy()))

    @cached_property
    def _absent(self) -> tuple[Tensor, ...]:
        return tuple(map(_lasting, np.nonzero(~self.kind.mask.numpy())))

    def _clear_(self, matrix: Tensor) -> Tensor:
        """Zeroes the absent entries, one by one if they are few, as on the diagonal of a recurrent weight."""
        if self._density > 1 - _FEW:
            return matrix.index_put_(self._absent, _ZERO)
        return torch.where(self.kind.mask, matrix, _ZERO, out=matrix)


def _lasting(array: Any) -> Tensor:
    """A tensor that later calls can use, even if this one runs in inference mode."""
    with torch.inference_mode(False):
        return torch.from_numpy(array)
