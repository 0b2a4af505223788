"""A list of connections, each with its own weight and perhaps its own delay."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.kernels.links.base import LinkKind

_TERMS = 1 << 24  # the PyTorch form makes a term for each row and connection, and this many at a time


def index_type(cells: int) -> type[np.integer]:
    """The type that holds the index of any of so many cells."""
    return np.uint16 if cells <= 1 << 16 else np.int32


def delay_type(spread: int) -> type[np.integer]:
    """The type that holds delays of up to so many steps."""
    return np.uint8 if spread < 1 << 8 else np.int32


class Index(NamedTuple):
    """Connections sorted by a key. Key `k` has those from `order[starts[k]]` to just before `order[starts[k + 1]]`."""

    starts: np.ndarray
    order: np.ndarray


def index_by(keys: np.ndarray, count: int) -> Index:
    """For a key below `count` on each connection. Equal keys keep their order. It is a counting sort."""
    from scipy.sparse import csr_array  # only now, since it would slow every command's start

    columns = csr_array((np.arange(len(keys)), keys, [0, len(keys)]), shape=(1, count)).tocsc()
    return Index(columns.indptr.astype(np.int64), columns.data.astype(np.int64, copy=False))


class _Indices(NamedTuple):
    """For each connection, as int64."""

    sources: Tensor
    targets: Tensor
    delays: Tensor | int


class Sparse(LinkKind):
    """Connections in compressed sparse rows (CSR). The arrays are kept, not copied, and must not change.

    Args:
        starts: Source `k` has the connections from `starts[k]` to `starts[k + 1]`, as int64.
        targets: Each connection's cell, as `index_type(cells)`. They ascend within a source, and may repeat.
        delays: Each connection's steps beyond the link's own delay, as uint8 or int32.
        places: Where each connection's weight is in the flattened weight, as distinct int64. By default, in order.
        shape: That of the weight, by default (connections,).
    """

    def __init__(
        self,
        starts: np.ndarray,
        targets: np.ndarray,
        cells: int,
        delays: np.ndarray | None = None,
        places: np.ndarray | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.sources, self.cells, self.count = len(starts) - 1, cells, len(targets)
        self.shape = (self.count,) if shape is None else tuple(shape)
        # Compiled code reads these arrays by address, and checks nothing.
        _check("starts", starts, (np.int64,), self.sources + 1, self.count + 1)
        if starts[0] or starts[-1] != self.count or (np.diff(starts) < 0).any():
            raise ValueError(f"the starts of a sparse link must ascend from 0 to its {self.count} connections")
        _check("targets", targets, (index_type(cells),), self.count, cells)
        if delays is not None:
            self.spread = _check("delays", delays, (np.uint8, np.int32), self.count, 1 << 31)
        if places is not None:
            _check("places", places, (np.int64,), self.count, math.prod(self.shape))
        elif math.prod(self.shape) != self.count:
            raise ValueError(f"a sparse link of {self.count} connections needs places in a weight of shape {shape}")
        self.starts, self.targets, self.places = starts, targets, places
        self.delays = delays if self.spread else None
        self._indices: dict[torch.device, _Indices] = {}
        self._places: dict[torch.device, Tensor] = {}

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        if (sources, cells) != (self.sources, self.cells):
            raise ValueError(f"a sparse link from {self.sources} to {self.cells} cannot join {sources} to {cells}")
        return self.shape

    def source_of_each(self) -> np.ndarray:
        """Each connection's source."""
        return np.repeat(np.arange(self.sources, dtype=np.int32), np.diff(self.starts))

    def by_target(self) -> Index:
        return index_by(self.targets, self.cells)

    def prepare(self, weight: Tensor) -> Tensor:
        """The weights in the order of the connections. Any axes before those of the weight stay."""
        row = weight.flatten(-len(self.shape))
        return row if self.places is None else row.index_select(-1, self._places_on(weight))

    def unprepare(self, values: Tensor) -> Tensor:
        """The reverse: values laid out as the weight is, with zeros where there is no connection."""
        leading = values.shape[:-1]
        if self.places is not None:
            values = values.new_zeros(*leading, math.prod(self.shape)).index_copy_(-1, self._places_on(values), values)
        return values.view(*leading, *self.shape)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        sources, targets, delays = self.indices_on(x.device)
        return sum_terms(x.flatten(1), delays * self.sources + sources, weight, targets, self.cells)

    def transpose(self, d_drive: Tensor, weight: Tensor) -> Tensor:
        sources, targets, delays = self.indices_on(d_drive.device)
        return sum_terms(d_drive.flatten(1), delays * self.cells + targets, weight, sources, self.sources)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        sources, targets, delays = self.indices_on(x.device)
        return self.unprepare(correlate(x.flatten(1), delays * self.sources + sources, d_drive, targets))

    @torch.inference_mode(False)
    def indices_on(self, device: torch.device) -> _Indices:
        if device not in self._indices:
            self._indices[device] = _Indices(
                _long(self.source_of_each(), device),
                _long(self.targets, device),
                0 if self.delays is None else _long(self.delays, device),
            )
        return self._indices[device]

    @torch.inference_mode(False)
    def _places_on(self, like: Tensor) -> Tensor:
        if like.device not in self._places:
            self._places[like.device] = _long(np.asarray(self.places), like.device)
        return self._places[like.device]


def _long(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array.astype(np.int64)).to(device)


def _check(name: str, array: np.ndarray, types: tuple[type, ...], length: int, end: int) -> int:
    """Refuses anything but `length` contiguous values from 0 to below `end`. Returns the largest."""
    if array.dtype.type not in types or array.shape != (length,) or not array.flags.c_contiguous:
        expected = " or ".join(kind.__name__ for kind in types)
        raise ValueError(f"the {name} of a sparse link must be {length} of {expected}; got {array.dtype} {array.shape}")
    largest = int(array.max(initial=0))
    if (length and largest >= end) or (array.dtype.kind == "i" and array.min(initial=0) < 0):
        raise ValueError(f"the {name} of a sparse link must lie from 0 to {end - 1}; got {array.min()} to {largest}")
    return largest


def _blocks(rows: int, connections: int) -> Iterator[slice]:
    length = max(_TERMS // max(connections, 1), 1)
    return (slice(first, first + length) for first in range(0, rows, length))


def sum_terms(values: Tensor, read: Tensor, weight: Tensor, write: Tensor, width: int) -> Tensor:
    """For each row and connection `c`, adds `values[read[c]] * weight[c]` to column `write[c]`."""
    blocks = (values[rows] for rows in _blocks(len(values), len(weight)))
    return torch.cat([x.new_zeros(len(x), width).index_add(1, write, x.index_select(1, read) * weight) for x in blocks])


def correlate(x: Tensor, read: Tensor, d_drive: Tensor, targets: Tensor) -> Tensor:
    """For each connection `c`, `x[read[c]] * d_drive[targets[c]]`, summed over the rows."""
    total = d_drive.new_zeros(len(read))
    for rows in _blocks(len(x), len(read)):
        total += (x[rows].index_select(1, read) * d_drive[rows].index_select(1, targets)).sum(0)
    return total
