"""Which connections of a link exist, in the forms that make the absent ones cheap."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_FEW = 1 / 16
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


class Connectivity:
    """A (sources, cells) boolean mask that never changes. Absent weights count as zero, and get no gradient."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask.to("cpu", torch.bool, copy=True)
        self.density = int(self.mask.count_nonzero()) / self.mask.numel()
        self._absent = (~self.mask).nonzero(as_tuple=True) if self.density > 1 - _FEW else ()
        self._masks: dict[torch.device, Tensor] = {}

    @property
    def sparse(self) -> bool:
        """Whether adding weights one by one beats adding whole rows."""
        return self.density < _FEW

    def masked(self, weight: Tensor) -> Tensor:
        if weight.device not in self._masks:
            with torch.inference_mode(False):
                self._masks[weight.device] = self.mask.to(weight.device, copy=True)
        return torch.where(self._masks[weight.device], weight, 0.0)

    def clear_(self, weight: Tensor) -> Tensor:
        """Zero the absent entries of a CPU matrix."""
        if self.density > 1 - _FEW:  # such as all but the diagonal
            return weight.index_put_(self._absent, _ZERO)
        return torch.where(self.mask, weight, _ZERO, out=weight)

    @cached_property
    def places(self) -> Tensor:
        """Of the connections, in a contiguous matrix."""
        with torch.inference_mode(False):
            return torch.from_numpy(np.flatnonzero(self.mask.numpy()))
