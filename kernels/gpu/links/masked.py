"""Masked weights on the GPU: the dense products, on a prepared weight that has zeros for the absent connections."""

from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.passes import Pass, WeightGradient
from snn.kernels.gpu.links.dense import GpuDense


class GpuMasked(GpuDense):
    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor:
        return self.kind.masked(super().weight_gradient(work, gradient, weight, buffers, steps))
