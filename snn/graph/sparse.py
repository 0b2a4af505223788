"""Connectivities whose weight is a flat row: one value for each connection, or for each cell's background."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn import kernels
from snn.errors import SnnError
from snn.graph.autapses import check_overlap, without_autapses
from snn.graph.connectivity import Connectivity
from snn.graph.rules import MOST_CELLS, Edges, OneToOne, Rows, Rule, Sides
from snn.graph.stimuli import Stimulus
from snn.graph.weights import Initializer
from snn.kernels.links.poisson import MOST_MEAN
from snn.kernels.links.sparse import index_type
from snn.storage import check_size

_PIECE = 2**18  # connections to work on at a time, so that temporaries stay small


@dataclass(frozen=True, eq=False)
class Sparse(Connectivity, stored_as="Sparse"):
    """The connections that a rule gives. The weight is (connections,): as `Edges` lists them, or else in CSR order."""

    rule: Rule
    seed: int
    skip_autapses: bool
    own: np.ndarray | None = None
    """Between slices that partly overlap: for each source, the target that it must not reach, or -1."""

    shares_synapse = True

    def check(self, what: str) -> None:
        if max(self.sources, self.targets) > MOST_CELLS:
            raise SnnError(f"{what}: a sparse projection joins at most {MOST_CELLS:,} cells on each side")
        self.rule.check(self._sides, what)
        check_size(f"the {self.expected_count:,} connections of {what}", self.size())
        if self.own is not None:
            check_overlap(self.rule, self._sides, self.own, what)

    @property
    def _sides(self) -> Sides:
        return Sides(self.sources, self.targets, self.skip_autapses, self.seed)

    @property
    def expected_count(self) -> int:
        return self.rule.expected_count(self._sides)

    @cached_property
    def count(self) -> int:
        return self.rule.count(self._sides) if self.own is None else len(self._rows.targets)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.count,)

    def size(self, delay_bytes: int = 0) -> int:
        listed = 16 if isinstance(self.rule, Edges) else 0  # both ends, and the place of the weight
        each = 4 + np.dtype(index_type(self.targets)).itemsize + listed + delay_bytes
        return each * self.expected_count + 8 * self.sources

    def describe(self) -> str:
        return repr(self.rule)

    def rows(self) -> Rows:
        return self._rows

    @cached_property
    def _rows(self) -> Rows:
        return self.rule.rows(self._sides) if self.own is None else without_autapses(self.rule, self._sides, self.own)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle draws its connections again."""
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    def _target_of_each_weight(self) -> np.ndarray:
        return self.rule.targets if isinstance(self.rule, Edges) else self._rows.targets

    def _in_degrees(self) -> np.ndarray:
        targets, degrees = self._target_of_each_weight(), np.zeros(self.targets, np.int64)
        for first in range(0, self.count, piece := max(_PIECE, self.targets)):
            degrees += np.bincount(targets[first : first + piece], minlength=self.targets)
        return degrees

    def fan_in(self) -> Tensor:
        return torch.from_numpy(self._in_degrees()[self._target_of_each_weight()])

    def draw(self, initializer: Initializer, generator: torch.Generator) -> Tensor:
        weight = initializer.draw_row(self.count, generator)
        if initializer.scaling == "fan_in":
            values, targets, degrees = weight.numpy(), self._target_of_each_weight(), self._in_degrees()
            for first in range(0, self.count, _PIECE):
                values[first : first + _PIECE] /= degrees[targets[first : first + _PIECE]]
        return weight

    def without_autapses(self) -> Connectivity:
        return replace(self, skip_autapses=True)

    def to_dense(self, weight: Tensor) -> Tensor:
        check_size(f"a dense matrix of {self.describe()}", weight.itemsize * self.sources * self.targets)
        ends = tuple(torch.from_numpy(end).to(weight.device) for end in self.ends())
        return weight.new_zeros(self.sources, self.targets).index_put(ends, weight, accumulate=True)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.rule, Edges):
            return self.rule.sources.astype(np.int64), self.rule.targets.astype(np.int64)
        return super().ends()

    def link_kind(self) -> kernels.LinkKind:
        return self.sparse_kind(self._rows, None)


@dataclass(frozen=True, eq=False)
class Background(Connectivity, stored_as="Background"):
    """Each target has `sources` Poisson trains of its own, which share one weight. The weight is (targets,)."""

    rate_hz: float
    dt_ms: float
    salt: int
    """Sets its counts apart from those of a run's other backgrounds."""
    stimulus: Stimulus | None = None
    """The rate, unless it is one constant. `rate_hz` is then its peak."""

    shares_synapse = True

    @property
    def mean(self) -> float:
        """The mean number of events that a target gets in a step, at the peak rate."""
        return self.sources * self.rate_hz * self.dt_ms / 1000

    def check(self, what: str) -> None:
        if self.stimulus:
            self.stimulus.check(self.targets, self.dt_ms, "Hz", what)
        lowest, highest = self.stimulus.limits("Hz") if self.stimulus else (self.rate_hz, self.rate_hz)
        if lowest < 0:
            raise SnnError(f"the rate of {what}: expected a non-negative rate, got {lowest:g} Hz")
        if highest != self.rate_hz:
            raise SnnError(f"{what}: its stored peak rate is not that of its stimulus")
        if not 0 <= self.mean <= MOST_MEAN:
            raise SnnError(
                f"{what}: {self.describe()} give {self.mean:.3g} events a step, past the limit of "
                f"{MOST_MEAN:,.0f}; at such a rate, use the mean as a constant current"
            )

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.targets,)

    @property
    def count(self) -> int:
        return self.targets

    @property
    def mean_fan_in(self) -> float:
        return self.fan_in()

    def describe(self) -> str:
        return f"{self.sources:,} sources at {self.stimulus or f'{self.rate_hz:g} Hz'}"

    def rows(self) -> Rows:
        """From a count for each target, to that target."""
        return OneToOne().rows(Sides(self.targets, self.targets, False, 0))

    def fan_in(self) -> int:
        return max(1, self.sources)

    def draw(self, initializer: Initializer, generator: torch.Generator) -> Tensor:
        weight = initializer.draw_row(self.targets, generator)
        return weight / self.fan_in() if initializer.scaling == "fan_in" else weight

    def without_autapses(self) -> Connectivity:
        return self

    def to_dense(self, weight: Tensor) -> Tensor:
        raise SnnError("a Poisson background has no cells as its sources, and so no matrix of weights")

    def link_kind(self) -> kernels.LinkKind:
        return kernels.Poisson(mean=self.mean, salt=self.salt)
