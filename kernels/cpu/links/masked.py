"""Masked weights on the CPU: the dense routines on a copy with zeros, or the sparse ones if few connections exist."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu.links import cheap_transposes
from snn.kernels.cpu.links.base import Routine
from snn.kernels.cpu.links.dense import PRODUCT, TRANSPOSE, CpuDense
from snn.kernels.cpu.links.packing import aligned_copy
from snn.kernels.cpu.links.sparse import CpuSparse
from snn.kernels.cpu.processor import HAS_AVX512
from snn.kernels.links import Masked, Sparse
from snn.kernels.links.sparse import index_type

_FEW = 1 / 16  # with a smaller share of connections, adding weights one by one beats adding whole rows
_CONNECTION = 140 if HAS_AVX512 else 100  # multiply-adds of a GEMM that take as long as a connection of a CSR transpose
_MOST_ROWS = 32  # past this many rows at once, neither transpose gains on the other
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")

_as_sparse: WeakKeyDictionary[Masked, Sparse] = WeakKeyDictionary()


class CpuMasked(CpuDense):
    def __init__(self, kind: Masked, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        self._density = int(np.count_nonzero(kind.mask.numpy())) / kind.mask.numel()
        self._few, self._is_listed = self._density < _FEW, self._density * _CONNECTION < _MOST_ROWS

    @cached_property
    def _sparse(self) -> CpuSparse:
        """The same connections as a list."""
        if self.kind not in _as_sparse:
            places = np.flatnonzero(self.kind.mask.numpy())
            starts = np.searchsorted(places, np.arange(self.sources + 1) * self.cells)
            targets, shape = (places % self.cells).astype(index_type(self.cells)), (self.sources, self.cells)
            _as_sparse.setdefault(self.kind, Sparse(starts, targets, self.cells, places=places, shape=shape))
        return CpuSparse(_as_sparse[self.kind], self.sources, self.cells)

    def product(self) -> Routine:
        return self._sparse.product() if self._few else PRODUCT

    def transpose(self, rows: int) -> Routine:
        return (
            self._sparse.transpose(rows)
            if self._is_listed and self._density * _CONNECTION < max(rows, 3)
            else TRANSPOSE
        )

    def weight_gradient(self) -> Routine:
        return self._sparse.weight_gradient() if self._few else super().weight_gradient()

    def structure(self, strips: int, weight: Tensor) -> Tensor | None:
        return self._sparse.structure(strips, weight) if self._is_listed else None

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        if routine is PRODUCT:
            return self._clear_(aligned_copy(weight, transposed=False))
        if routine is TRANSPOSE:
            return self._clear_(aligned_copy(weight, transposed=True).T).T
        if routine.gated or routine.bfloat16:
            return cheap_transposes.packed_weight(routine, self._clear_(aligned_copy(weight, transposed=False)))
        return self._sparse.packed_weight(routine, weight, rows)

    def gradient_sums(self, slices: int) -> Tensor:
        return self._sparse.gradient_sums(slices) if self._few else super().gradient_sums(slices)

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        return self._sparse.gradient(sums, weight) if self._few else self._clear_(super().gradient(sums, weight))

    @cached_property
    @torch.inference_mode(False)
    def _absent(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, np.nonzero(~self.kind.mask.numpy())))

    def _clear_(self, matrix: Tensor) -> Tensor:
        """Zeroes the absent entries, one by one if they are few, as on the diagonal of a recurrent weight."""
        if self._density > 1 - _FEW:
            return matrix.index_put_(self._absent, _ZERO)
        return torch.where(self.kind.mask, matrix, _ZERO, out=matrix)
