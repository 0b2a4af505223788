"""Spikes that are stored as bits, and lists of spikes.

A signal that only sparse, plastic and select links read takes one bit a cell, since its readers spend their time
looking for its events. Its rows are then int64 words, with cell `k` in bit `k % 64` of word `k // 64`.
"""

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cache import jit
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.records import BITS, BOOLEANS
from snn.kernels.cpu.rows import list_spikes
from snn.kernels.cpu.threads import parallel_map, thread_shares
from snn.kernels.fused.padding import ceil_div
from snn.kernels.links import Plastic, Select, Sparse
from snn.kernels.program import Name, Program

_BYTES_A_THREAD = 1 << 20

WORDS = torch.int64
"""The type of a buffer that holds bits."""


def read_as_events(program: Program) -> frozenset[Name]:
    """The signals that sparse, plastic or select links read as spikes, or that are listed, and no other link reads."""
    links, kinds = program.links.values(), (Sparse, Plastic, Select)
    sparse, other = ({link.source for link in links if (type(link.kind) in kinds) == side} for side in (True, False))
    fired = {kind.fired for kind in program.plastic.values()}
    return frozenset((sparse | fired | {*program.listed}) - other - {*program.inputs})


def words_in(width: int) -> int:
    """Of a row of bits, in whole cache lines."""
    return ceil_div(width, 8 * VECTOR) * VECTOR // 8


def pack(rows: Tensor, spikes: Tensor) -> None:
    """Stores (time, batch, width) values in rows of bits."""
    packed = np.packbits(spikes.detach().numpy() != 0, axis=-1, bitorder="little")
    rows.numpy().view(np.uint8)[..., : packed.shape[-1]] = packed


def unpack(rows: Tensor, width: int) -> Tensor:
    """Rows of bits as (time, batch, width) booleans."""
    return torch.from_numpy(np.unpackbits(rows.numpy().view(np.uint8), -1, width, bitorder="little").view(bool))


def spike_events(rows: Tensor, width: int, first_step: int) -> Tensor:
    """`kernels.events.events_in` for rows of booleans or of bits, several times as fast."""
    element, strides = BITS if rows.dtype == WORDS else BOOLEANS, tuple(rows.itemsize * n for n in rows.stride()[:2])

    def list_steps(steps: tuple[int, int]) -> np.ndarray:
        first, end = steps
        return _list(rows[first].data_ptr(), element, (end - first, rows.shape[1], width), strides, first_step + first)

    parts = parallel_map(list_steps, thread_shares(len(rows), 1 + rows.nbytes // _BYTES_A_THREAD))
    return torch.from_numpy(np.concatenate(parts)).T


@jit
def _list(
    address: int, element: int, shape: tuple[int, int, int], strides: tuple[int, int], first_step: int
) -> np.ndarray:
    steps, batch, width = shape
    cells, events, count = np.empty(width + 512, np.int32), np.empty((1024, 3), np.int32), 0
    for step in range(steps):
        for sample in range(batch):
            found = list_spikes(cells, address + step * strides[0] + sample * strides[1], width, element)
            while count + found > len(events):
                events = np.concatenate((events, np.empty_like(events)))
            for e in range(found):
                events[count + e, 0], events[count + e, 1], events[count + e, 2] = first_step + step, sample, cells[e]
            count += found
    return events[:count]
