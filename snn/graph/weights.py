"""How parameters start, and the range that they are kept in."""

import math
from dataclasses import dataclass, field, fields, replace
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.laws import Distribution, Law
from snn.settings import derive_seed
from snn.units import Quantity, as_regular, is_sparse, scalar

LARGEST = float(np.finfo(np.float32).max)

_MEASURED = ("mean", "std", "value", "low", "high")
"""The fields of initialisers that have the unit of what is drawn."""


@dataclass(frozen=True, eq=False, repr=False)
class Initializer(Stored, Distribution):
    """A law for starting values. Its numbers are quantities, or else plain numbers in the unit of the weight."""

    scaling: Literal["fan_in", "direct"] | None = field(default=None, kw_only=True)
    """"fan_in" divides by each target's number of sources. That is the default for projections, without units."""
    unit: str | None = field(default=None, kw_only=True)
    """The unit of its numbers, if they were given as quantities."""

    def __post_init__(self) -> None:
        name = type(self).__name__
        if self.scaling not in (None, "fan_in", "direct"):
            raise SnnError(f"{name}(scaling=): expected 'fan_in' or 'direct', got {self.scaling!r}")
        given = self._measured()
        unit = next((value.unit for value in given.values() if isinstance(value, Quantity)), None)
        for key, value in given.items():
            is_zero = isinstance(value, int | float) and value == 0  # the same in every unit
            object.__setattr__(self, key, scalar(value, unit or "1", f"{name}({key}=)", bare=is_zero))
        object.__setattr__(self, "unit", unit or self.unit)
        if self.unit and self.scaling == "fan_in":
            raise SnnError(f"{name}: values with a unit are never divided by the fan-in; leave out scaling='fan_in'")

    def _measured(self) -> dict[str, Any]:
        """Its numbers that have the unit of what is drawn. A bound that is open is left out."""
        optional = {f.name for f in fields(self) if f.default is None}
        given = {key: vars(self)[key] for key in _MEASURED if key in vars(self)}
        return {key: value for key, value in given.items() if value is not None or key not in optional}

    def __repr__(self) -> str:
        def shown(name: str) -> str:
            value, unit = getattr(self, name), f" {self.unit}" if self.unit and name in _MEASURED else ""
            return f"{value:.4g}{unit}" if isinstance(value, float) else repr(value)

        ordered = sorted(fields(self), key=lambda f: bool(f.kw_only))
        changed = [f for f in ordered if f.name != "unit" and getattr(self, f.name) != f.default]
        return f"{type(self).__name__}({', '.join(f'{f.name}=' * bool(f.kw_only) + shown(f.name) for f in changed)})"

    def in_unit(self, unit: str, what: str) -> Self:
        """The same law, with plain numbers in `unit` that are not divided by the fan-in, if it has a unit."""
        if self.unit is None:
            return self
        plain: Any = {key: scalar(Quantity(value, self.unit), unit, what) for key, value in self._measured().items()}
        return replace(self, **plain, unit=None, scaling="direct")

    def law(self) -> Law | None:
        """The law in its own numbers, if the project's hash can draw it."""
        return None

    def law_in(self, unit: str, what: str, *, bare: bool = False) -> Law:
        if self.unit is None and not bare and unit != "1":
            raise SnnError(f"{what}: expected values with their unit, such as 2 * snn.{unit}, got {self!r}")
        law = self.in_unit(unit, what).law() if self._is_built_in else None
        if law is None or self.scaling == "fan_in" or vars(self).get("initial_zero_fraction"):
            raise SnnError(f"{what}: expected snn.Normal or snn.Uniform, without options for weights; got {self!r}")
        return law

    @property
    def _is_built_in(self) -> bool:
        return "stored_as" in vars(type(self))

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Values on the CPU, before scaling and constraints. The first axis runs over the sources of a target."""
        raise NotImplementedError

    def draw_row(self, count: int, generator: torch.Generator) -> Tensor:
        """Like `draw`, for a flat weight. A built-in law uses only the generator's seed, and no temporary array."""
        if not self._is_built_in or (law := self.law()) is None:
            return self.draw((count,), generator).to(torch.promote_types(torch.get_default_dtype(), torch.float32))
        values = np.empty(count, np.float64 if torch.get_default_dtype() == torch.float64 else np.float32)
        if law.spread:
            law.fill(values, generator.initial_seed())
        else:
            values.fill(law.median)
        return torch.from_numpy(values)

    def negative_share(self) -> float:
        """The chance that a value is drawn below zero. A law that does not say is taken to have both signs."""
        return 0.5


@dataclass(frozen=True, repr=False)
class Normal(Initializer, stored_as="Normal"):
    """A normal draw. Values past `low` or `high` are moved to that bound."""

    mean: Any
    std: Any
    low: Any = field(default=None, kw_only=True)
    high: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise SnnError(f"{type(self).__name__}(std=): expected a non-negative value, got {self.std:g}")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise SnnError(f"{type(self).__name__}: low ({self.low:g}) exceeds high ({self.high:g})")

    def law(self) -> Law:
        return Law("normal", self.mean, self.std, self.low, self.high)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu").normal_(self.mean, self.std, generator=generator)
        return values if self.low is None and self.high is None else values.clamp_(self.low, self.high)

    def negative_share(self) -> float:
        least, greatest = self.law().limits
        return float(least < 0) if least >= 0 or greatest < 0 else NormalDist(self.mean, self.std).cdf(0)


SignedNormal = Normal


@dataclass(frozen=True, repr=False)
class LowerClampedNormal(Normal, stored_as="LowerClampedNormal"):
    """A normal clamped at zero. A fraction may start at zero, free to learn; the rest grow to keep the mean."""

    initial_zero_fraction: float = field(default=0.0, kw_only=True)
    zeroing: Literal["bernoulli", "exact_k"] = field(default="bernoulli", kw_only=True)
    """"exact_k" leaves every target the same number of non-zero weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction = scalar(self.initial_zero_fraction, "1", "LowerClampedNormal(initial_zero_fraction=)")
        object.__setattr__(self, "initial_zero_fraction", fraction)
        if not 0 <= self.initial_zero_fraction < 1:
            raise SnnError(f"initial_zero_fraction: expected a value in [0, 1), got {self.initial_zero_fraction:g}")
        if self.zeroing not in ("bernoulli", "exact_k"):
            raise SnnError(f"zeroing: expected 'bernoulli' or 'exact_k', got {self.zeroing!r}")

    def law(self) -> Law:
        return super().law().clipped(0.0, None)

    def draw_row(self, count: int, generator: torch.Generator) -> Tensor:
        values, share = super().draw_row(count, generator), 1 - self.initial_zero_fraction
        if share < 1 and self._is_built_in:
            key = derive_seed(generator.initial_seed(), "zeros")
            row = values.numpy()
            row *= Law("uniform", 0.0, 1.0).fill(np.empty(count, bool), key, lambda chance: chance < share)
            row /= share
        return values

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        values, share = super().draw(shape, generator).clamp(min=0), 1 - self.initial_zero_fraction
        if share == 1:
            return values
        chance = torch.empty_like(values).uniform_(generator=generator)
        if self.zeroing == "bernoulli":
            return values * (chance < share) / share
        kept = max(1, round(share * shape[0]))
        return values * (chance.argsort(dim=0) < kept) * (shape[0] / kept)

    def negative_share(self) -> float:
        return 0.0


@dataclass(frozen=True, repr=False)
class Uniform(Initializer, stored_as="Uniform"):
    """A uniform draw from `[low, high)`."""

    low: Any
    high: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise SnnError(f"Uniform: low ({self.low:g}) exceeds high ({self.high:g})")

    def law(self) -> Law:
        return Law("uniform", self.low, self.high - self.low)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(self.low, self.high, generator=generator)

    def negative_share(self) -> float:
        return float(self.low < 0) if self.low >= 0 or self.high <= 0 else self.low / (self.low - self.high)


@dataclass(frozen=True, repr=False)
class Constant(Initializer, stored_as="Constant"):
    """One value everywhere."""

    value: Any

    def law(self) -> Law:
        return Law("uniform", self.value, 0.0)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.full(shape, self.value, dtype=torch.float64, device="cpu")

    def negative_share(self) -> float:
        return float(self.value < 0)


@dataclass(frozen=True, repr=False)
class Zeros(Constant, stored_as="Zeros"):
    """Zero everywhere."""

    value: float = field(default=0.0, init=False)


@dataclass(frozen=True, repr=False)
class FromNumber(Constant, stored_as="GivenNumber"):
    """One number for every connection, used as it is."""

    def __repr__(self) -> str:
        return f"{self.value:.4g}"


@dataclass(frozen=True, eq=False)
class FromArray(Initializer, stored_as="Given"):
    """An array, used as it is."""

    values: np.ndarray

    def __repr__(self) -> str:
        return "given"

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.tensor(self.values, device="cpu")

    def negative_share(self) -> float:
        return float(self.values.size > 0 and self.values.min() < 0)


@dataclass(frozen=True)
class Bounds(Stored, stored_as="Bounds"):
    """Clamps a parameter when it is drawn, after an optimiser's step, and wherever its model uses it."""

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        for key in ("low", "high"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, scalar(getattr(self, key), "1", f"Bounds({key}=)"))
        if self.limits[0] > self.limits[1]:
            raise SnnError(f"Bounds: low ({self.low}) exceeds high ({self.high})")

    @property
    def limits(self) -> tuple[float, float]:
        """Both ends, infinite where open."""
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high


@dataclass(frozen=True)
class NonNegative(Bounds, stored_as="NonNegative"):
    """Clamps at zero."""

    low: float | None = field(default=0.0, init=False, repr=False)
    high: float | None = field(default=None, init=False, repr=False)


def with_scaling(weight: Any, scaling: Literal["fan_in", "direct"]) -> Any:
    """`weight`, with this scaling if it is an initialiser that chose none."""
    if (
        not isinstance(weight, Initializer)
        or isinstance(weight, FromArray | FromNumber)
        or weight.scaling
        or weight.unit
    ):
        return weight
    return replace(weight, scaling=scaling)


def checked_array(value: Any, shape: tuple[int, ...], what: str, axes: str | None = None) -> np.ndarray:
    """A private, read-only copy of an array or tensor of finite numbers with this shape, which `axes` explains."""
    if is_sparse(value) and tuple(getattr(value, "shape", ())) == shape:
        value = value.to_dense() if isinstance(value, Tensor) else value.toarray()
    array = value if is_sparse(value) and hasattr(value, "shape") else as_regular(value, what)
    if isinstance(array, np.ndarray) and (array.dtype.kind not in "biuf" or not array.ndim):
        raise SnnError(f"{what}: expected an array of shape {shape}, got {value!r}")
    if array.shape != shape:
        axes = axes or ("as [source, target]" if len(shape) == 2 else "with one value for each connection or cell")
        hint = "; transpose it" if array.shape == shape[::-1] else ""
        raise SnnError(f"{what}: expected shape {shape}, {axes}, got {tuple(array.shape)}{hint}")
    if array.size and not -LARGEST <= float(array.min()) <= float(array.max()) <= LARGEST:
        raise SnnError(f"{what}: expected finite float32 values, got {array.min()} to {array.max()}")
    dtype = bool if array.dtype.kind == "b" else np.float64 if array.dtype.itemsize > 4 else np.float32
    array = np.array(array, dtype=dtype, order="C")
    array.flags.writeable = False
    return array
