"""Running totals over the values of a signal. Their size does not depend on the number of steps or samples."""

import torch
from torch import Tensor

from snn.errors import SnnError

WINDOW_VALUES = 2**23
"""How many values are looked at in one go. Below 2**24, a count in float32 is exact."""


class Zeros:
    """Counts a signal's values, and those that are not zero."""

    def __init__(self, name: str) -> None:
        self.name, self.values, self.nonzero = name, 0, 0

    def count(self, x: Tensor, valid: Tensor | None) -> None:
        """`x` is (time, batch, width), and `valid` is (time, batch) or None."""
        if x.is_floating_point() and not x.sum(dtype=torch.float32).isfinite():
            raise SnnError(f"profile: {self.name!r} is not finite, so the network diverged or its input holds NaN")
        self.values += x.numel() if valid is None else int(valid.sum()) * x.shape[2]
        self.nonzero += int(x.count_nonzero() if valid is None else x.count_nonzero(2)[valid].sum())


class Activity(Zeros):
    """Also counts how many values of each source arrive after each of these delays."""

    def __init__(self, name: str, width: int, delays: range = range(1)) -> None:
        super().__init__(name)
        self.width, self.delays = width, delays
        self.only_spikes = True
        """Whether every value was -1, 0 or 1, and so needs no multiplication."""
        self._arrivals = torch.zeros(len(delays), width, dtype=torch.float64, device="cpu")

    @property
    def rows(self) -> int:
        """The steps that were counted, summed over the samples."""
        return self.values // self.width

    def arrivals(self, shortest: int = 0, longest: int = 0) -> Tensor:
        """(delays, width): how often each source's value reached a counted step, after each delay in this range."""
        return self._arrivals[shortest - self.delays.start : longest + 1 - self.delays.start]

    def add(self, x: Tensor, valid: Tensor | None = None, past: Tensor | None = None) -> Tensor:
        """Counts (time, batch, ...) values, and returns the `past` for the steps that follow.

        Args:
            valid: (time, batch), true at the steps that count. By default, all.
            past: The values of earlier steps, oldest first. By default there were none.
        """
        batch, lag = x.shape[1], self.delays[-1]
        tail = x.new_zeros(lag, batch, self.width, dtype=torch.bool)
        if past is not None and (known := min(lag, len(past))):
            tail[-known:] = past[-known:].flatten(2) != 0
        length = max(1, WINDOW_VALUES // (batch * self.width))
        for start in range(0, len(x), length):
            values = x[start : start + length].reshape(-1, batch, self.width)
            tail = self._add_window(values, None if valid is None else valid[start : start + length], tail)
        return tail

    def _add_window(self, x: Tensor, valid: Tensor | None, tail: Tensor) -> Tensor:
        steps, lag, active = len(x), len(tail), x != 0
        self.count(x, valid)
        if self.only_spikes and x.dtype != torch.bool:
            others = (x.abs() != active).any(2)
            self.only_spikes = not (others if valid is None else others & valid).any()
        active = torch.cat([tail, active]) if lag else active
        # Without a mask all samples count alike, so they can be added up first.
        sent = active.sum(1, keepdim=True, dtype=torch.float32) if valid is None else active.float()
        counted = sent.new_ones(steps) if valid is None else valid.flatten().float()
        with torch.autocast(x.device.type, enabled=False):
            found = [counted @ sent[lag - delay : lag - delay + steps].flatten(0, 1) for delay in self.delays]
        self._arrivals += torch.stack(found).cpu()
        return active[steps:].clone()
