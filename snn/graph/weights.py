"""How parameters start, and the range that they are kept in."""

import math
from dataclasses import dataclass, field, fields, replace
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.units import as_regular, scalar

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, repr=False)
class Initializer(Stored):
    """A law for starting values, in the unit of the weight."""

    scaling: Literal["fan_in", "direct"] | None = field(default=None, kw_only=True)
    """"fan_in" divides by each target's number of sources. That is the default for projections only."""

    def __post_init__(self) -> None:
        name = type(self).__name__
        if self.scaling not in (None, "fan_in", "direct"):
            raise SnnError(f"{name}(scaling=): expected 'fan_in' or 'direct', got {self.scaling!r}")
        for key in vars(self).keys() & {"mean", "std", "low", "high", "value", "initial_zero_fraction"}:
            object.__setattr__(self, key, scalar(getattr(self, key), "1", f"{name}({key}=)"))

    def __repr__(self) -> str:
        values = [(f, getattr(self, f.name)) for f in sorted(fields(self), key=lambda f: bool(f.kw_only))]
        shown = [(f, f"{v:.4g}" if isinstance(v, float) else repr(v)) for f, v in values if v != f.default]
        return f"{type(self).__name__}({', '.join(f'{f.name}={text}' if f.kw_only else text for f, text in shown)})"

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Values on the CPU, before scaling and constraints. The first axis runs over the sources of a target."""
        raise NotImplementedError

    def negative_share(self) -> float:
        """The chance that a value is drawn below zero. A law that does not say is taken to have both signs."""
        return 0.5


@dataclass(frozen=True, repr=False)
class Normal(Initializer, stored_as="Normal"):
    """A normal draw."""

    mean: float
    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise SnnError(f"{type(self).__name__}(std=): expected a non-negative value, got {self.std:g}")

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu").normal_(self.mean, self.std, generator=generator)

    def negative_share(self) -> float:
        return NormalDist(self.mean, self.std).cdf(0) if self.std else float(self.mean < 0)


SignedNormal = Normal


@dataclass(frozen=True, repr=False)
class LowerClampedNormal(Normal, stored_as="LowerClampedNormal"):
    """A normal clamped at zero. A fraction may start at zero, free to learn; the rest grow to keep the mean."""

    initial_zero_fraction: float = field(default=0.0, kw_only=True)
    zeroing: Literal["bernoulli", "exact_k"] = field(default="bernoulli", kw_only=True)
    """"exact_k" leaves every target the same number of non-zero weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.initial_zero_fraction < 1:
            raise SnnError(f"initial_zero_fraction: expected a value in [0, 1), got {self.initial_zero_fraction:g}")
        if self.zeroing not in ("bernoulli", "exact_k"):
            raise SnnError(f"zeroing: expected 'bernoulli' or 'exact_k', got {self.zeroing!r}")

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

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise SnnError(f"Uniform: low ({self.low:g}) exceeds high ({self.high:g})")

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(self.low, self.high, generator=generator)

    def negative_share(self) -> float:
        return float(self.low < 0) if self.low >= 0 or self.high <= 0 else self.low / (self.low - self.high)


@dataclass(frozen=True, repr=False)
class Constant(Initializer, stored_as="Constant"):
    """One value everywhere."""

    value: float

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.full(shape, self.value, dtype=torch.float64, device="cpu")

    def negative_share(self) -> float:
        return float(self.value < 0)


@dataclass(frozen=True, repr=False)
class Zeros(Constant, stored_as="Zeros"):
    """Zero everywhere."""

    value: float = field(default=0.0, init=False)


@dataclass(frozen=True, eq=False)
class FromArray(Initializer, stored_as="Given"):
    """An array, used as it is."""

    values: np.ndarray

    def __repr__(self) -> str:
        return "given"

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.tensor(self.values, device="cpu")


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
    return replace(weight, scaling=weight.scaling or scaling) if isinstance(weight, Initializer) else weight


def checked_array(value: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """A private, read-only copy of an array or tensor of finite numbers with this shape."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = as_regular(value, what)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise SnnError(f"{what}: expected an array of shape {shape}, got {value!r}")
    if array.shape != shape:
        hint = "; transpose it" if array.shape == shape[::-1] else ""
        raise SnnError(f"{what}: expected shape {shape}, as [source, target], got {array.shape}{hint}")
    if not -_LARGEST <= float(array.min()) <= float(array.max()) <= _LARGEST:
        raise SnnError(f"{what}: expected finite float32 values, got {array.min()} to {array.max()}")
    dtype = bool if array.dtype.kind == "b" else np.float64 if array.dtype.itemsize > 4 else np.float32
    array = np.array(array, dtype=dtype, order="C")
    array.flags.writeable = False
    return array
