"""Which connections a weight has. Each class here is the only code that knows how its weight is laid out."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from snn import kernels
from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.graph.rules import Rows
from snn.graph.weights import Initializer, checked_array
from snn.kernels.links.sparse import index_type
from snn.storage import check_size
from snn.units import scalar


@dataclass(frozen=True, eq=False)
class Connectivity(Stored, ABC):
    """The connections from a signal that is `sources` wide to `targets` cells."""

    sources: int
    targets: int

    shareable: ClassVar[bool] = False
    """Whether a projection with these connections can use a weight that was declared elsewhere."""
    shares_synapse: ClassVar[bool] = False
    """Whether projections with these connections, and equal linear synapses, may share one synapse in each cell."""
    weight_axes: ClassVar[str | None] = None
    """How errors describe the axes of a weight that is neither a matrix nor a row."""

    def check(self, what: str) -> None:
        """Refuses connections that cannot be made, before any is drawn. `what` names their projection."""

    def size(self, delay_bytes: int = 0) -> int:
        """About how many bytes the weight and its connections take, with this many for each connection's delay."""
        listed = (12 + delay_bytes) * self.count if delay_bytes else 0  # delays need the targets and places of `rows`
        return 4 * math.prod(self.weight_shape) + listed

    def describe(self) -> str:
        """The connections in a few words, for reports."""
        return type(self).__name__

    @property
    @abstractmethod
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the parameter."""

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of connections. Those that share a weight, as in a convolution, count once."""

    @property
    def mean_fan_in(self) -> float:
        """How many connections a target has on average, or 1 if that is more. Default weights are sized from it."""
        return max(1.0, self.count / self.targets)

    @abstractmethod
    def fan_in(self) -> Tensor | int:
        """For each weight, how many connections its target has, or 1 if none. It broadcasts to `weight_shape`."""

    def draw(self, initializer: Initializer, generator: torch.Generator) -> Tensor:
        """Starting weights on the CPU, scaled as the initialiser asks. Bounds and `zero_absent_` apply afterwards."""
        values = initializer.draw(self.weight_shape, generator)
        return values / self.fan_in() if initializer.scaling == "fan_in" else values

    def zero_absent_(self, weight: Tensor) -> None:
        """Zeroes, in place, each entry of the weight that stands for no connection. Most layouts have none."""

    def to_check(self, weight: Tensor) -> Tensor:
        """Values that include every connection's weight. Each call scans them, so fewer are quicker."""
        return weight

    @abstractmethod
    def without_autapses(self) -> "Connectivity":
        """These connections, less those from cell `i` to cell `i`."""

    @abstractmethod
    def to_dense(self, weight: Tensor) -> Tensor:
        """The weight as a [source, target] matrix, with zeros where there is no connection."""

    @abstractmethod
    def link_kind(self) -> kernels.LinkKind:
        """The kind of link that computes with this weight in the kernels."""

    def link_weight(self, weight: Tensor) -> Tensor:
        """The weight as that link takes it. Most kinds ignore absent connections themselves."""
        return weight

    def rows(self) -> Rows:
        """The connections, listed by source. A delay for each connection needs this."""
        raise SnnError(f"a {type(self).__name__} does not list its connections")

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and the target of each connection, in int64, in the order of the flattened weight."""
        rows = self.rows()
        return rows.sources(), rows.targets.astype(np.int64)

    def sparse_kind(self, rows: Rows, delays: np.ndarray | None) -> kernels.Sparse:
        """The link that goes through `rows`, where each connection takes `delays` steps more than the link itself."""
        shape = self.weight_shape if len(self.weight_shape) > 1 else None
        return kernels.Sparse(rows.starts, rows.targets, self.targets, delays=delays, places=rows.places, shape=shape)

    def parameter_entries(self) -> dict[str, Any]:
        """What the stored record of the weight holds about its connections. `from_parameter_entries` reads it."""
        return {"connectivity": self}


@dataclass(frozen=True, eq=False)
class AllToAll(Connectivity):
    """Every source reaches every target. The weight is a [source, target] matrix."""

    shareable = True

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.sources, self.targets

    @property
    def count(self) -> int:
        return self.sources * self.targets

    def fan_in(self) -> int:
        return self.sources

    def without_autapses(self) -> Connectivity:
        return Masked(self.sources, self.targets, ~np.eye(self.targets, dtype=bool))

    def to_dense(self, weight: Tensor) -> Tensor:
        return weight

    def link_kind(self) -> kernels.LinkKind:
        return kernels.Dense()

    def describe(self) -> str:
        return "dense"

    def rows(self) -> Rows:
        targets = np.tile(np.arange(self.targets, dtype=index_type(self.targets)), self.sources)
        return Rows(np.arange(self.sources + 1, dtype=np.int64) * self.targets, targets)

    def parameter_entries(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, eq=False)
class Masked(Connectivity):
    """Connections exist where `mask` is true. The weight is a [source, target] matrix that is zero elsewhere."""

    mask: np.ndarray

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.sources, self.targets

    @property
    def count(self) -> int:
        return int(self.mask.sum())

    def fan_in(self) -> Tensor:
        return torch.tensor(self.mask.sum(0), device="cpu").clamp(min=1)

    def zero_absent_(self, weight: Tensor) -> None:
        if weight.device not in self._absent:
            with torch.inference_mode(False):
                self._absent[weight.device] = torch.tensor(~self.mask, device=weight.device)
        weight.masked_fill_(self._absent[weight.device], 0)

    @cached_property
    def _absent(self) -> dict[torch.device, Tensor]:
        return {}

    def to_check(self, weight: Tensor) -> Tensor:
        if self._few_places is None or not weight.is_cpu:
            return weight
        return weight.flatten().index_select(0, self._few_places)

    @cached_property
    def _few_places(self) -> Tensor | None:
        """The connections' places in the flattened matrix, if picking them out is quicker than reading it all."""
        with torch.inference_mode(False):
            return torch.from_numpy(np.flatnonzero(self.mask)) if 0 < 16 * self.count < self.mask.size else None

    def without_autapses(self) -> Connectivity:
        return Masked(self.sources, self.targets, self.mask & ~np.eye(self.targets, dtype=bool))

    def to_dense(self, weight: Tensor) -> Tensor:
        return weight * torch.tensor(self.mask, device=weight.device)

    def link_kind(self) -> kernels.LinkKind:
        with torch.inference_mode(False):
            return kernels.Masked(torch.tensor(self.mask, device="cpu"))

    def describe(self) -> str:
        return "masked"

    def rows(self) -> Rows:
        places = np.flatnonzero(self.mask)
        starts = places.searchsorted(np.arange(self.sources + 1) * self.targets)
        return Rows(starts, (places % self.targets).astype(index_type(self.targets)), places)

    def parameter_entries(self) -> dict[str, Any]:
        return {"mask": self.mask}


def from_keywords(sources: int, targets: int, mask: Any, p: Any, seed: int, what: str) -> Connectivity:
    """The connections of a [source, target] weight, from `mask=` or `p=`. `what` names the projection in errors."""
    check_size(f"the weights of {what}", 4 * sources * targets)
    if mask is not None and p is not None:
        raise SnnError(f"{what}: give mask= or p=, not both")
    if p is not None:
        if not 0 <= scalar(p, "1", f"p of {what}") <= 1:
            raise SnnError(f"p of {what}: expected a probability from 0 to 1, got {p!r}")
        return Masked(sources, targets, np.random.default_rng(seed).random((sources, targets), dtype=np.float32) < p)
    if mask is None:
        return AllToAll(sources, targets)
    values = checked_array(mask, (sources, targets), f"the mask of {what}")
    if ((values != 0) & (values != 1)).any():
        raise SnnError(f"the mask of {what}: expected booleans, or zeros and ones")
    return Masked(sources, targets, values.astype(bool))


def from_parameter_entries(
    shape: tuple[int, ...], mask: np.ndarray | None, stored: Connectivity | None
) -> Connectivity:
    """The connectivity of a stored weight, from the "shape", "mask" and "connectivity" of its record.

    The two matrix layouts are told by the shape and the mask. Every other class is a record of its own.
    """
    if stored is not None:
        return stored
    if mask is None:
        sources, targets = shape
        return AllToAll(sources, targets)
    sources, targets = mask.shape
    return Masked(sources, targets, mask)
