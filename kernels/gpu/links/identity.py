"""The identity link on the GPU: one copy, which also converts a mask or spike edits to floats."""

from snn.kernels.fused.engine import Buffers, rows_of
from snn.kernels.fused.passes import LinkOperation, Pass, Product, View
from snn.kernels.gpu.links.base import GpuLink


class GpuIdentity(GpuLink):
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        return "a copy"

    def product(
        self, work: Pass, product: Product, weight: None, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        start, stop = window or (0, len(buffers[product.target]))
        x, y = (rows_of(work, buffers, view, start, stop) for view in (product.source, View(product.target)))
        if x.shape[-1] > y.shape[-1]:  # the transpose of a broadcast
            x = x.sum(-1, keepdim=True)
        (y.add_ if product.add else y.copy_)(x)
