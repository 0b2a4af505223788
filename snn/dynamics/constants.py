"""The constants of a model: their units, their valid range, and whether they are learned."""

from dataclasses import MISSING, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from snn.errors import SnnError
from snn.laws import Distribution, Law
from snn.storage import check_size
from snn.units import Numbers, Quantity, describe, magnitude, scalar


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


@dataclass(frozen=True)
class ConstantRule:
    """What one constant accepts."""

    unit: str
    sign: Literal["positive", "non-negative"] | None
    steps: bool
    learnable: bool

    def check(self, value: Any, name: str, what: str) -> Value:
        """`value` in its stored form: converted to the constant's unit, as a plain number if the name holds it."""
        bare = self.unit in ("1", "mV") or name.endswith(f"_{self.unit.lower()}")

        def stored(number: Numbers) -> Value:
            return number if bare else Quantity(number, self.unit)

        if isinstance(value, Distribution):
            value = Drawn(value.law_in(self.unit, what, bare=bare))
        if isinstance(value, Drawn):
            least = value.law.limits[0]
            if self.sign and (least < 0 or (self.sign == "positive" and least == 0)):
                raise SnnError(f"{what}: expected {self.sign} values, but {value!r} can give {least:g}; raise its low=")
            return value
        if not isinstance(value, Learnable):
            number = magnitude(value, self.unit, what, bare=bare)
            if self.sign and (np.min(number) < 0 or (self.sign == "positive" and np.min(number) == 0)):
                raise SnnError(f"{what}: expected a {self.sign} value, got {stored(number)!r}")
            return stored(number)
        if self.steps or not self.learnable:
            raise SnnError(f"{what} cannot be learnable: no gradient reaches it")
        low, high = (
            None if bound is None else stored(scalar(bound, self.unit, f"a bound of {what}", bare=bare))
            for bound in (value.low, value.high)
        )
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


def plain(value: Any) -> np.ndarray:
    """The numbers in a stored constant."""
    while isinstance(value, Learnable | Quantity | Drawn):
        value = value.value
    return np.array(value, dtype=np.float64)


def constant(
    default: Any = MISSING,
    unit: str | None = None,
    *,
    sign: Literal["positive", "non-negative"] | None = None,
    steps: bool = False,
    learnable: bool = True,
) -> Any:
    """Declares a field of a neuron, synapse or surrogate that reaches its `step` as a tensor.

    Args:
        default: The value if none is given. `None` makes the constant optional.
        unit: The unit that `step` sees; by default that of `default`. A voltage, or a field whose name ends in its
            unit, such as `leak_us`, also takes plain numbers.
        sign: The valid range. A time is positive unless this says otherwise.
        steps: Give `step` this duration as a whole number of steps.
        learnable: Whether `Learnable` is accepted.
    """
    unit = unit or (default.unit if isinstance(default, Quantity) else "1")
    if sign is None and unit in ("s", "ms", "us"):
        sign = "non-negative" if steps else "positive"
    return field(default=default, metadata={"rule": ConstantRule("ms" if steps else unit, sign, steps, learnable)})
