"""Shapes in time for an injected current or a Poisson rate.

Every number of a stimulus may be an array that broadcasts to (samples, cells): (cells,), (samples, 1) or both.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.graph.weights import LARGEST
from snn.units import Quantity, describe, finite, in_unit, ms, nearest_steps, scalar


class Term(NamedTuple):
    """A stimulus is the sum of `course * amplitude` over its terms. Each axis but time may have the length 1."""

    course: np.ndarray
    """(time, samples, cells)"""
    amplitude: np.ndarray
    """(samples, cells)"""


@dataclass(frozen=True, eq=False, repr=False)
class Stimulus(Stored, ABC):
    """A value that acts from `start` until just before `stop`, both rounded to whole steps, and is otherwise zero."""

    start: Quantity = field(default=0 * ms, kw_only=True)
    stop: Quantity | None = field(default=None, kw_only=True)
    """By default it lasts to the end of the run."""

    plain: ClassVar[tuple[str, ...]] = ()
    """The fields that have no unit."""

    def __post_init__(self) -> None:
        for name in self.plain:
            object.__setattr__(self, name, finite(getattr(self, name), f"{type(self).__name__}({name}=)"))

    def __repr__(self) -> str:
        given = {f.name: getattr(self, f.name) for f in sorted(fields(self), key=lambda f: bool(f.kw_only))}
        defaults = {f.name: f.default for f in fields(self)}
        shown = (
            f"{name}={describe(value) if name in self.plain else repr(value)}"
            for name, value in given.items()
            if isinstance(value, np.ndarray) or value != defaults[name]
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @abstractmethod
    def _terms(self, elapsed: np.ndarray, dt_ms: float, unit: str, what: str) -> list[tuple[Any, np.ndarray]]:
        """Courses and amplitudes, at these (time, samples, cells) numbers of steps since the start."""

    @abstractmethod
    def limits(self, unit: str) -> tuple[float, float]:
        """The range of its values while it acts."""

    def _grid(self, name: str, unit: str, what: str = "") -> np.ndarray:
        """A field in `unit`, as (samples, cells)."""
        value, what = getattr(self, name), f"the {name} of {what}"
        grid = np.atleast_2d(value if name in self.plain else in_unit(value, unit, what))
        if grid.ndim > 2 or not grid.size:
            raise SnnError(
                f"{what}: expected one value, or (cells,), (samples, 1) or (samples, cells); got {grid.shape}"
            )
        return grid

    def _steps(self, name: str, dt_ms: float, what: str) -> np.ndarray:
        return nearest_steps(self._grid(name, "ms", what), dt_ms)

    def terms(self, first: int, end: int, dt_ms: float, unit: str, what: str = "a stimulus") -> list[Term]:
        """For the steps from `first` until `end` of the whole run. Each step has the value of its beginning."""
        steps = np.arange(first, end, dtype=np.float64)[:, None, None]
        elapsed = steps - self._steps("start", dt_ms, what)
        acts = elapsed >= 0 if self.stop is None else (elapsed >= 0) & (steps < self._steps("stop", dt_ms, what))
        return [Term(np.where(acts, course, 0.0), x) for course, x in self._terms(elapsed, dt_ms, unit, what)]

    def samples(self, dt_ms: float, unit: str) -> int:
        """How many samples it has values for. With 1, it fits any batch."""
        return max(max(course.shape[1], len(amplitude)) for course, amplitude in self.terms(0, 1, dt_ms, unit))

    def check(self, cells: int, dt_ms: float, unit: str, what: str) -> None:
        """Refuses a stimulus that is in another unit, that never acts, or whose arrays do not fit so many cells."""
        shapes = self._shapes()
        for name, shape in shapes.items():
            if len(shape) <= 2 and shape[-1] not in (1, cells):
                raise SnnError(
                    f"the {name} of {what} has {shape[-1]:,} values for {cells:,} cells; "
                    "for a value in each sample, shape it (samples, 1)"
                )
        if len(samples := {shape[0] for shape in shapes.values() if len(shape) == 2} - {1}) > 1:
            raise SnnError(f"{what}: its arrays are for different numbers of samples, {sorted(samples)}")
        start = self._steps("start", dt_ms, what)
        if self._grid("start", "ms").min() < 0:
            raise SnnError(f"the start of {what}: expected a non-negative time, got {self.start!r}")
        if self.stop is not None and (self._steps("stop", dt_ms, what) <= start).any():
            raise SnnError(
                f"{what} must stop at least one step ({dt_ms:g} ms) after it starts; "
                f"got start={self.start!r} and stop={self.stop!r}"
            )
        self.terms(0, 1, dt_ms, unit, what)
        if max(map(abs, self.limits(unit))) > LARGEST:
            raise SnnError(f"{what}: expected finite float32 values, got {self!r}")

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The (samples, cells) of each field."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {
            name: np.shape(getattr(value, "value", 0) if name not in self.plain else value) or (1,)
            for name, value in values.items()
        }


@dataclass(frozen=True, eq=False, repr=False)
class Step(Stimulus, stored_as="Step"):
    """A constant `amplitude`."""

    amplitude: Quantity

    def _terms(self, elapsed: np.ndarray, dt_ms: float, unit: str, what: str) -> list[tuple[Any, np.ndarray]]:
        return [(1.0, self._grid("amplitude", unit, what))]

    def limits(self, unit: str) -> tuple[float, float]:
        return _range(self._grid("amplitude", unit))


@dataclass(frozen=True, eq=False, repr=False)
class Ramp(Stimulus, stored_as="Ramp"):
    """A straight line from `initial` at `start` to `final` at `stop`."""

    initial: Quantity
    final: Quantity

    def _terms(self, elapsed: np.ndarray, dt_ms: float, unit: str, what: str) -> list[tuple[Any, np.ndarray]]:
        if self.stop is None:
            raise SnnError(f"{what}: a Ramp needs stop=, the time at which it reaches its final value")
        share = elapsed / (self._steps("stop", dt_ms, what) - self._steps("start", dt_ms, what))
        return [(1 - share, self._grid("initial", unit, what)), (share, self._grid("final", unit, what))]

    def limits(self, unit: str) -> tuple[float, float]:
        return _range(self._grid("initial", unit), self._grid("final", unit))


@dataclass(frozen=True, eq=False, repr=False)
class Sinusoid(Stimulus, stored_as="Sinusoid"):
    """`offset + amplitude * sin(2 pi frequency (t - start) + phase)`, with the phase in radians."""

    amplitude: Quantity
    frequency: Quantity
    offset: Quantity | None = field(default=None, kw_only=True)
    phase: Any = field(default=0.0, kw_only=True)

    plain = ("phase",)

    def _terms(self, elapsed: np.ndarray, dt_ms: float, unit: str, what: str) -> list[tuple[Any, np.ndarray]]:
        cycles = self._grid("frequency", "kHz", what) * dt_ms
        if not 0 <= cycles.min() <= cycles.max() < 0.5:
            raise SnnError(
                f"the frequency of {what}: steps of {dt_ms:g} ms can show from 0 to below {500 / dt_ms:g} Hz, "
                f"got {self.frequency!r}"
            )
        wave = np.sin(2 * math.pi * cycles * elapsed + self._grid("phase", "1", what))
        offset = [] if self.offset is None else [(1.0, self._grid("offset", unit, what))]
        return [(wave, self._grid("amplitude", unit, what)), *offset]

    def limits(self, unit: str) -> tuple[float, float]:
        offset, size = 0.0 if self.offset is None else self._grid("offset", unit), abs(self._grid("amplitude", unit))
        return _range(offset - size, offset + size)


@dataclass(frozen=True, eq=False, repr=False)
class Sampled(Stimulus, stored_as="Sampled"):
    """`scale` times each of `values` in turn, and zero after the last.

    The values are shaped (time,), (time, cells) or (time, samples, cells). Each lasts `interval`, by default one step.
    """

    values: Quantity
    interval: Quantity | None = field(default=None, kw_only=True)
    scale: Any = field(default=1.0, kw_only=True)

    plain = ("scale",)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super()._shapes()
        return shapes | {"values": shapes["values"][1:] or (1,), "interval": (1,)}

    def check(self, cells: int, dt_ms: float, unit: str, what: str) -> None:
        values = np.asarray(in_unit(self.values, unit, f"the values of {what}"))
        if not 1 <= values.ndim <= 3 or not values.size:
            expected = "(time,), (time, cells) or (time, samples, cells)"
            raise SnnError(f"the values of {what}: expected the shape {expected}, got {values.shape}")
        super().check(cells, dt_ms, unit, what)

    def _terms(self, elapsed: np.ndarray, dt_ms: float, unit: str, what: str) -> list[tuple[Any, np.ndarray]]:
        interval = dt_ms if self.interval is None else scalar(self.interval, "ms", f"the interval of {what}")
        if interval < dt_ms * (1 - 1e-9):
            raise SnnError(
                f"the interval of {what}: steps of {dt_ms:g} ms would skip values that are {interval:g} ms apart; "
                "average them first, or use a smaller dt"
            )
        values = self.values.value
        values = values.reshape(len(values), *(1,) * (3 - values.ndim), *values.shape[1:])
        index = np.floor(elapsed * (dt_ms / interval) + 1e-9).clip(0, len(values)).astype(np.int64)
        course = np.take_along_axis(values, index.clip(max=len(values) - 1), 0) * (index < len(values))
        return [(course, self._grid("scale", "1", what) * self._unit_size(unit))]

    def _unit_size(self, unit: str) -> float:
        """Converting the amplitude in place of the values spares a copy of them for each chunk of a run."""
        return scalar(Quantity(1.0, self.values.unit), unit, "the values")

    def limits(self, unit: str) -> tuple[float, float]:
        ends = np.outer(_range(self.values.value), _range(self._grid("scale", "1")))
        return _range(ends * self._unit_size(unit))


def _range(*arrays: np.ndarray) -> tuple[float, float]:
    return min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)


def as_stimulus(value: Any, cells: int, dt_ms: float, unit: str, what: str) -> Stimulus:
    """A checked stimulus. A quantity stands for a `Step` that lasts the whole run."""
    stimulus = Step(value) if isinstance(value, Quantity) else value
    if not isinstance(stimulus, Stimulus):
        raise SnnError(f"{what}: expected a quantity or a stimulus, such as snn.Step(2 * snn.{unit}), got {value!r}")
    stimulus.check(cells, dt_ms, unit, what)
    return stimulus
