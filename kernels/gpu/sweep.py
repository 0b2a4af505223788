"""Launches a stage's kernel: once for all steps where it can, otherwise once for each shortest delay."""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate

import torch
import triton
from torch import Tensor

from snn.kernels.cache import generated_module
from snn.kernels.gpu.emit import emit
from snn.kernels.gpu.launch import Kernel
from snn.kernels.gpu.tiling import tile
from snn.kernels.schedule import Buffer, Pass, Stage


@cache
def _kernel(text: str, warps: int, cooperative: bool) -> Kernel:
    return Kernel(generated_module(text).sweep, {}, num_warps=warps, num_stages=1, launch_cooperative_grid=cooperative)


class Sweep:
    def __init__(self, work: Pass, stage: Stage) -> None:
        self.tiling = tile(work, stage)
        self.source = emit(work, stage, self.tiling, work.binary)
        products = [product for update in stage.updates for product in update.products]
        self.polled = {product.source.buffer for product in products}
        self.delays = {work.delays[product.link] for product in products if product.link}
        # A cooperative launch promises that all programs run at once, so that they may wait for each other.
        self.kernel = _kernel(self.source.text, self.tiling.warps, bool(products))
        self._capacity: dict[torch.device, int] = {}

    def run(self, buffers: Mapping[Buffer, Tensor], steps: int, batch: int, device: torch.device) -> None:
        args = (*(buffers[buffer] for buffer in self.source.buffers), steps, batch)
        tiles, slices = triton.cdiv(batch, self.tiling.samples), sum(self.source.slices)
        if not self.delays:
            self.kernel(tiles * slices, *args, 0, steps, 0, 0, slices)
            return
        if device not in self._capacity:
            self._capacity[device] = self.kernel.capacity((*args, 0, 0, 0, 0, 0), device)
        if at_once := self._capacity[device] // slices:
            for first in range(0, tiles, at_once):
                self.kernel(min(at_once, tiles - first) * slices, *args, 0, steps, first, 0, slices)
            return
        # Too many programs for the chip. Each launch now reads only what earlier launches wrote.
        kernel, window = _kernel(self.source.text, self.tiling.warps, False), min(self.delays - {0})
        counts = self.source.slices if 0 in self.delays else (slices,)
        for begin in range(0, steps, window):
            for first, count in zip(accumulate(counts, initial=0), counts, strict=False):
                kernel(tiles * count, *args, begin, min(begin + window, steps), 0, first, count)
