"""A dense matrix in which only some connections exist."""

import torch
from torch import Tensor

from snn.kernels.links.dense import Dense


class Masked(Dense):
    """Weights where the (sources, cells) boolean `mask` is false count as zero, and get no gradient."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask.to("cpu", torch.bool, copy=True)
        self._copies = {self.mask.device: self.mask}

    def masked(self, matrix: Tensor) -> Tensor:
        """`matrix`, with zeros for the connections that do not exist."""
        if matrix.device not in self._copies:
            with torch.inference_mode(False):
                self._copies[matrix.device] = self.mask.to(matrix.device)
        return torch.where(self._copies[matrix.device], matrix, 0.0)

    def prepare(self, weight: Tensor) -> Tensor:
        return self.masked(weight)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        return self.masked(super().weight_gradient(x, d_drive, weight))
