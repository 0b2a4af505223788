"""Some cells of a population or a signal, and links between such slices as links between the wholes."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snn import kernels
from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.graph.shapes import CellShape
from snn.kernels.links import Select
from snn.kernels.links.sparse import index_type
from snn.units import as_regular

_MOST_LISTED = 6  # a label lists so many irregular indices; more get a digest


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Stored, stored_as="Slice"):
    """Distinct cells of a row that is `width` long, in the order in which they were chosen."""

    indices: np.ndarray
    width: int

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return self.label

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slice) and self.width == other.width and np.array_equal(self.indices, other.indices)

    def __hash__(self) -> int:
        return hash(self.label)

    @cached_property
    def label(self) -> str:
        """Such as "[0:50]" or "[7,2]". Different cells have different labels."""
        first, last, steps = self.indices[0], self.indices[-1], np.unique(np.diff(self.indices))
        if len(steps) == 1 and (steps[0] == 1 or (steps[0] > 0 and len(self) > 2)):
            return f"[{first}:{last + 1}{f':{steps[0]}' if steps[0] > 1 else ''}]"
        if len(self) <= _MOST_LISTED:
            return f"[{','.join(map(str, self.indices))}]"
        return f"[{len(self)}-cells-{hashlib.sha256(self.indices.astype('<i4').tobytes()).hexdigest()[:12]}]"

    @cached_property
    def select(self) -> Select:
        """The link from the whole row to these cells. Its `pick` and `place` convert tensors between the two."""
        return Select(self.indices, self.width)

    def check(self, width: int, what: str) -> None:
        """Refuses a stored slice that is not one of a row of this width."""
        if self.width != width or self.indices.dtype != np.int32 or self.indices.ndim != 1:
            raise SnnError(f"{what}: its slice is not one of {width:,} cells")
        _check_indices(self.indices, width, what)


def label(cells: Slice | None) -> str:
    """What follows a name to say which of its cells are meant."""
    return "" if cells is None else cells.label


def indices_of(cells: Slice | None, width: int) -> np.ndarray:
    """The indices of a slice, or of all `width` cells."""
    return np.arange(width, dtype=np.int32) if cells is None else cells.indices


def choose(key: Any, shape: CellShape, within: Slice | None, name: str) -> Slice | None:
    """The cells that `[key]` picks, as NumPy would, from cells in this shape. None stands for a whole row.

    Unlike NumPy, it refuses a range that passes the end. `within` is the slice that is being sliced again, if any.
    """
    what, parts = f"a slice of {name!r}", key if isinstance(key, tuple) else (key,)
    if len(parts) > len(shape) or any(part is None or part is Ellipsis for part in parts):
        raise SnnError(f"{what}: expected a range or indices for each axis of the cells, {shape}; got {key!r}")
    cells = indices_of(within, math.prod(shape)).reshape(shape)
    try:
        chosen = cells[tuple(_checked_axis(part, size, what) for part, size in zip(parts, shape, strict=False))]
    except (IndexError, TypeError) as error:
        raise SnnError(f"{what}: {error}") from None
    indices, width = np.array(chosen, np.int32).ravel(), within.width if within else cells.size
    _check_indices(indices, width, what)
    indices.flags.writeable = False
    return None if np.array_equal(indices, np.arange(width)) and len(shape) == 1 else Slice(indices, width)


def _checked_axis(part: Any, size: int, what: str) -> Any:
    if not isinstance(part, slice):
        array = as_regular(part, what)
        return array if array.size else array.astype(np.intp)
    for bound in (part.start, part.stop):
        if bound is not None and not -size <= bound <= size:
            raise SnnError(f"{what}: the bound {bound} is out of range for {size:,} cells")
    if part.step == 0:
        raise SnnError(f"{what}: its step cannot be zero")
    return part


def _check_indices(indices: np.ndarray, width: int, what: str) -> None:
    if not len(indices):
        raise SnnError(f"{what} is empty; it needs at least one cell")
    if not 0 <= indices.min() <= indices.max() < width:
        raise SnnError(f"{what}: the cells {indices.min()} to {indices.max()} are out of range for {width:,} cells")
    cells, counts = np.unique(indices, return_counts=True)
    if len(cells) < len(indices):
        raise SnnError(f"{what} has cell {cells[counts.argmax()]} more than once")


def between_wholes(link: kernels.Sparse, sources: Slice | None, targets: Slice | None) -> kernels.Sparse:
    """A link between slices, with the same weight, as a link between the rows that they are slices of."""
    if sources is None and targets is None:
        return link
    lengths, ends, width = np.diff(link.starts), link.targets, link.cells
    delays, places, origins = link.delays, link.places, indices_of(sources, link.sources)
    if targets is not None:
        ends, width = targets.indices.astype(index_type(targets.width))[ends], targets.width
    if any(side is not None and (np.diff(side.indices) < 0).any() for side in (sources, targets)):
        order = np.lexsort((ends, np.repeat(origins, lengths)))  # CSR is sorted by source, and then by target
        ends, places = ends[order], order if places is None else places[order]
        delays = None if delays is None else delays[order]
    starts = np.zeros(1 + (sources.width if sources else link.sources), np.int64)
    starts[1 + origins] = lengths
    return kernels.Sparse(starts.cumsum(), ends, width, delays=delays, places=places, shape=link.shape)
