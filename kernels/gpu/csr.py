"""A sparse link's compressed sparse rows (CSR) on the device, and how a kernel finds them in a table.

A launch serves several links. Each has a record in the table, which starts with the fields that are named here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.padding import power_of_two
from snn.kernels.gpu.table import address
from snn.kernels.links.base import Weight
from snn.kernels.links.interpolated import Interpolated, Taps
from snn.kernels.links.sparse import Sparse, index_type

FIRST_BLOCK, ROWS, STARTS, INDICES, INDEX_BYTES, DELAYS, DELAY_BYTES, WEIGHTS = map(tl.constexpr, range(8))
"""A program takes a block of a link's CSR rows. Blocks are numbered through all the links of a launch."""
OWN_FIELDS = 8
"""Where the fields of a kernel's own begin."""


class Csr(NamedTuple):
    """Row `k` has the connections from `starts[k]` to `starts[k + 1]`. `indices` are their other ends."""

    starts: Tensor
    indices: Tensor
    """int32, or the bits of uint16 as int16, which PyTorch supports everywhere."""
    delays: Tensor | None
    spread: int
    order: Tensor | None = None
    """Where each connection is in the kind's own order, if that differs."""

    @property
    def rows(self) -> int:
        return self.starts.shape[0] - 1

    def arrange(self, values: Tensor) -> Tensor:
        """Values for each connection along their first axis, from the kind's own order to that of these rows."""
        return values.contiguous() if self.order is None else values.index_select(0, self.order)

    def fields(self, first_block: int, weights: Tensor) -> list[int | Tensor]:
        delays: tuple[int | Tensor, int] = (0, 0) if self.delays is None else (self.delays, self.delays.itemsize)
        return [first_block, self.rows, self.starts, self.indices, self.indices.itemsize, *delays, weights]


_copies: WeakKeyDictionary[Sparse, dict[tuple[torch.device, bool], Csr]] = WeakKeyDictionary()


def csr_of(kind: Sparse, device: torch.device, *, by_target: bool = False) -> Csr:
    """The connections with a row for each source, or for each target. They stay for as long as the kind does."""
    known = _copies.setdefault(kind, {})
    if (device, by_target) not in known:
        starts, indices, delays, order = (
            _by_target(kind) if by_target else (kind.starts, kind.targets, kind.delays, None)
        )

        def copy(x: np.ndarray | None) -> Any:
            return None if x is None else torch.tensor(x.view(np.int16) if x.dtype == np.uint16 else x, device=device)

        # Another thread may have been first. Its copy stays, since a captured graph may hold its addresses.
        known.setdefault((device, by_target), Csr(copy(starts), copy(indices), copy(delays), kind.spread, copy(order)))
    return known[device, by_target]


def csr_of_taps(kind: Interpolated, taps: Taps, *, by_target: bool) -> Csr:
    """The connections, with the delays that their early taps have in one call. These never leave the device."""
    connections = csr_of(kind.connections, taps.steps.device, by_target=by_target)
    delays = taps.steps.to(torch.uint8 if kind.spread <= 1 << 8 else torch.int32)
    return connections._replace(delays=connections.arrange(delays), spread=kind.spread)


def weighted(kind: Sparse | Interpolated, weight: Weight, *, by_target: bool) -> tuple[Csr, Tensor]:
    """A link's connections, and its prepared weight in their order: (connections,), or (connections, 2) for taps."""
    if isinstance(kind, Interpolated):
        connections, weights = (
            csr_of_taps(kind, weight, by_target=by_target),
            torch.stack([weight.early, weight.late], 1),
        )
    else:
        connections, weights = csr_of(kind, weight.device, by_target=by_target), weight.flatten()
    return connections, connections.arrange(weights)


def _by_target(kind: Sparse) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]:
    (starts, order), sources = kind.by_target(), kind.source_of_each().astype(index_type(kind.sources), copy=False)
    order = order.astype(np.int32 if kind.count < 1 << 31 else np.int64, copy=False)
    return starts, sources[order], None if kind.delays is None else kind.delays[order], order


def formats(links: Sequence[Csr]) -> dict[str, int]:
    """The constants of a launch's kernel, which leave out the loads of types that none of its links has."""
    return {
        "LINKS": power_of_two(max(len(links), 32)),
        "INDEX_SIZE": max(csr.indices.itemsize for csr in links),
        "DELAY_SIZE": max(0 if csr.delays is None else csr.delays.itemsize for csr in links),
    }


@triton.jit
def last_link(
    records: tl.tensor, links: tl.tensor, block: tl.tensor, FIELDS: tl.constexpr, LINKS: tl.constexpr
) -> tl.tensor:
    """The last of the links whose blocks start at or before this one."""
    link = tl.arange(0, LINKS)
    first = tl.load(records + link * FIELDS + FIRST_BLOCK, link < links, 0)
    return tl.max(tl.where((link < links) & (first <= block), link, 0))


@triton.jit
def arrays(record: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `connections` and `weights` need of a link's record."""
    return (
        address(record + INDICES, tl.uint16),
        tl.load(record + INDEX_BYTES).to(tl.int32),
        address(record + DELAYS, tl.uint8),
        tl.load(record + DELAY_BYTES).to(tl.int32),
        address(record + WEIGHTS, tl.float32),
    )


@triton.jit
def connections(
    link: tl.tuple, k: tl.tensor, inside: tl.tensor, INDEX_SIZE: tl.constexpr, DELAY_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The index and delay of connections `k`, or zeros where they are not `inside`."""
    indices, index_bytes, delays, delay_bytes, _ = link
    if INDEX_SIZE == 2:
        index = tl.load(indices + k, inside, 0).to(tl.int32)
    else:
        index = tl.load(indices + k, inside & (index_bytes == 2), 0).to(tl.int32)
        index += tl.load(indices.to(tl.pointer_type(tl.int32)) + k, inside & (index_bytes == 4), 0)
    delay = tl.zeros(k.shape, tl.int32)
    if DELAY_SIZE >= 1:
        delay += tl.load(delays + k, inside & (delay_bytes == 1), 0).to(tl.int32)
    if DELAY_SIZE == 4:
        delay += tl.load(delays.to(tl.pointer_type(tl.int32)) + k, inside & (delay_bytes == 4), 0)
    return index, delay


@triton.jit
def weights(link: tl.tuple, k: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The weight of each tap of connections `k`, or zeros where they are not `inside`. One load takes both taps."""
    if TAPS == 1:
        taps: tl.tuple = (tl.load(link[4] + k, inside, 0),)
    else:
        pair = tl.load(link[4].to(tl.pointer_type(tl.int64)) + k, inside, 0)
        taps = pair.to(tl.int32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return taps
