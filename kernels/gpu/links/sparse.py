"""Sparse links on the GPU, over a whole chunk. On a cycle, `sparse_loop.py` runs the same kernels window by window."""

from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.passes import LinkOperation, Pass, Product, WeightGradient
from snn.kernels.gpu import correlate, gather, push
from snn.kernels.gpu.by_cell import copy_by_cell
from snn.kernels.gpu.csr import csr_of, weighted
from snn.kernels.gpu.links.base import GpuLink
from snn.kernels.gpu.phases import is_pushed
from snn.kernels.links.base import Weight


def describe(work: Pass, product: Product) -> str:
    """How a product runs over a list of connections, in words."""
    if is_pushed(work, product):
        return "each spike's row, by fixed-point atomic adds"
    return f"a gather over CSR by {'source' if work.backward else 'target'}"


class GpuSparse(GpuLink):
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        return describe(work, operation) if isinstance(operation, Product) else "a sum over steps for each connection"

    def product(
        self, work: Pass, product: Product, weight: Weight, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        source, shift, out = product.source.buffer, product.source.shift, buffers[product.target]
        spikes = is_pushed(work, product)
        connections, weights = weighted(self.kind, weight, by_target=not (spikes or work.backward))
        if spikes:
            push.product(connections, weights, buffers[source], shift, out, product.add)
        else:
            values = copy_by_cell(work, buffers, source)
            gather.product(gather.Gathered(connections, weights, values, shift, out, product.add), work.backward)

    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor:
        x, d_drive = (copy_by_cell(work, buffers, b) for b in (gradient.source.buffer, gradient.d_drive))
        connections = csr_of(self.kind, x.device)
        return self.kind.unprepare(correlate.weight_gradient(connections, x, gradient.source.shift, d_drive, steps))
