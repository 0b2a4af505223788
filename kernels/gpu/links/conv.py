"""Convolution on the GPU: cuDNN over a whole chunk, whose result becomes the buffer instead of being copied to it."""

from torch import Tensor

from snn.kernels.fused.engine import Buffers, rows_of
from snn.kernels.fused.passes import LinkOperation, Pass, Product, View
from snn.kernels.gpu.links.base import GpuLink


class GpuConv2d(GpuLink):
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        return "PyTorch's convolution"

    def product(
        self, work: Pass, product: Product, weight: Tensor, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        start, stop = window or (0, len(buffers[product.target]))
        x, out = (rows_of(work, buffers, view, start, stop) for view in (product.source, View(product.target)))
        method = self.kind.transpose if work.backward else self.kind.product
        result = method(x.float().flatten(0, 1), weight).unflatten(0, out.shape[:2])
        if product.add:
            out.add_(result)
        elif window is None and product.target in work.scratch and result.shape == buffers[product.target].shape:
            buffers[product.target] = result.contiguous()
        else:
            out.copy_(result)
