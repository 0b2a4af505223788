"""Learnable delays on the CPU.

Between stages, a link is a shifted multiply-add for each connection, over the whole chunk (`shifts.py`). On a cycle it
runs as a sparse link with two connections for each of its own, whose delays are worked out at each call.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu import memory, shifts
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.links.sparse import CpuSparse, Structure
from snn.kernels.cpu.records import BOOLEANS
from snn.kernels.cpu.threads import parallel_map, thread_shares
from snn.kernels.fused.padding import LANES, ceil_div
from snn.kernels.links import Interpolated, Sparse
from snn.kernels.links.interpolated import Taps
from snn.kernels.links.sparse import delay_type

_TERMS_A_BLOCK = 16  # for each output: enough to repay loading its sums, few enough that their inputs stay in L1
_WORTH_A_THREAD = 1 << 21  # multiply-adds


class _Order(NamedTuple):
    """The connections as `shifts.run_tile` visits them in one direction."""

    connections: np.ndarray
    inputs: np.ndarray
    ends: np.ndarray


class CpuInterpolated(CpuLink):
    kind: Interpolated

    def __init__(self, kind: Interpolated, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._orders: dict[bool, _Order] = {}

    def on_chunks(self, recurrent: bool) -> str | None:
        return None if recurrent else "two shifted multiply-adds a connection, with steps and samples as the vector"

    def chunk_product(self, x: Tensor, weight: Taps, out: Tensor, backward: bool, add: bool) -> None:
        self._run(x, out, weight, backward, add=add)

    def chunk_gradient(self, x: Tensor, d_drive: Tensor, prepared: Taps, weight: Tensor) -> Tensor:
        pairs = np.empty((self.kind.connections.count, 2), np.float32)
        pairs[self._order(False).connections] = self._run(x, d_drive, prepared, False, gradient=True)
        d_late, d_early = torch.from_numpy(pairs).unbind(1)
        return self.kind.gradient_from_taps(weight, d_early, d_late)

    def _order(self, backward: bool) -> _Order:
        if backward not in self._orders:
            csr = self.kind.connections
            sides = (np.repeat(np.arange(self.sources), np.diff(csr.starts)), self.sources), (csr.targets, self.cells)
            (inputs, width), (outputs, count) = sides[::-1] if backward else sides
            block = ceil_div(_TERMS_A_BLOCK * width * count, max(csr.count, 1))
            lists = inputs.astype(np.int64) // block * count + outputs
            order = np.lexsort((inputs, lists))
            ends = np.searchsorted(lists[order], np.arange(ceil_div(width, block) * count + 1))
            self._orders[backward] = _Order(order, inputs[order].astype(np.int32), ends)
        return self._orders[backward]

    def _run(
        self, x: Tensor, out: Tensor, taps: Taps, backward: bool, *, add: bool = False, gradient: bool = False
    ) -> np.ndarray:
        """Does `shifts.run_tile` for every tile. Returns the gradients of each term's two weights, if wanted."""
        order, (length, batch, width) = self._order(backward), x.shape
        steps, early, late = (part.detach().numpy()[order.connections] for part in taps)
        terms = np.empty(len(steps), shifts.TERM)
        terms["input"] = order.inputs
        # Forward, a longer delay reads an earlier step.
        parts = (steps, early, late) if backward else (self.kind.spread - 1 - steps, late, early)
        terms["shift"], terms["first"], terms["second"] = parts

        def run_share(share: tuple[int, int]) -> np.ndarray:
            gradients, most = np.zeros((len(terms) * gradient, 2), np.float32), min(share[1] - share[0], LANES)
            room = memory.empty(shifts.room_bytes(width, out.shape[2], length, most), dtype=torch.uint8)
            for first in range(*share, most) if len(terms) or not gradient else ():
                samples = min(most, share[1] - first)
                tile, pitch = (_rows(x, first), _rows(out, first)), shifts.column_pitch(length, samples)
                shifts.run_tile(*tile, samples, terms, order.ends, add, gradients, room.data_ptr(), pitch)
            return gradients

        shares = thread_shares(batch, 1 + len(out) * batch * len(terms) // _WORTH_A_THREAD)
        return np.sum(parallel_map(run_share, shares), 0)

    @cached_property
    def _sparse(self) -> CpuSparse:
        """Each connection twice, for its early and its late tap. Its own delays only give it the right spread."""
        csr, spread = self.kind.connections, self.kind.spread
        delays = np.full(2 * csr.count, spread, delay_type(spread))
        doubled = Sparse(2 * csr.starts, np.repeat(csr.targets, 2), self.cells, delays)
        return CpuSparse(doubled, self.sources, self.cells)

    def product(self) -> Routine:
        return self._sparse.product()

    def transpose(self, rows: int) -> Routine:
        return self._sparse.transpose(rows)

    def weight_gradient(self) -> Routine:
        return self._sparse.weight_gradient()

    def structure(self, strips: int, weight: Tensor) -> Tensor:
        """The sparse link's record, then this call's delays, which it is made to point to."""
        record, steps = self._sparse.structure(strips, weight), self.kind.prepare(weight).steps.numpy()
        delays = (steps[:, None] + (0, 1)).astype(delay_type(self.kind.spread))
        both = torch.from_numpy(np.concatenate([record.numpy().view(np.uint8), delays.ravel().view(np.uint8)]))
        words = both.numpy()[: record.nbytes].view(np.int64)
        words[Structure._fields.index("delays")] = both.data_ptr() + record.nbytes
        return both

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        return torch.stack(self.kind.prepare(weight)[1:], 1).flatten()

    def gradient_sums(self, slices: int) -> Tensor:
        return self._sparse.gradient_sums(slices)

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        return self.kind.gradient_from_taps(weight, *self._sparse.gradient(sums, weight).view(-1, 2).unbind(1))


def _rows(x: Tensor, sample: int) -> shifts.Rows:
    """A (steps, batch, width) tensor, from one sample on."""
    time_stride, sample_stride = (x.itemsize * stride for stride in x.stride()[:2])
    element = BOOLEANS if x.dtype == torch.bool else x.itemsize
    return shifts.Rows(x.data_ptr() + sample * sample_stride, time_stride, sample_stride, element, len(x), x.shape[2])
