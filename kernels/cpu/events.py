"""Lists the spikes of a signal's buffer, several times as fast as PyTorch's `nonzero`."""

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cache import jit
from snn.kernels.cpu import simd
from snn.kernels.cpu.records import BOOLEANS
from snn.kernels.cpu.rows import nonzero_bits


def spike_events(rows: Tensor, first_step: int) -> Tensor:
    """`kernels.events.events_in` for booleans whose cells lie next to each other."""
    return torch.from_numpy(_list(rows.data_ptr(), tuple(rows.shape), rows.stride(), first_step)).T


@jit
def _list(address: int, shape: tuple[int, int, int], strides: tuple[int, int, int], first_step: int) -> np.ndarray:
    steps, batch, width = shape
    events, count = np.empty((width + 1024, 3), np.int32), 0
    for step in range(steps):
        for sample in range(batch):
            if count + width > len(events):
                events = np.concatenate((events, np.empty_like(events)))
            count = _list_row(
                events, count, address + step * strides[0] + sample * strides[1], width, first_step + step, sample
            )
    return events[:count].copy()


@jit
def _list_row(events: np.ndarray, count: int, row: int, width: int, step: int, sample: int) -> int:
    for first in range(0, width, 64):
        bits = nonzero_bits(row, first, width, np.int64(BOOLEANS))
        while bits:
            events[count, 0], events[count, 1], events[count, 2] = step, sample, first + simd.lowest_bit(bits)
            count, bits = count + 1, bits & (bits - 1)
    return count
