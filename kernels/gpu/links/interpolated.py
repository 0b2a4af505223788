"""Links with learnable delays on the GPU. Their products are the sparse ones, with two taps for each connection."""

from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.passes import Pass, WeightGradient
from snn.kernels.gpu import correlate
from snn.kernels.gpu.by_cell import copy_by_cell
from snn.kernels.gpu.csr import csr_of_taps
from snn.kernels.gpu.links.sparse import GpuSparse


class GpuInterpolated(GpuSparse):
    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor:
        x, d_drive = (copy_by_cell(work, buffers, b) for b in (gradient.source.buffer, gradient.d_drive))
        connections = csr_of_taps(self.kind, self.kind.prepare(weight), by_target=True)
        d_early, d_late = correlate.tap_gradients(connections, x, gradient.source.shift, d_drive, steps)
        return self.kind.gradient_from_taps(weight, d_early, d_late)
