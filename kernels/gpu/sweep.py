"""A sweep is the kernel that runs one stage over time. It is launched once, or once for each shortest delay."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from snn.kernels.cache import generated_module
from snn.kernels.fused.padding import ceil_div
from snn.kernels.fused.passes import Buffer, Pass, Product, Stage, windows
from snn.kernels.gpu.emit import emit
from snn.kernels.gpu.launch import Kernel, shared_bytes
from snn.kernels.gpu.links import fast_form
from snn.kernels.gpu.phases import phases_of
from snn.kernels.gpu.tiling import Scheme, tile


@cache
def _kernel(text: str, warps: int, cooperative: bool) -> Kernel:
    return Kernel(generated_module(text).sweep, {}, num_warps=warps, num_stages=1, launch_cooperative_grid=cooperative)


class Sweep:
    def __init__(self, work: Pass, stage: Stage, device: torch.device) -> None:
        self.stage, self.backward = stage, work.backward
        forms = [fast_form(product.link.kind) for product in stage.recurrent]
        self.tiling = tile(work, stage, shared_bytes(device), all(form and form.in_loop for form in forms))
        self.phases = phases_of(work, stage) if self.tiling.scheme is Scheme.SPARSE else None
        """If there are any, a `SparseLoop` launches the kernel, instead of `run`."""
        self.source = emit(work, stage, self.tiling, self.phases)
        # A cooperative launch promises that all programs run at once, so that they may wait for each other.
        self.kernel = _kernel(self.source.text, self.tiling.warps, bool(self.source.polled))

    def run(
        self,
        buffers: Mapping[Buffer, Tensor],
        steps: int,
        batch: int,
        multiply: Callable[[Product, tuple[int, int]], None],
    ) -> None:
        """`multiply(product, window)` does a product that the kernel leaves out, for a window of steps."""
        args: tuple[Tensor | int, ...] = (*(buffers[buffer] for buffer in self.source.buffers), steps, batch)
        tiles, slices = ceil_div(batch, self.tiling.samples), sum(self.source.slices)
        stepped = self.tiling.scheme is Scheme.STEPPED
        at_once = self.kernel.capacity((*args, 0, 0, 0, 0, 0)) // slices if self.source.polled else tiles
        if at_once and not stepped:
            for first in range(0, tiles, at_once):
                self.kernel(min(at_once, tiles - first) * slices, *args, 0, steps, first, 0, slices)
            return

        # Each launch now reads only what earlier launches wrote.
        kernel = _kernel(self.source.text, self.tiling.warps, False)
        groups = list(
            zip(self.stage.updates, accumulate(self.source.slices, initial=0), self.source.slices, strict=False)
        )
        for window in windows(steps, self.stage.shortest_delay, self.backward):
            begin, end = (steps - window[1], steps - window[0]) if self.backward else window  # in the pass's direction
            for update, first, count in groups:
                for product in update.products if stepped else ():
                    multiply(product, window)
                kernel(tiles * count, *args, begin, end, 0, first, count)
