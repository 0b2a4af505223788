"""A batch of a snapshot's events. One pass on the model's device shifts them, drops some and makes the spikes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.inputs.draws import DROPOUT, sample_keys
from snn.inputs.hashing import uniform
from snn.inputs.threads import for_rows
from snn.inputs.transfer import encodes_with_triton, send
from snn.kernels.cache import jit

_NUMPY_TYPES = {torch.bool: np.bool_, torch.uint8: np.uint8, torch.float32: np.float32}


def channel_bits(width: int) -> int:
    """An event is stored as `step << channel_bits | channel`, which needs no division to take apart."""
    return (width - 1).bit_length()


@jit
def _scatter(
    out: np.ndarray,
    events: np.ndarray,
    spans: np.ndarray,
    offsets: np.ndarray,
    bits: int,
    keys: np.ndarray,
    dropout: float,
    rows: tuple[int, int],
) -> None:
    """Fill these rows of a (steps, batch, width) array. A row is cleared just before, so that it is in the cache."""
    steps, batch, width = out.shape
    flat, kept = out.reshape(-1), np.ones(width, out.dtype)
    for row in range(rows[0], rows[1]):
        for channel in range(np.uint64(width if dropout else 0)):
            kept[channel] = uniform(keys[row], channel) >= dropout
        for step in range(steps):
            out[step, row] = 0
        own = events[spans[row, 0] : spans[row, 1]]
        first, last = np.searchsorted(own, -offsets[row] << bits), np.searchsorted(own, steps - offsets[row] << bits)
        origin, low = (offsets[row] * batch + row) * width, (1 << bits) - 1
        for event in own[first:last]:
            flat[np.uint64(origin + (event >> bits) * (batch * width) + (event & low))] += kept[np.uint64(event & low)]


@dataclass(frozen=True, eq=False)
class SampleEvents:
    """Some samples of a sorted table of events. Unless the type is bool, events in one place add up."""

    events: np.ndarray
    spans: np.ndarray
    """(batch, 2): where each row's events start and stop in the table."""
    offsets: np.ndarray
    """What to add to the steps of each row's events. Those that then lie outside the run are lost."""
    samples: np.ndarray
    epoch: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bool
    dropout: tuple[int, float] = (0, 0.0)
    """A seed, and the chance that a channel is silent for a whole sample."""

    @property
    def dropout_keys(self) -> np.ndarray:
        return sample_keys(self.dropout[0], self.epoch, DROPOUT, self.samples)

    def compact(self) -> "SampleEvents":
        """The same batch, with a table that holds only its own events."""
        lengths = self.spans[:, 1] - self.spans[:, 0]
        ends = lengths.cumsum()
        events = np.concatenate([self.events[first:last] for first, last in self.spans.tolist()])
        return replace(self, events=events, spans=np.stack([ends - lengths, ends], 1))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.compact())  # A loader's process must not send the whole dataset with every batch.

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        if encodes_with_triton(torch.device(device)):
            from snn.inputs.gpu import scatter_events

            return scatter_events(self, start, stop, torch.device(device))
        width = math.prod(self.shape[2:])
        out: np.ndarray = np.empty((stop - start, len(self.samples), width), _NUMPY_TYPES[self.dtype])
        given = self.events, self.spans, self.offsets - start, channel_bits(width), self.dropout_keys, self.dropout[1]
        for_rows(lambda rows: _scatter(out, *given, rows), len(self.samples), out.size)
        return send(out.reshape(stop - start, *self.shape[1:]), device)
