"""Physical units: `20 * snn.ms`, or `array * snn.ms` for one value per neuron."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from snn.errors import SnnError

__all__ = ["Hz", "Quantity", "kHz", "mV", "ms", "nA", "nF", "nS", "pA", "pF", "s", "uS", "us"]

# What each unit measures, and its size as a power of ten of the unit that the equations use.
_UNITS = {
    "s": ("time", 3),
    "ms": ("time", 0),
    "us": ("time", -3),
    "mV": ("voltage", 0),
    "uS": ("conductance", 0),
    "nS": ("conductance", -3),
    "nA": ("current", 0),
    "pA": ("current", -3),
    "nF": ("capacitance", 0),
    "pF": ("capacitance", -3),
    "Hz": ("rate", 0),
    "kHz": ("rate", 3),
}

Numbers = float | tuple[float, ...]


def as_regular(value: Any, what: str) -> np.ndarray:
    """`value` as an array, with no ragged rows and no masked entries."""
    if np.ma.is_masked(value):
        raise SnnError(f"{what} has masked entries, whose values are unknown; fill them with .filled()")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise SnnError(f"{what} must be an array of a regular shape ({error})") from None


def numbers(value: Any, what: str) -> Numbers:
    """One finite number, or a row of them, from a number, sequence, array or tensor."""
    array = as_regular(value.tolist() if hasattr(value, "tolist") else value, what)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size:
        raise SnnError(f"{what}: expected a number or a one-dimensional array of numbers, got {value!r}")
    if not np.isfinite(array).all():
        raise SnnError(f"{what}: expected finite values, got {value!r}")
    return tuple(array.astype(float).tolist()) if array.ndim else float(array)


@dataclass(frozen=True)
class Quantity:
    """A number, or one number per neuron, with its unit."""

    value: Numbers
    unit: str

    __array_ufunc__ = None  # makes `array * ms` one quantity, not an array of them

    def __post_init__(self) -> None:
        if self.unit not in _UNITS:
            raise SnnError(f"unknown unit {self.unit!r}; the units are {', '.join(_UNITS)}")
        object.__setattr__(self, "value", numbers(self.value, f"a quantity in {self.unit}"))

    def __mul__(self, factor: Any) -> "Quantity":
        what = f"a quantity in {self.unit}"
        return Quantity(numbers(np.multiply(self.value, numbers(factor, what)), what), self.unit)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Quantity":
        what = f"a quantity in {self.unit}"
        with np.errstate(divide="ignore", invalid="ignore"):
            return Quantity(numbers(np.divide(self.value, numbers(divisor, what)), what), self.unit)

    def __add__(self, other: "Quantity") -> "Quantity":
        what = f"a sum with {self!r}"
        return Quantity(numbers(np.add(self.value, magnitude(other, self.unit, what)), what), self.unit)

    def __sub__(self, other: "Quantity") -> "Quantity":
        return self + -other

    def __neg__(self) -> "Quantity":
        return self * -1

    def __repr__(self) -> str:
        return f"{describe(self.value)} {self.unit}"

    def to(self, unit: str) -> Numbers:
        """The value in another unit of the same kind."""
        return magnitude(self, unit, repr(self))


def describe(value: Numbers) -> str:
    """A number, or the range of a row of them."""
    return f"[{min(value):g} .. {max(value):g}]" if isinstance(value, tuple) else f"{value:g}"


def magnitude(value: Any, unit: str, what: str, *, bare: bool = False) -> Numbers:
    """`value` in `unit`. A plain number passes only if `bare`, or if the unit is "1"."""
    if not isinstance(value, Quantity) and (bare or unit == "1"):
        return numbers(value, what)
    if unit not in _UNITS:
        raise SnnError(f"{what}: expected a plain number, got {value!r}")
    kind, power = _UNITS[unit]
    if not isinstance(value, Quantity) or _UNITS[value.unit][0] != kind:
        raise SnnError(f"{what}: expected a {kind} with its unit, such as 2 * snn.{unit}, got {value!r}")
    shift = _UNITS[value.unit][1] - power
    return numbers(np.multiply(value.value, 10 ** max(shift, 0)) / 10 ** max(-shift, 0), what)


def scalar(value: Any, unit: str, what: str, *, bare: bool = False) -> float:
    """Like `magnitude`, where only one number makes sense."""
    result = magnitude(value, unit, what, bare=bare)
    if isinstance(result, tuple):
        raise SnnError(f"{what}: expected one value, got {len(result)}")
    return result


def nearest_steps(duration_ms: Any, dt_ms: float) -> np.ndarray:
    """Durations as whole steps. A half rounds up, even where the division lands just short of it."""
    return np.floor(np.asarray(duration_ms) / dt_ms + 0.5 + 1e-9)


s, ms, us = Quantity(1.0, "s"), Quantity(1.0, "ms"), Quantity(1.0, "us")
mV = Quantity(1.0, "mV")
uS, nS = Quantity(1.0, "uS"), Quantity(1.0, "nS")
nA, pA = Quantity(1.0, "nA"), Quantity(1.0, "pA")
nF, pF = Quantity(1.0, "nF"), Quantity(1.0, "pF")
Hz, kHz = Quantity(1.0, "Hz"), Quantity(1.0, "kHz")
