"""Physical units: `20 * snn.ms`, or `array * snn.ms` for one value per neuron."""

import sys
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
    if hasattr(value, "detach") and not is_sparse(value):  # a tensor, perhaps on a GPU or of a type that NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise SnnError(f"{what} must be an array of a regular shape ({error})") from None


def is_sparse(value: Any) -> bool:
    """Whether `value` is a sparse matrix of SciPy's or PyTorch's, with or without a unit. This imports neither."""
    scipy, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return bool(value.layout != torch.strided)
    return isinstance(value, ScaledMatrix) or bool(scipy and scipy.issparse(value))


def _floats(value: Any, what: str) -> float | np.ndarray:
    """One number, or a private, read-only float64 array of them."""
    array = as_regular(value, what)
    if array.dtype.kind not in "iuf":
        raise SnnError(f"{what}: expected a number or an array of numbers, got {value!r}")
    if not array.ndim:
        return float(array)
    array = np.array(array, np.float64, order="C")
    array.flags.writeable = False
    return array


def finite(value: Any, what: str) -> float | np.ndarray:
    """Like `_floats`, but it refuses NaN and infinity."""
    if not np.isfinite(found := _floats(value, what)).all():
        raise SnnError(f"{what}: expected finite values, got {value!r}")
    return found


def numbers(value: Any, what: str) -> Numbers:
    """One finite number, or a row of them, from a number, sequence, array or tensor."""
    array = as_regular(value, what)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size:
        raise SnnError(f"{what}: expected a number or a one-dimensional array of numbers, got {value!r}")
    found = finite(value, what)
    return found if isinstance(found, float) else tuple(found.tolist())


@dataclass(frozen=True, eq=False)
class Quantity:
    """A number, or an array of them, with its unit."""

    value: Any
    """A float, or a read-only float64 array. NaN and infinity are refused where it is used, which an error can name."""
    unit: str

    __array_ufunc__ = None  # makes `array * ms` one quantity, not an array of them

    def __post_init__(self) -> None:
        if self.unit not in _UNITS:
            raise SnnError(f"unknown unit {self.unit!r}; the units are {', '.join(_UNITS)}")
        object.__setattr__(self, "value", _floats(self.value, f"a quantity in {self.unit}"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantity) and self.unit == other.unit and np.array_equal(self.value, other.value)

    def __hash__(self) -> int:
        return hash((self.unit, np.shape(self.value), float(np.sum(self.value))))

    def __mul__(self, factor: Any) -> Any:
        if is_sparse(factor):
            return ScaledMatrix(factor, self)
        return Quantity(np.multiply(self.value, _floats(factor, f"a quantity in {self.unit}")), self.unit)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        """By a quantity of the same kind, as in `delay / snn.ms`, it gives a plain number or array."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if isinstance(divisor, Quantity):
                ratio = np.divide(in_unit(self, divisor.unit, f"a quantity divided by {divisor!r}"), divisor.value)
                return ratio if ratio.ndim else float(ratio)
            return Quantity(np.divide(self.value, _floats(divisor, f"a quantity in {self.unit}")), self.unit)

    def __add__(self, other: "Quantity") -> "Quantity":
        return Quantity(np.add(self.value, in_unit(other, self.unit, f"a sum with {self!r}")), self.unit)

    def __sub__(self, other: "Quantity") -> "Quantity":
        return self + -other

    def __neg__(self) -> "Quantity":
        return Quantity(-self.value, self.unit)

    def __repr__(self) -> str:
        return f"{describe(self.value)} {self.unit}"

    def to(self, unit: str) -> Numbers | np.ndarray:
        """The value in another unit of the same kind: a float, a tuple for a row, or an array for more dimensions."""
        value = in_unit(self, unit, repr(self))
        return tuple(value.tolist()) if isinstance(value, np.ndarray) and value.ndim == 1 else value


@dataclass(frozen=True, eq=False)
class ScaledMatrix:
    """A sparse matrix times a quantity, as in `counts * (0.2 * snn.mV)`."""

    matrix: Any
    factor: Quantity

    def __post_init__(self) -> None:
        if np.ndim(self.factor.value) or isinstance(self.matrix, ScaledMatrix):
            raise SnnError(f"a sparse matrix takes one number with a unit, once; got {self.factor!r}")

    def __mul__(self, factor: float) -> "ScaledMatrix":
        return ScaledMatrix(self.matrix, self.factor * factor)

    __rmul__ = __mul__


def describe(value: Numbers | np.ndarray) -> str:
    """A number, or the range of several."""
    if not isinstance(value, tuple | np.ndarray):
        return f"{value:g}"
    return f"[{np.min(value):g} .. {np.max(value):g}]" if np.size(value) else "[]"


def in_unit(value: Any, unit: str, what: str) -> float | np.ndarray:
    """A quantity's number or array in `unit`."""
    if unit not in _UNITS:
        raise SnnError(f"{what}: expected a plain number, got {value!r}")
    kind, power = _UNITS[unit]
    if not isinstance(value, Quantity) or _UNITS[value.unit][0] != kind:
        raise SnnError(f"{what}: expected a {kind} with its unit, such as 2 * snn.{unit}, got {value!r}")
    if not np.isfinite(value.value).all():
        raise SnnError(f"{what}: expected finite values, got {value!r}")
    if not (shift := _UNITS[value.unit][1] - power):
        return value.value
    return finite(value.value * 10**shift if shift > 0 else value.value / 10**-shift, what)


def magnitude(value: Any, unit: str, what: str, *, bare: bool = False) -> Numbers:
    """`value` in `unit`, as a number or a row. A plain number passes only if `bare`, or if the unit is "1"."""
    plain = not isinstance(value, Quantity) and (bare or unit == "1")
    return numbers(value if plain else in_unit(value, unit, what), what)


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
