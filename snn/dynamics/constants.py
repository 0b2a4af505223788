"""The constants of a model: their units, their valid range, and whether they are learned."""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

import numpy as np

from snn.errors import SnnError
from snn.units import Numbers, Quantity, magnitude, scalar


@dataclass(frozen=True)
class Learnable:
    """Makes a constant a parameter, one per neuron, that starts at `value` and stays within `[low, high]`."""

    value: Any
    low: Any = None
    high: Any = None


Value = float | tuple[float, ...] | np.ndarray | Quantity | Learnable | None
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

        if not isinstance(value, Learnable):
            number = magnitude(value, self.unit, what, bare=bare)
            if self.sign and (np.min(number) < 0 or (self.sign == "positive" and np.min(number) == 0)):
                raise SnnError(f"{what}: expected a {self.sign} value, got {stored(number)!r}")
            return stored(number)
        if self.steps or not self.learnable:
            raise SnnError(f"{what} cannot be learnable: no gradient reaches it")
        start = self.check(value.value, name, what)
        low, high = (
            None if bound is None else stored(scalar(bound, self.unit, f"a bound of {what}", bare=bare))
            for bound in (value.low, value.high)
        )
        if (low is not None and plain(start).min() < plain(low)) or (
            high is not None and plain(start).max() > plain(high)
        ):
            raise SnnError(f"{what}: the starting value {start!r} lies outside its bounds, {low!r} to {high!r}")
        return Learnable(start, low, high)


def plain(value: Any) -> np.ndarray:
    """The numbers in a stored constant."""
    while isinstance(value, Learnable | Quantity):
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
