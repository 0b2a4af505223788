"""What `connect(connectivity=)` takes: rules that say which pairs of cells are connected."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.kernels.links.sparse import index_type
from snn.settings import flag, whole_number
from snn.units import as_regular, scalar

MOST_CELLS = 2**31 - 1
"""On either side of a projection, since indices of cells are int32."""

_CONNECTIONS_A_THREAD = 2**16  # fewer do not repay a thread's start


class Sides(NamedTuple):
    """What a rule connects."""

    sources: int
    targets: int
    skip_autapses: bool
    """The two sides are the same cells, and none may reach itself."""
    seed: int


class Rows(NamedTuple):
    """Connections as compressed sparse rows (CSR): sorted by source, and then by target."""

    starts: np.ndarray
    """Where each source's connections start, and then their number, in int64."""
    targets: np.ndarray
    places: np.ndarray | None = None
    """Where each connection's weight is in the flattened parameter, unless that has the same order."""

    def sources(self) -> np.ndarray:
        """The source of each connection."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


@dataclass(frozen=True, eq=False)
class Rule(Stored, ABC):
    """A choice of connections. A bundle stores the rule and a seed, and the connections are drawn when first needed."""

    def check(self, sides: Sides, what: str) -> None:
        """Refuses sides that the rule cannot connect."""

    @abstractmethod
    def expected_count(self, sides: Sides) -> int:
        """The number of connections, or its mean if it is random. This draws nothing."""

    def count(self, sides: Sides) -> int:
        """The number of connections."""
        return self.expected_count(sides)

    @abstractmethod
    def rows(self, sides: Sides) -> Rows:
        """The connections."""


@dataclass(frozen=True)
class FixedProbability(Rule, stored_as="FixedProbability"):
    """Each pair of a source and a target is connected, once, with the chance `p`."""

    p: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", scalar(self.p, "1", "FixedProbability(p=)"))
        if not 0 <= self.p <= 1:
            raise SnnError(f"FixedProbability(p=): expected a probability from 0 to 1, got {self.p:g}")

    def expected_count(self, sides: Sides) -> int:
        return round(self.p * sides.sources * (sides.targets - sides.skip_autapses))

    def count(self, sides: Sides) -> int:
        return int(self._starts(sides)[-1])

    def rows(self, sides: Sides) -> Rows:
        starts = self._starts(sides)
        rows = Rows(starts, _room(sides, starts[-1]))
        if starts[-1]:
            self._draw(sides, rows)
        return rows

    def _starts(self, sides: Sides) -> np.ndarray:
        lengths = np.zeros(sides.sources + 1, np.int64)
        if self.p:
            self._draw(sides, Rows(lengths, _room(sides, 0)))
        return lengths.cumsum(out=lengths)

    def _draw(self, sides: Sides, rows: Rows) -> None:
        settings, draw = (sides.seed, self.p, sides.targets, int(sides.skip_autapses)), _draws().bernoulli_rows
        shares = _shares(sides.sources, self.expected_count(sides))
        _on_threads(lambda i: draw(*settings, *shares[i], rows.starts, rows.targets), len(shares))


@dataclass(frozen=True)
class FixedIndegree(Rule, stored_as="FixedIndegree"):
    """Each target has exactly `k` sources. They all differ, unless `allow_repeats` draws them with replacement."""

    k: int
    allow_repeats: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"FixedIndegree(k={self.k}{', allow_repeats=True' * self.allow_repeats})"

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number(self.k, "FixedIndegree(k=)", low=0, high=MOST_CELLS))
        object.__setattr__(self, "allow_repeats", flag(self.allow_repeats, "FixedIndegree(allow_repeats=)"))

    def check(self, sides: Sides, what: str) -> None:
        if self.k > (most := sides.sources - sides.skip_autapses) and not (self.allow_repeats and most):
            hint = ", besides the target itself (see allow_autapses)" if sides.skip_autapses else ""
            raise SnnError(f"{what}: an in-degree of {self.k:,} is above the number of sources, {most:,}{hint}")

    def expected_count(self, sides: Sides) -> int:
        return self.k * sides.targets

    def rows(self, sides: Sides) -> Rows:
        # Sources are drawn by target but stored by source, so they are drawn twice: to count, and then to place.
        # Each thread takes a range of targets, and so a run of its own within every source's row.
        count = self.expected_count(sides)
        settings, draw = (sides.seed, self.k, self.allow_repeats, int(sides.skip_autapses)), _draws().pick_sources
        shares = _shares(sides.targets, count, scratch=12 * sides.sources)
        lengths = np.zeros((len(shares), sides.sources), np.int64)
        _on_threads(lambda i: draw(*settings, *shares[i], lengths[i], _room(sides, 0)), len(shares))
        rows = Rows(_starts(lengths.sum(0)), _room(sides, count))
        cursors = lengths.cumsum(0) - lengths + rows.starts[:-1]
        _on_threads(lambda i: draw(*settings, *shares[i], cursors[i], rows.targets), len(shares))
        return rows


@dataclass(frozen=True)
class FixedTotal(Rule, stored_as="FixedTotal"):
    """Exactly `n` connections, each with both ends drawn uniformly. A pair may repeat, and its weights then add."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number(self.n, "FixedTotal(n=)", low=0, high=2**62))

    def check(self, sides: Sides, what: str) -> None:
        if self.n and sides.skip_autapses and sides.targets == 1:
            raise SnnError(f"{what}: a single cell can only reach itself; pass allow_autapses=True")

    def expected_count(self, sides: Sides) -> int:
        return self.n

    def rows(self, sides: Sides) -> Rows:
        draws, parts = _draws(), _shares(self.n, self.n, scratch=8 * sides.sources)
        lengths = np.zeros((len(parts), sides.sources), np.int64)
        _on_threads(lambda i: draws.count_uniform_sources(sides.seed, *parts[i], lengths[i]), len(parts))
        rows = Rows(_starts(lengths.sum(0)), _room(sides, self.n))
        settings, shares = (sides.seed, sides.targets, int(sides.skip_autapses)), _shares(sides.sources, self.n)
        _on_threads(lambda i: draws.uniform_rows(*settings, *shares[i], rows.starts, rows.targets), len(shares))
        return rows


@dataclass(frozen=True)
class OneToOne(Rule, stored_as="OneToOne"):
    """Source `i` reaches target `i`, and no other."""

    def check(self, sides: Sides, what: str) -> None:
        if sides.sources != sides.targets:
            raise SnnError(f"{what}: OneToOne needs equal sizes, got {sides.sources:,} and {sides.targets:,}")
        if sides.skip_autapses:
            raise SnnError(f"{what}: OneToOne connects each cell to itself here; pass allow_autapses=True")

    def expected_count(self, sides: Sides) -> int:
        return sides.targets

    def rows(self, sides: Sides) -> Rows:
        starts = np.arange(sides.sources + 1, dtype=np.int64)
        return Rows(starts, starts[:-1].astype(index_type(sides.targets)))


@dataclass(frozen=True, eq=False, repr=False)
class Edges(Rule, stored_as="Edges"):
    """Connection `i` goes from `sources[i]` to `targets[i]`. A pair may repeat, and its weights then add."""

    sources: Any
    targets: Any

    def __post_init__(self) -> None:
        for side in ("sources", "targets"):
            object.__setattr__(self, side, _indices(getattr(self, side), f"Edges({side}=)"))
        if len(self.sources) != len(self.targets):
            lengths = f"{len(self.sources):,} sources and {len(self.targets):,} targets"
            raise SnnError(f"Edges: expected arrays of equal length, got {lengths}")

    def __repr__(self) -> str:
        return f"Edges({len(self.sources):,} given)"

    def check(self, sides: Sides, what: str) -> None:
        for side, indices, size in (("source", self.sources, sides.sources), ("target", self.targets, sides.targets)):
            if len(indices) and not 0 <= indices.min() <= indices.max() < size:
                i = int(((indices < 0) | (indices >= size)).argmax())
                raise SnnError(f"{what}: connection {i} has the {side} {indices[i]}, out of the range 0 to {size - 1}")
        # Dropping them would lose connections that were asked for, and shift the order of the weights.
        if sides.skip_autapses and len(own := self.sources[self.sources == self.targets]):
            raise SnnError(
                f"{what}: {len(own):,} of the given connections join a cell to itself, such as cell {own[0]}; "
                "pass allow_autapses=True to keep them, or leave them out"
            )

    def expected_count(self, sides: Sides) -> int:
        return len(self.sources)

    def rows(self, sides: Sides) -> Rows:
        starts = _starts(np.bincount(self.sources, minlength=sides.sources))
        targets = self.targets.astype(index_type(sides.targets))
        pairs = self.sources * np.int64(sides.targets) + self.targets
        if (pairs[:-1] <= pairs[1:]).all():
            return Rows(starts, targets)
        places = pairs.argsort(kind="stable")
        return Rows(starts, targets[places], places)


def _indices(value: Any, what: str) -> np.ndarray:
    """A private, read-only copy of a row of indices of cells."""
    array = as_regular(value, what)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SnnError(f"{what}: expected a row of whole numbers, got {array.dtype} of shape {array.shape}")
    if array.size and not -MOST_CELLS <= int(array.min()) <= int(array.max()) <= MOST_CELLS:
        raise SnnError(f"{what}: the indices, {array.min()} to {array.max()}, are out of the range of any population")
    array = array.astype(np.int32)
    array.flags.writeable = False
    return array


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], lengths.cumsum()), dtype=np.int64)


def _room(sides: Sides, count: int) -> np.ndarray:
    """An array for the targets of `count` connections."""
    return np.empty(count, index_type(sides.targets))


def _draws() -> Any:
    """The compiled loops. They are imported only when needed, since they import Numba."""
    return import_module("snn.inputs.connections")


def _shares(items: int, connections: int, scratch: int = 0) -> list[tuple[int, int]]:
    """A range of `items` for each thread. Together, their `scratch` bytes each stay near a byte a connection."""
    from snn.kernels.cpu.threads import thread_shares

    return thread_shares(items, 1 + connections // max(_CONNECTIONS_A_THREAD, scratch)) if items else [(0, 0)]


def _on_threads(work: Callable[[int], None], threads: int) -> None:
    from snn.kernels.cpu.threads import parallel_map

    parallel_map(work, range(threads))
