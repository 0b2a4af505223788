"""Spikes that stay compact until a window of steps is read."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from snn.inputs.draws import BLOCK, DROPOUT, SPIKES, bernoulli_events, bernoulli_spikes, sample_keys
from snn.inputs.sample_events import SampleEvents
from snn.inputs.threads import for_rows
from snn.inputs.transfer import encodes_with_triton, send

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
        index = send(events, device)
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
    _sent: Tensor | None = field(default=None, init=False, repr=False)
    _held: tuple[int, EventStream] | None = field(default=None, init=False, repr=False)

    @property
    def shape(self) -> Shape:
        return self.steps, *self.chance.shape

    def draw(self, start: int, stop: int) -> EventStream:
        window = self.first_step + start, self.first_step + stop
        chance = self.chance.reshape(len(self.chance), -1)

        def draw(rows: tuple[int, int]) -> np.ndarray:
            room = int(1.1 * float(chance[slice(*rows)].sum()) * (stop - start))
            return bernoulli_events(chance, self.samples, rows, self.seed, self.epoch, self.dropout, *window, room)

        parts = for_rows(draw, len(chance), chance.size * (stop - start))
        return EventStream(np.concatenate(parts) if len(parts) > 1 else parts[0], (stop - start, *self.shape[1:]))

    def whole(self) -> Tensor:
        """Every step, on the CPU. It is quicker than `read`, since it makes no list of the batch's events."""
        chance, settings = self.chance.reshape(len(self.chance), -1), (self.seed, self.epoch, self.dropout)
        out = np.empty((self.steps, *chance.shape), bool)
        for_rows(
            lambda rows: bernoulli_spikes(out, chance, self.samples, rows, *settings, self.first_step),
            len(chance),
            out.size,
        )
        return torch.from_numpy(out.reshape(self.shape))

    def _read_with_triton(self, start: int, stop: int, device: torch.device) -> Tensor:
        from snn.inputs.gpu import draw_poisson

        if self._sent is None or self._sent.device != device:
            self._sent = send(np.ascontiguousarray(self.chance.reshape(len(self.chance), -1)), device)
        keys = sample_keys(self.seed, self.epoch, SPIKES, self.samples)
        dropout = sample_keys(self.dropout[0], self.epoch, DROPOUT, self.samples), self.dropout[1]
        spikes = draw_poisson(self._sent, keys, *dropout, self.first_step + start, self.first_step + stop)
        return spikes.view(stop - start, *self.shape[1:])

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        if encodes_with_triton(torch.device(device)):
            return self._read_with_triton(start, stop, torch.device(device))
        if stop - start >= min(BLOCK, self.steps):
            return self.draw(start, stop).read(0, stop - start, device)
        # Each short window would draw its block again from the start, so the blocks under the last one are held.
        held = self._held
        if held is None or start < held[0] or stop > held[0] + held[1].shape[0]:
            first = start - (self.first_step + start) % BLOCK
            held = self._held = first, self.draw(first, min(stop + -(self.first_step + stop) % BLOCK, self.steps))
        return held[1].read(start - held[0], stop - held[0], device)


@dataclass(frozen=True, eq=False)
class AugmentedArray:
    """(time, batch, width) values, which are shifted and masked once they are on the device."""

    values: Tensor
    shifts: np.ndarray
    kept: np.ndarray
    """(batch, width): the channels that are not dropped."""
    shape: Shape

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        reach = int(np.abs(self.shifts).max())
        first = max(0, start - reach)
        values = shifted(send(self.values[first : stop + reach], device), send(self.shifts, device))
        return (values[start - first : stop - first] * send(self.kept, device)).unflatten(2, self.shape[2:])


def shifted(values: Tensor, shifts: Tensor) -> Tensor:
    """(time, batch, ...) values, with each sample later by its shift. Zeros fill the steps that it leaves."""
    steps, batch = values.shape[:2]
    origin = torch.arange(steps, device=values.device)[:, None] - shifts
    inside = ((origin >= 0) & (origin < steps)).view(steps, batch, *[1] * (values.dim() - 2))
    return values[origin % steps, torch.arange(batch, device=values.device)] * inside


Value = Tensor | EventStream | PoissonStream | SampleEvents | AugmentedArray
"""An input that is ready for `snn.Model`."""


def in_shape(value: Value, channels: tuple[int, ...]) -> Value:
    """A (time, batch, width) input with its last axis cut into `channels`, in C order. Nothing is copied."""
    if len(channels) == 1:
        return value
    if isinstance(value, Tensor):
        return value.unflatten(2, channels)
    if isinstance(value, PoissonStream):
        return replace(value, chance=value.chance.reshape(-1, *channels))
    return replace(value, shape=(*value.shape[:2], *channels))


def whole_tensor(value: Value, device: torch.device | str) -> Tensor:
    """Every step of an input, in its compact type."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, PoissonStream) and torch.device(device).type == "cpu":
        return value.whole()
    return value.read(0, value.shape[0], torch.device(device))
