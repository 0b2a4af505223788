"""Connections whose delays are real numbers, and so can be learned."""

from typing import NamedTuple

import torch
from torch import Tensor

from snn.kernels.links.base import LinkKind
from snn.kernels.links.sparse import Sparse, correlate, sum_terms


class Taps(NamedTuple):
    """For each connection: the whole steps of its delay, and its weights at that delay and one step later."""

    steps: Tensor
    early: Tensor
    late: Tensor


class Interpolated(LinkKind):
    """A delay of `k + f` steps beyond the link's own delivers `(1 - f) x[t - k] + f x[t - k - 1]`.

    The weight has two planes, each laid out as the weight of `connections` is: the weights, then the delays. A delay
    lies from 0 to `spread`. At a whole number its gradient is that towards the next, or at `spread` from the last.
    """

    def __init__(self, connections: Sparse, spread: int) -> None:
        if connections.spread or spread < 1:
            raise ValueError("an interpolated link needs connections without delays, and a spread of at least 1")
        self.connections, self.spread = connections, spread

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        return 2, *self.connections.weight_shape(sources, cells)

    def _parts(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each connection's weight, and the whole steps and the fraction of its delay."""
        weights, delays = map(self.connections.prepare, weight.unbind())
        whole = delays.detach().nan_to_num().floor().clamp(0, self.spread - 1)
        return weights, whole.long(), delays - whole

    def prepare(self, weight: Tensor) -> Taps:
        weights, steps, fraction = self._parts(weight)
        return Taps(steps, weights * (1 - fraction), weights * fraction)

    def gradient_from_taps(self, weight: Tensor, d_early: Tensor, d_late: Tensor) -> Tensor:
        """The gradient of both planes, from those of what `prepare` gave."""
        weights, _, fraction = self._parts(weight)
        planes = (1 - fraction) * d_early + fraction * d_late, weights * (d_late - d_early)
        return torch.stack([self.connections.unprepare(plane) for plane in planes])

    def product(self, x: Tensor, weight: Taps) -> Tensor:
        sources, targets, _ = self.connections.indices_on(x.device)
        return _two_taps(x, sources, weight, targets, self.connections.cells)

    def transpose(self, d_drive: Tensor, weight: Taps) -> Tensor:
        sources, targets, _ = self.connections.indices_on(d_drive.device)
        return _two_taps(d_drive, targets, weight, sources, self.connections.sources)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        sources, targets, _ = self.connections.indices_on(x.device)
        read = self._parts(weight)[1] * x.shape[2] + sources
        d_early, d_late = (correlate(x.flatten(1), place, d_drive, targets) for place in (read, read + x.shape[2]))
        return self.gradient_from_taps(weight, d_early, d_late)


def _two_taps(values: Tensor, read: Tensor, taps: Taps, write: Tensor, width: int) -> Tensor:
    read, flat = taps.steps * values.shape[2] + read, values.flatten(1)
    early = sum_terms(flat, read, taps.early, write, width)
    return early + sum_terms(flat, read + values.shape[2], taps.late, write, width)
