"""The constants of a model: their units, their valid range, and whether they are learned."""

import math
from dataclasses import MISSING, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from snn.errors import SnnError
from snn.laws import Distribution, Law
from snn.storage import check_size
from snn.units import Quantity, as_regular, describe, magnitude, scalar


@dataclass(frozen=True)
class Learnable:
    """Makes a constant a parameter, one per neuron, that starts at `value` and stays within `[low, high]`."""

    value: Any
    low: Any = None
    high: Any = None


@dataclass(frozen=True, repr=False)
class Drawn:
    """A constant that is drawn for each cell. Until a population or a projection takes it, it has no cells."""

    law: Law
    """In the constant's unit."""
    size: int | None = None
    seed: int = 0

    def __repr__(self) -> str:
        law = self.law
        numbers = (law.offset, law.spread if law.family == "normal" else law.offset + law.spread)
        bounds = [f"{name}={bound:g}" for name, bound in (("low", law.low), ("high", law.high)) if bound is not None]
        return f"{law.family.title()}({', '.join([*map(describe, numbers), *bounds])})"

    @cached_property
    def value(self) -> float | np.ndarray:
        """One value for each cell, or the median while there are no cells."""
        if self.size is None:
            return self.law.median
        check_size(f"the constants drawn from {self!r}", 4 * self.size)
        return self.law.fill(np.empty(self.size), self.seed)


Value = float | tuple[float, ...] | np.ndarray | Quantity | Distribution | Drawn | Learnable | None
"""What a constant may be given as."""

WEIGHT = "weight"
"""The unit of a plasticity rule's constant that is measured as its projection's weights are."""

Sign = Literal["positive", "non-negative", "fraction"] | None
"""A constant's valid range. A fraction lies from 0 to 1."""


@dataclass(frozen=True)
class ConstantRule:
    """What one constant accepts."""

    unit: str
    sign: Sign
    steps: bool
    learnable: bool

    def check(self, value: Any, name: str, what: str) -> Value:
        """`value` in its stored form: converted to the constant's unit, as a plain number if the name holds it."""
        if self.unit == WEIGHT:  # which unit that is becomes known when a projection takes the rule
            number = replace(self, unit="1").check(value.value if isinstance(value, Quantity) else value, name, what)
            return value if isinstance(value, Quantity) else number
        bare = self._is_bare(name)

        def stored(number: Any) -> Value:
            return number if bare else Quantity(number, self.unit)

        if isinstance(value, Distribution):
            value = Drawn(value.law_in(self.unit, what, bare=bare))
        if isinstance(value, Drawn):
            least, most = value.law.limits
            if self.sign == "fraction" and (least < 0 or most > 1):
                raise SnnError(f"{what}: expected values from 0 to 1, but {value!r} can give {least:g} to {most:g}")
            if self.sign and (least < 0 or (self.sign == "positive" and least == 0)):
                raise SnnError(f"{what}: expected {self.sign} values, but {value!r} can give {least:g}; raise its low=")
            return value
        if not isinstance(value, Learnable):
            number = _magnitudes(value, self.unit, what, bare=bare)
            if self.sign == "fraction" and (np.min(number) < 0 or np.max(number) > 1):
                raise SnnError(f"{what}: expected a value from 0 to 1, got {describe(number)}")
            if self.sign and (np.min(number) < 0 or (self.sign == "positive" and np.min(number) == 0)):
                raise SnnError(f"{what}: expected a {self.sign} value, got {stored(number)!r}")
            return stored(number)
        if self.steps or not self.learnable:
            raise SnnError(f"{what} cannot be learnable: no gradient reaches it")
        low, high = (
            None if bound is None else stored(scalar(bound, self.unit, f"a bound of {what}", bare=bare))
            for bound in (value.low, value.high)
        )
        if self.sign == "fraction":
            low = stored(0.0 if low is None else max(float(plain(low)), 0.0))
            high = stored(1.0 if high is None else min(float(plain(high)), 1.0))
        start = value.value
        if isinstance(start, Distribution):  # a draw is clipped to the bounds
            bounds = (None if bound is None else float(plain(bound)) for bound in (low, high))
            start = Drawn(start.law_in(self.unit, what, bare=bare).clipped(*bounds))
        start = self.check(start, name, what)
        if (low is not None and plain(start).min() < plain(low)) or (
            high is not None and plain(start).max() > plain(high)
        ):
            raise SnnError(f"{what}: the starting value {start!r} lies outside its bounds, {low!r} to {high!r}")
        return Learnable(start, low, high)

    def with_numbers(self, value: Value, numbers: np.ndarray, name: str) -> Value:
        """A stored constant with other numbers in its unit. A learnable one keeps its bounds."""
        start = numbers if self._is_bare(name) else Quantity(numbers, self.unit)
        return replace(value, value=start) if isinstance(value, Learnable) else start

    def _is_bare(self, name: str) -> bool:
        return self.unit in ("1", "mV") or name.endswith(f"_{self.unit.lower()}")


def _magnitudes(value: Any, unit: str, what: str, *, bare: bool) -> Any:
    """Like `magnitude`, but an array with several axes keeps them, as nested tuples."""
    array = as_regular(value.value if isinstance(value, Quantity) else value, what)
    if array.ndim < 2:
        return magnitude(value, unit, what, bare=bare)
    parts = (Quantity(part, value.unit) if isinstance(value, Quantity) else part for part in array)
    return tuple(_magnitudes(part, unit, what, bare=bare) for part in parts) or magnitude((), "1", what)


def aligned(values: tuple[int, ...], cells: tuple[int, ...], what: str) -> tuple[int, ...]:
    """The shape to give a constant's values, so that they broadcast over cells of this shape.

    Their axes line up with the cells' first ones, so a row has a value for each channel. A row that is as long as
    there are cells has a value for each cell.
    """
    if values == (math.prod(cells),):
        return cells
    shape = values + (1,) * (len(cells) - len(values))
    if len(shape) != len(cells) or any(n not in (1, size) for n, size in zip(shape, cells, strict=True)):
        raise SnnError(
            f"{what} has shape {values}, which does not fit cells of shape {cells}: expected one value, a value for "
            f"each channel, as {cells[:1]}, or a shape like theirs, with 1 for each axis that shares its values"
        )
    return shape


def plain(value: Any) -> np.ndarray:
    """The numbers in a stored constant."""
    while isinstance(value, Learnable | Quantity | Drawn):
        value = value.value
    return np.array(value, dtype=np.float64)


def constant(
    default: Any = MISSING,
    unit: str | None = None,
    *,
    sign: Sign = None,
    steps: bool = False,
    learnable: bool = True,
    positional: bool = False,
) -> Any:
    """Declares a field of a neuron, synapse or surrogate that reaches its `step` as a tensor.

    Args:
        default: The value if none is given. `None` makes the constant optional.
        unit: The unit that `step` sees; by default that of `default`. A voltage, or a field whose name ends in its
            unit, such as `leak_us`, also takes plain numbers.
        sign: The valid range: "positive", "non-negative" or "fraction". A time is positive unless this says otherwise.
        steps: Give `step` this duration as a whole number of steps.
        learnable: Whether `Learnable` is accepted.
        positional: Whether it may be given without its keyword.
    """
    unit = unit or (default.unit if isinstance(default, Quantity) else "1")
    if sign is None and unit in ("s", "ms", "us"):
        sign = "non-negative" if steps else "positive"
    rule = ConstantRule("ms" if steps else unit, sign, steps, learnable)
    return field(default=default, kw_only=not positional, metadata={"rule": rule})
