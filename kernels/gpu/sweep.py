"""Launches a stage's kernel: once for all steps where it can, otherwise once for each shortest delay."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from snn.kernels.cache import generated_module
from snn.kernels.gpu.emit import emit
from snn.kernels.gpu.launch import Kernel, ceil_div, shared_bytes
from snn.kernels.gpu.tiling import Scheme, tile
from snn.kernels.schedule import Buffer, Pass, Product, Stage


@cache
def _kernel(text: str, warps: int, cooperative: bool) -> Kernel:
    return Kernel(generated_module(text).sweep, {}, num_warps=warps, num_stages=1, launch_cooperative_grid=cooperative)


class Sweep:
    def __init__(self, work: Pass, stage: Stage, device: torch.device) -> None:
        self.stage, self.backward = stage, work.backward
        self.tiling = tile(work, stage, shared_bytes(device))
        self.source = emit(work, stage, self.tiling)
        self.delays = {work.links[p.link].delay for update in stage.updates for p in update.products if p.link}
        # A cooperative launch promises that all programs run at once, so that they may wait for each other.
        self.kernel = _kernel(self.source.text, self.tiling.warps, bool(self.source.polled))

    def run(
        self, buffers: Mapping[Buffer, Tensor], steps: int, batch: int, multiply: Callable[[Product, int, int], None]
    ) -> None:
        """`multiply(product, start, stop)` does a product that the kernel leaves out, for those steps."""
        args: tuple[Tensor | int, ...] = (*(buffers[buffer] for buffer in self.source.buffers), steps, batch)
        tiles, slices = ceil_div(batch, self.tiling.samples), sum(self.source.slices)
        stepped = self.tiling.scheme is Scheme.STEPPED
        at_once = self.kernel.capacity((*args, 0, 0, 0, 0, 0)) // slices if self.source.polled else tiles
        if at_once and not stepped:
            for first in range(0, tiles, at_once):
                self.kernel(min(at_once, tiles - first) * slices, *args, 0, steps, first, 0, slices)
            return

        # Each launch now reads only what earlier launches wrote.
        kernel, window = _kernel(self.source.text, self.tiling.warps, False), min(self.delays - {0})
        groups = list(
            zip(self.stage.updates, accumulate(self.source.slices, initial=0), self.source.slices, strict=False)
        )
        for begin in range(0, steps, window):
            end = min(begin + window, steps)
            for update, first, count in groups:
                for product in update.products if stepped else ():
                    multiply(product, *((steps - end, steps - begin) if self.backward else (begin, end)))
                kernel(tiles * count, *args, begin, end, 0, first, count)
