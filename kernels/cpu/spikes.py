"""Spikes that are stored as bits, and lists of spikes.

A signal that only sparse links read takes one bit a cell, since its readers spend their time looking for its events.
Its rows are then int64 words, with cell `k` in bit `k % 64` of word `k // 64`.
"""

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cache import jit
from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.records import BITS, BOOLEANS
from snn.kernels.cpu.rows import nonzero_bits
from snn.kernels.fused.padding import ceil_div
from snn.kernels.links import Sparse
from snn.kernels.program import Name, Program

WORDS = torch.int64
"""The type of a buffer that holds bits."""


def read_as_events(program: Program) -> frozenset[Name]:
    """The signals that sparse links read, or that are listed, and that no other link reads."""
    links = program.links.values()
    sparse, other = ({link.source for link in links if (type(link.kind) is Sparse) == side} for side in (True, False))
    return frozenset((sparse | {*program.listed}) - other - {*program.inputs})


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
    return torch.from_numpy(_list(rows.data_ptr(), element, (*rows.shape[:2], width), strides, first_step))


@jit
def _list(
    address: int, element: int, shape: tuple[int, int, int], strides: tuple[int, int], first_step: int
) -> np.ndarray:
    """It counts first. Spikes are random, so neither pass over a row's words branches on them."""
    (steps, batch, width), count = shape, 0
    for step in range(steps):
        for sample in range(batch):
            for first in range(0, width, 64):
                row = address + step * strides[0] + sample * strides[1]
                count += simd.count_bits(nonzero_bits(row, first, width, element))
    events, words, firsts = (
        np.empty((3, count), np.int32),
        np.empty(width // 64 + 2, np.int64),
        np.empty(width // 64 + 2, np.int64),
    )
    count = 0
    for step in range(steps):
        for sample in range(batch):
            row, found = address + step * strides[0] + sample * strides[1], np.uint64(0)
            for first in range(0, width, 64):
                words[found], firsts[found] = nonzero_bits(row, first, width, element), first
                found += np.uint64(words[found] != 0)
            for i in range(found):
                bits = words[i]
                while bits:
                    events[0, count], events[1, count] = first_step + step, sample
                    events[2, count] = firsts[i] + simd.lowest_bit(bits)
                    count, bits = count + 1, bits & (bits - 1)
    return events
