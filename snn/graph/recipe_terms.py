"""The vocabulary of a training recipe. Signals are kept by id, so every term is plain data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self, cast

from snn.dynamics.keywords import refuse_unknown
from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.settings import whole_number


class Term(Stored):
    """A dataclass that answers a misspelt keyword with the closest one it has."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        refuse_unknown(keywords, [field.name for field in fields(cast(Any, cls))], cls.__name__)
        return super().__new__(cls)


def check_number(owner: object, field: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Store the field as a float in [low, high], or (low, high] if `above`."""
    value = getattr(owner, field)
    finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not finite or not low <= value <= high or (above and value == low):
        limits = f"{'above' if above else 'at least'} {low:g}" + (f" and at most {high:g}" if high < math.inf else "")
        raise SnnError(f"{type(owner).__name__}: {field} must be a finite number, {limits}; got {value!r}")
    object.__setattr__(owner, field, float(value))


def check_count(owner: object, field: str, low: int = 1) -> None:
    """Store the field as an int of at least `low`."""
    object.__setattr__(owner, field, whole_number(getattr(owner, field), f"{type(owner).__name__}: {field}", low))


def element_id(owner: object, field: str, value: Any) -> str:
    name = getattr(value, "id", value)
    if not isinstance(name, str) or not name:
        raise SnnError(f"{type(owner).__name__}: {field} must be an element of the network or its id; got {value!r}")
    return name


def element_ids(owner: object, field: str) -> tuple[str, ...]:
    values = getattr(owner, field)
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise SnnError(f"{type(owner).__name__}: {field} must be a non-empty list; got {values!r}")
    return tuple(element_id(owner, field, value) for value in values)


@dataclass(frozen=True)
class ParameterGroup(Term, stored_as="parameter_group"):
    """Parameters that share a learning rate, or that are frozen (with `lr=0`)."""

    parameters: Sequence[Any]
    name: str
    lr: float
    frozen: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", element_id(self, "name", self.name))
        object.__setattr__(self, "parameters", element_ids(self, "parameters"))
        check_number(self, "lr", 0)
        if self.frozen != (self.lr == 0):
            rule = "is frozen, so its lr must be 0" if self.frozen else "needs a positive lr, or frozen=True"
            raise SnnError(f"parameter group {self.name!r} {rule}; got lr={self.lr:g}")


@dataclass(frozen=True, kw_only=True)
class AdamW(Term, stored_as="adamw"):
    """PyTorch's AdamW. `lr` serves a recipe without parameter groups. Constants, biases and delays never decay."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False

    def __post_init__(self) -> None:
        check_number(self, "lr", 0, above=True)
        check_number(self, "eps", 0, above=True)
        check_number(self, "weight_decay", 0)
        pair = isinstance(self.betas, Sequence) and len(self.betas) == 2
        if not pair or not all(isinstance(beta, Real) and 0 <= float(beta) < 1 for beta in self.betas):
            raise SnnError(f"AdamW: betas must be two numbers in [0, 1); got {self.betas!r}")
        object.__setattr__(self, "betas", tuple(float(beta) for beta in self.betas))


@dataclass(frozen=True)
class StopGradient(Term):
    """No gradient passes back through this signal. A recipe stores only the signal's id."""

    signal: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "signal", element_id(self, "signal", self.signal))

    @classmethod
    def at(cls, signal: Any) -> Self:
        return cls(signal)
