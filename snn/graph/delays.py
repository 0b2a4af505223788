"""Delays that differ between the connections of a projection."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.graph.connectivity import Connectivity
from snn.graph.matrices import values_at
from snn.graph.rules import Rows
from snn.graph.weights import Initializer
from snn.kernels.links.sparse import delay_type
from snn.laws import Law
from snn.settings import derive_seed
from snn.units import Quantity, ScaledMatrix, in_unit, is_sparse, nearest_steps

MOST_STEPS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Delays(Stored, stored_as="Delays"):
    """A time for each connection."""

    times: np.ndarray | Initializer
    """A law with a unit, or an array in ms: shaped [source, target], [source, 1], or like a flat weight."""
    seed: int = 0
    """Of a law's draws."""
    least_steps: int = 0
    """Shorter delays are lengthened to this. The compiler sets it to 1 on a cycle."""

    def __repr__(self) -> str:
        return repr(self.times) if isinstance(self.times, Initializer) else "{:g} to {:g} ms".format(*self.limits_ms())

    def check(self, connectivity: Connectivity, dt_ms: float, what: str) -> None:
        """Refuses times that do not fit these connections, or that can be negative."""
        if isinstance(self.times, Initializer):
            if self._law(what).limits[0] < 0:
                raise SnnError(f"{what}: {self.times!r} can give negative times; clip it, as with low=0 * snn.ms")
        else:
            shapes = {(connectivity.sources, connectivity.targets): "[source, target]"}
            shapes |= {(connectivity.sources, 1): "[source, 1]"}
            if self.times.shape not in shapes and self.times.shape != connectivity.weight_shape:
                expected = {connectivity.weight_shape: "[connection]"} | shapes
                listed = " or ".join(f"{shape} as {axes}" for shape, axes in expected.items())
                raise SnnError(f"{what}: expected one time, or the shape {listed}; got {self.times.shape}")
        shortest, longest = self.limits_ms()
        if not 0 <= shortest <= longest <= MOST_STEPS * dt_ms:
            limit = f"non-negative times of at most {MOST_STEPS:,} steps"
            raise SnnError(f"{what}: expected {limit}, got {shortest:g} to {longest:g} ms")

    def _law(self, what: str = "a delay") -> Law:
        assert isinstance(self.times, Initializer)
        return self.times.law_in("ms", what)

    def limits_ms(self) -> tuple[float, float]:
        """The range that every time lies in. This draws nothing."""
        if isinstance(self.times, Initializer):
            return self._law().limits
        return (float(self.times.min()), float(self.times.max())) if self.times.size else (0.0, 0.0)

    def limits(self, dt_ms: float) -> tuple[int, int]:
        """The same range, in the whole steps that run."""
        shortest, longest = self.whole_steps(np.array(self.limits_ms()), dt_ms)
        return int(shortest), int(longest)

    def whole_steps(self, times_ms: np.ndarray, dt_ms: float) -> np.ndarray:
        return np.maximum(nearest_steps(times_ms, dt_ms), self.least_steps)

    def itemsize(self, dt_ms: float) -> int:
        """The most bytes that a connection's delay takes."""
        shortest, longest = self.limits(dt_ms)
        return np.dtype(delay_type(longest - shortest)).itemsize

    def steps(self, rows: Rows, dt_ms: float) -> tuple[int, np.ndarray | None]:
        """The shortest delay, and each connection's steps beyond it in the order of `rows`, unless all are equal."""
        base, longest = self.limits(dt_ms)
        dtype, count = delay_type(longest - base), len(rows.targets)
        if base == longest or not count:
            return base, None

        def beyond_base(times_ms: np.ndarray) -> np.ndarray:
            return (self.whole_steps(times_ms, dt_ms) - base).astype(dtype)

        if isinstance(self.times, Initializer):
            extra = self._law().fill(np.empty(count, dtype), self.seed, beyond_base)
        elif self.times.ndim == 1:
            extra = beyond_base(self.times)[slice(None) if rows.places is None else rows.places]
        elif self.times.shape[1] == 1:
            extra = np.repeat(beyond_base(self.times[:, 0]), np.diff(rows.starts))
        else:
            extra = beyond_base(self.times)[rows.sources(), rows.targets]
        least, most = int(extra.min()), int(extra.max())
        extra -= least
        return base + least, extra.astype(delay_type(most - least), copy=False) if most > least else None


def steps_around(low_ms: float, high_ms: float, dt_ms: float) -> tuple[int, int]:
    """The nearest whole steps, at least one apart, that enclose a range of times. A learned delay reads these."""
    shortest = math.floor(low_ms / dt_ms + 1e-9)
    return shortest, max(shortest + 1, math.ceil(high_ms / dt_ms - 1e-9))


def delays_from_keyword(
    delay: Any, connectivity: Connectivity, dt_ms: float, seed: int, what: str
) -> tuple[float | None, Delays | None]:
    """What `connect(delay=)` asks for: one time in ms for all connections, or one for each."""
    what = f"the delay of {what}"
    if delay is None:
        return None, None
    if isinstance(delay, Initializer):
        delays = Delays(delay, derive_seed(seed, "delay"))
    else:
        if isinstance(delay, ScaledMatrix):
            delay = Quantity(values_at(delay, connectivity, what), delay.factor.unit)
        elif is_sparse(delay):
            raise SnnError(f"{what}: expected times with their unit, such as matrix * snn.ms")
        times = in_unit(delay, "ms", what)
        if not isinstance(times, np.ndarray):
            if times < 0:
                raise SnnError(f"{what}: expected a non-negative time, got {delay!r}")
            return times, None
        delays = Delays(times)
    delays.check(connectivity, dt_ms, what)
    return None, delays
