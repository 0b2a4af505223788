"""Links between some cells of a row and a shorter row that holds only those."""

import numpy as np
import torch
from torch import Tensor

from snn.kernels.links.base import LinkKind


class _Indexed(LinkKind):
    """It has no weight. Place `k` of the short row is place `indices[k]` of a row that is `width` long."""

    capturable = True

    def __init__(self, indices: np.ndarray, width: int) -> None:
        indices = np.array(indices, np.int64)
        # Compiled code reads and writes at these places, and checks nothing.
        if indices.ndim != 1 or not len(indices) or not 0 <= indices.min() <= indices.max() < width:
            raise ValueError(f"a link needs a row of indices from 0 to {width - 1}")
        if len(np.unique(indices)) < len(indices):
            raise ValueError("the indices of a link must all differ")
        self.indices, self.width = indices, width
        self._tensors: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def _tensor(self, name: str, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
        """One of its arrays, copied to each device once."""
        if (name, device, dtype) not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[name, device, dtype] = torch.tensor(getattr(self, name), dtype=dtype, device=device)
        return self._tensors[name, device, dtype]

    def pick(self, x: Tensor) -> Tensor:
        """From long rows to short ones."""
        return x.index_select(-1, self._tensor("indices", x.device))

    def place(self, x: Tensor, axis: int = -1) -> Tensor:
        """From short to long along an axis, with zeros at the other places."""
        shape = list(x.shape)
        shape[axis] = self.width
        return x.new_zeros(shape).index_copy(axis, self._tensor("indices", x.device), x)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: None) -> Tensor:
        raise TypeError("this link has no weight")


class Select(_Indexed):
    """Cell `k` gets source `indices[k]`, of `width` sources."""

    keeps_spikes = True

    def weight_shape(self, sources: int, cells: int) -> None:
        if (sources, cells) != (self.width, len(self.indices)):
            raise ValueError(
                f"a link that selects {len(self.indices)} of {self.width} cannot join {sources} to {cells}"
            )

    def product(self, x: Tensor, weight: None) -> Tensor:
        return self.pick(x)

    def transpose(self, d_drive: Tensor, weight: None) -> Tensor:
        return self.place(d_drive)


class Scatter(_Indexed):
    """Cell `indices[k]`, of `width` cells, gets source `k` times `gains[k]`. A single source goes to all of them."""

    def __init__(self, indices: np.ndarray, width: int, gains: np.ndarray | float = 1.0) -> None:
        super().__init__(indices, width)
        self.gains = np.array(np.broadcast_to(gains, len(indices)), np.float64)

    def weight_shape(self, sources: int, cells: int) -> None:
        if sources not in (1, len(self.indices)) or cells != self.width:
            raise ValueError(f"a link into {len(self.indices)} of {self.width} cannot join {sources} to {cells}")

    def product(self, x: Tensor, weight: None) -> Tensor:
        return self.place(x * self._tensor("gains", x.device, x.dtype))

    def transpose(self, d_drive: Tensor, weight: None) -> Tensor:
        return self.pick(d_drive) * self._tensor("gains", d_drive.device, d_drive.dtype)
