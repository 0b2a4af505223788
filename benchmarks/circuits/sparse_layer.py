"""The training workload: one large recurrent layer of which few connections exist."""

import math
from dataclasses import dataclass

from benchmarks.workloads import Array, Lif, on_grid


@dataclass(frozen=True, kw_only=True)
class SparseLayer(Lif):
    """One `Lif` layer under dense input, with sparse recurrent weights `rec0` of the shape (connections,)."""

    probability: float
    recurrent: bool = False
    """No dense recurrent matrix is drawn, so `weights` has those of the input and the readout only."""

    @property
    def shape(self) -> str:
        return f"{self.inputs} -> {self.sizes[0]:,} recurrent at {self.probability:.0%} -> {self.classes}"

    def recurrent_weights(self, connections: int) -> Array:
        """Weak enough that gradients stay bounded."""
        spread = 0.2 / math.sqrt(self.sizes[0] * self.probability)
        return on_grid(self.rng(3).normal(0, spread, connections), 14)
