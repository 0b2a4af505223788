"""Probability laws whose draws are a function of a key alone: the same in every release, on any machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from snn.errors import SnnError

_BLOCK = 1024
"""Each run of this many values has its own stream. Stored seeds rely on this number, so it can never change."""

_BLOCKS_AT_ONCE = 32  # keeps the temporaries in the processor's cache

_FARTHEST_NORMAL = 6.7
"""No normal draw lies this many standard deviations from its mean, because it starts from 31 random bits."""


@dataclass(frozen=True)
class Law:
    """`offset + spread * x`, clipped to `[low, high]`, where `x` is standard normal or uniform on [0, 1)."""

    family: Literal["normal", "uniform"]
    offset: float
    spread: float
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        numbers = (self.offset, self.spread, self.low or 0.0, self.high or 0.0)
        if self.family not in ("normal", "uniform") or self.spread < 0 or not all(map(math.isfinite, numbers)):
            raise SnnError(f"{self!r} is not a law that this release can draw from")

    def clipped(self, low: float | None, high: float | None) -> "Law":
        """This law, clipped to these bounds as well."""
        lows, highs = ([x for x in pair if x is not None] for pair in ((self.low, low), (self.high, high)))
        return replace(self, low=max(lows, default=None), high=min(highs, default=None))

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that can be drawn."""
        ends = (-_FARTHEST_NORMAL, _FARTHEST_NORMAL) if self.family == "normal" else (0.0, 1.0)
        least, greatest = self._values(np.array(ends))
        return float(least), float(greatest)

    @property
    def median(self) -> float:
        return float(self._values(np.array([0.0 if self.family == "normal" else 0.5]))[0])

    def fill(self, out: np.ndarray, key: int, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """Draws into the flat array `out` on all threads, a piece at a time, and returns it.

        Args:
            key: Names the stream, from 0 to 2**63.
            convert: Applied to each piece of float64 values before it is stored.
        """
        # Only now, since these import Numba.
        from snn.inputs.draws import uniforms
        from snn.inputs.noise import fill_normal
        from snn.kernels.cpu.threads import parallel_map, thread_shares

        def fill_blocks(share: tuple[int, int]) -> None:
            for first in range(*share, _BLOCKS_AT_ONCE):
                stop = min(first + _BLOCKS_AT_ONCE, share[1])
                if self.family == "normal":
                    fill_normal(x := np.empty((stop - first, 1, _BLOCK), np.float32), key, first)
                else:
                    x = uniforms(key, 0, 0, np.arange(first, stop), _BLOCK)
                piece = out[first * _BLOCK : stop * _BLOCK]
                piece[:] = convert(self._values(x.ravel()[: len(piece)]))

        if blocks := -(-len(out) // _BLOCK):
            parallel_map(fill_blocks, thread_shares(blocks, 1 + blocks // _BLOCKS_AT_ONCE))
        return out

    def _values(self, x: np.ndarray) -> np.ndarray:
        values = np.multiply(x, self.spread, dtype=np.float64)
        values += self.offset
        return values if self.low is None and self.high is None else values.clip(self.low, self.high, out=values)


class Distribution:
    """What a user writes to have values drawn, such as `snn.Normal`. Delays and models' constants take one."""

    def law_in(self, unit: str, what: str, *, bare: bool = False) -> Law:
        """The law of its values in `unit`. Plain numbers pass only if `bare`, or if the unit is "1"."""
        raise NotImplementedError
