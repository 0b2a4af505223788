"""Poisson links on the GPU: one kernel hashes each cell's draw and looks up its count, as `Poisson.counts` does."""

from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.engine import Buffers, rows_of
from snn.kernels.fused.padding import ceil_div, power_of_two
from snn.kernels.fused.passes import LinkOperation, Pass, Product, View, WeightGradient
from snn.kernels.gpu.launch import Kernel
from snn.kernels.gpu.links.base import GpuLink
from snn.kernels.links.poisson import GOLDEN, MIX_1, MIX_2, Poisson

_GOLDEN, _MIX_1, _MIX_2 = map(tl.constexpr, (GOLDEN, MIX_1, MIX_2))
_words: WeakKeyDictionary[Poisson, dict[torch.device, Tensor]] = WeakKeyDictionary()


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full((), _MIX_1, tl.uint32)
    x = (x ^ x >> 13) * tl.full((), _MIX_2, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _draw(
    keys: tl.tensor,
    words: tl.tensor,
    loose_weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    least: tl.tensor,
    thresholds: tl.tensor,
    ADD: tl.constexpr,
    HALVINGS: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """`words` are the two of the salt, then the thresholds, which a binary search counts in so many HALVINGS."""
    keys, words = keys.to(tl.pointer_type(tl.uint32)), words.to(tl.pointer_type(tl.uint32))
    across = (cells + CELLS - 1) // CELLS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cell = tl.program_id(0) % across * CELLS + tl.arange(0, CELLS)[None, :]
    low = tl.load(keys + 2 * row, row < rows, 0) ^ tl.load(words)
    high = tl.load(keys + 2 * row + 1, row < rows, 0) ^ tl.load(words + 1)
    draw = _mix(_mix(low + cell.to(tl.uint32) * tl.full((), _GOLDEN, tl.uint32)) ^ high)
    count = tl.zeros((ROWS, CELLS), tl.int32)
    for i in tl.static_range(HALVINGS):
        more = count + (1 << HALVINGS - 1 - i)
        count = tl.where((more <= thresholds) & (draw >= tl.load(words + 1 + more, more <= thresholds, 0)), more, count)
    drive = (least + count).to(tl.float32) * tl.load(loose_weight + cell, cell < cells, 0)
    at, inside = out + row * ((cells + 15) // 16 * 16) + cell, (row < rows) & (cell < cells)
    if ADD:
        drive += tl.load(at, inside, 0)
    tl.store(at, drive, inside)


@cache
def _kernel(add: bool, halvings: int, cells: int) -> Kernel:
    return Kernel(_draw, {"ADD": add, "HALVINGS": halvings, "ROWS": 1024 // cells, "CELLS": cells}, num_warps=4)


class GpuPoisson(GpuLink):
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        if isinstance(operation, WeightGradient):
            return "the same counts, drawn again"
        return "zeros" if work.backward else "counts from a hash and a table, in one kernel"

    def product(
        self, work: Pass, product: Product, weight: Tensor, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        start, stop = window or (0, len(buffers[product.target]))
        out = buffers[product.target][start:stop]
        if not work.backward:
            self._draw(rows_of(work, buffers, product.source, start, stop), weight.contiguous(), out, product.add)
        elif not product.add:
            out.zero_()

    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor:
        d_drive = rows_of(work, buffers, View(gradient.d_drive), 0, steps)
        counts, cells = torch.empty_like(buffers[gradient.d_drive][:steps]), d_drive.shape[2]
        self._draw(rows_of(work, buffers, gradient.source, 0, steps), counts.new_ones(cells), counts, False)
        return counts[..., :cells].mul_(d_drive).sum((0, 1))

    def _draw(self, keys: Tensor, weight: Tensor, out: Tensor, add: bool) -> None:
        """Writes `weight * counts` to contiguous, padded rows."""
        kind, known = self.kind, _words.setdefault(self.kind, {})
        if out.device not in known:
            words = np.concatenate([np.array(kind.salt, np.uint32), kind.thresholds])
            known.setdefault(out.device, torch.tensor(words.view(np.int32), device=out.device))
        rows, cells, thresholds = keys.shape[0] * keys.shape[1], len(weight), len(kind.thresholds)
        kernel = _kernel(add, thresholds.bit_length(), min(power_of_two(max(cells, 32)), 256))
        programs = ceil_div(rows, kernel.constants["ROWS"]) * ceil_div(cells, kernel.constants["CELLS"])
        packed = keys.new_empty(keys.shape, dtype=torch.uint8).copy_(keys)
        kernel(programs, packed, known[out.device], weight, out, rows, cells, kind.least, thresholds)
