"""Spikes that stay compact until a window of steps is read."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from snn.inputs.draws import BLOCK, bernoulli_events
from snn.kernels.cpu.threads import parallel_map, thread_shares

_CELLS_A_THREAD = 1 << 21  # some 200 microseconds of drawing

Shape = tuple[int, ...]
"""(time, batch, channels), where the channels may have several axes."""


@dataclass(frozen=True, eq=False)
class EventStream:
    """Events as flat indices into a (time, batch, channels) array, in any order. Unless bool, repeats add up."""

    events: np.ndarray
    shape: Shape
    dtype: torch.dtype = torch.bool

    @cached_property
    def _ordered(self) -> np.ndarray:
        return np.sort(self.events)

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        events, steps, row = self.events, self.shape[0], math.prod(self.shape[1:])
        if (start, stop) != (0, steps):
            first, last = np.searchsorted(self._ordered, (start * row, stop * row))
            events = self._ordered[first:last] - start * row
        shape = (stop - start, *self.shape[1:])
        index = torch.from_numpy(events).to(device, non_blocking=True)
        if self.dtype == torch.bool and index.is_cpu:
            out = torch.from_numpy(np.empty(shape, bool)).zero_()  # NumPy asks for huge pages, which are cheaper
        else:
            out = torch.zeros(shape, dtype=self.dtype, device=device)
        if self.dtype == torch.bool:
            out.view(-1).index_fill_(0, index, True)
        else:
            out.view(-1).index_add_(0, index, torch.ones_like(index, dtype=self.dtype))
        return out


@dataclass(eq=False)
class PoissonStream:
    """Spikes drawn on demand: at each step, channel c of row b fires with float32 probability `chance[b, c]`."""

    chance: np.ndarray
    samples: np.ndarray
    """The sample index that keys each row's draws."""
    steps: int
    seed: int
    epoch: int
    first_step: int = 0
    dropout: tuple[int, float] = (0, 0.0)
    """A seed, and the chance that a channel is silent for a whole sample."""
    _held: tuple[int, EventStream] | None = field(default=None, init=False, repr=False)

    @property
    def shape(self) -> Shape:
        return self.steps, *self.chance.shape

    def draw(self, start: int, stop: int) -> EventStream:
        window = self.first_step + start, self.first_step + stop
        shares = thread_shares(len(self.samples), 1 + self.chance.size * (stop - start) // _CELLS_A_THREAD)
        room = int(1.1 * float(self.chance.sum()) * (stop - start) / len(shares))
        chance = self.chance.reshape(len(self.chance), -1)

        def draw(rows: tuple[int, int]) -> np.ndarray:
            return bernoulli_events(chance, self.samples, rows, self.seed, self.epoch, self.dropout, *window, room)

        events = np.concatenate(parallel_map(draw, shares)) if len(shares) > 1 else draw(shares[0])
        return EventStream(events, (stop - start, *self.shape[1:]))

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        if stop - start >= min(BLOCK, self.steps):
            return self.draw(start, stop).read(0, stop - start, device)
        # Each short window would draw its block again from the start, so the blocks under the last one are held.
        held = self._held
        if held is None or start < held[0] or stop > held[0] + held[1].shape[0]:
            first = start - (self.first_step + start) % BLOCK
            held = self._held = first, self.draw(first, min(stop + -(self.first_step + stop) % BLOCK, self.steps))
        return held[1].read(start - held[0], stop - held[0], device)


Value = Tensor | EventStream | PoissonStream
"""An input that is ready for `snn.Model`."""


def in_shape(value: Value, channels: tuple[int, ...]) -> Value:
    """A (time, batch, width) input with its last axis cut into `channels`, in C order. Nothing is copied."""
    if len(channels) == 1:
        return value
    if isinstance(value, Tensor):
        return value.unflatten(2, channels)
    if isinstance(value, EventStream):
        return replace(value, shape=(*value.shape[:2], *channels))
    return replace(value, chance=value.chance.reshape(-1, *channels))


def whole_tensor(value: Value, device: torch.device | str) -> Tensor:
    """Every step of an input, in its compact type."""
    return value.to(device) if isinstance(value, Tensor) else value.read(0, value.shape[0], torch.device(device))
