"""The vocabulary of a training recipe. Signals are kept by id, so every term is plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self, cast

from snn.dynamics.keywords import refuse_unknown
from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.settings import whole_number
from snn.units import Quantity, ms, scalar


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


def _id(owner: object, field: str, value: Any) -> str:
    name = getattr(value, "id", value)
    if not isinstance(name, str) or not name:
        raise SnnError(f"{type(owner).__name__}: {field} must be an element of the network or its id; got {value!r}")
    return name


def _ids(owner: object, field: str) -> tuple[str, ...]:
    values = getattr(owner, field)
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise SnnError(f"{type(owner).__name__}: {field} must be a non-empty list; got {values!r}")
    return tuple(_id(owner, field, value) for value in values)


@dataclass(frozen=True, kw_only=True)
class Objective(Term):
    """A mean loss between an output and a target.

    Args:
        prediction: A signal that has been made an output, or the output's name.
        target: The id of a target, such as a snapshot binding's `target_id`.
        weight: The factor of this term in the total loss.
        mask: The mask input whose false steps a per-step output ignores. Defaults to the graph's only mask.
    """

    prediction: Any
    target: str
    weight: float = 1.0
    mask: Any = None

    def __post_init__(self) -> None:
        for field in ("prediction", "target") + (() if self.mask is None else ("mask",)):
            object.__setattr__(self, field, _id(self, field, getattr(self, field)))
        check_number(self, "weight", 0, above=True)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Objective, stored_as="cross_entropy"):
    """Softmax cross-entropy with integer labels. A per-step output takes one label a sample, or one a step."""


@dataclass(frozen=True, kw_only=True)
class PoissonLikelihood(Objective, stored_as="poisson"):
    """`exp(y) - target * y`: the negative log-likelihood, up to a constant, of counts whose log mean is output `y`."""


@dataclass(frozen=True, kw_only=True)
class MeanSquaredError(Objective, stored_as="mean_squared_error"):
    """`(y - target) ** 2`."""


@dataclass(frozen=True)
class ParameterGroup(Term, stored_as="parameter_group"):
    """Parameters that share a learning rate, or that are frozen (with `lr=0`)."""

    parameters: Sequence[Any]
    name: str
    lr: float
    frozen: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _id(self, "name", self.name))
        object.__setattr__(self, "parameters", _ids(self, "parameters"))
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


@dataclass(frozen=True, kw_only=True)
class CosineSchedule(Term, stored_as="cosine"):
    """Learning rates rise over `warmup_epochs`, fall along a cosine to `floor` times their value at `epochs`, and stay.

    The schedule has its own length, so that a longer run starts with the same updates as a shorter one.
    """

    epochs: int
    warmup_epochs: float = 0.0
    floor: float = 0.01

    def __post_init__(self) -> None:
        check_count(self, "epochs")
        check_number(self, "warmup_epochs", 0, self.epochs)
        check_number(self, "floor", 0, 1)

    def factor(self, update: int, per_epoch: int) -> float:
        """The multiplier of every learning rate at an update, counted from 0."""
        warmup = self.warmup_epochs * per_epoch
        if update < warmup:
            return min(1.0, (update + 1) / warmup)
        progress = min(1.0, (update - warmup) / max(1.0, self.epochs * per_epoch - warmup))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True)
class StepSchedule(Term, stored_as="step"):
    """Learning rates are multiplied by `gamma` after `every` epochs, again and again."""

    gamma: float
    every: int = 1

    def __post_init__(self) -> None:
        check_number(self, "gamma", 0, 1, above=True)
        check_count(self, "every")

    def factor(self, update: int, per_epoch: int) -> float:
        """The multiplier of every learning rate at an update, counted from 0."""
        return self.gamma ** (update // (self.every * per_epoch))


@dataclass(frozen=True, kw_only=True)
class DelaySmoothing(Term, stored_as="delay_smoothing", keys={"width": "width_ms"}):
    """In training, `Model.delay_smoothing` falls in a straight line from `width` to zero at `epochs`, and stays there.

    Like a schedule, it has its own length. Validation and tests run without smoothing, as a stored network does.
    """

    width: Quantity
    epochs: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", scalar(self.width, "ms", "DelaySmoothing: width") * ms)
        if self.width.value <= 0:
            raise SnnError(f"DelaySmoothing: width must be a positive time; got {self.width!r}")
        check_number(self, "epochs", 0, above=True)

    def at(self, update: int, per_epoch: int) -> Quantity:
        """The width at an update, counted from 0."""
        return self.width * max(0.0, 1 - update / (self.epochs * per_epoch))

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"width_ms": self.width.value}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return super().from_record({**record, "width_ms": record["width_ms"] * ms})


@dataclass(frozen=True, kw_only=True)
class SpikeBudgetPenalty(Term, stored_as="spike_budget"):
    """`strength * max(0, rate - ceiling_hz) ** 2`, averaged over signals and samples. Rates are population means."""

    signals: Sequence[Any]
    ceiling_hz: float
    strength: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "signals", _ids(self, "signals"))
        check_number(self, "ceiling_hz", 0)
        check_number(self, "strength", 0)


def UpperRatePenalty(*, signal: Any, threshold: float, strength: float) -> SpikeBudgetPenalty:
    """A spike budget of `threshold` Hz on one signal."""
    return SpikeBudgetPenalty(signals=(signal,), ceiling_hz=threshold, strength=strength)


@dataclass(frozen=True)
class StopGradient(Term):
    """No gradient passes back through this signal. A recipe stores only the signal's id."""

    signal: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "signal", _id(self, "signal", self.signal))

    @classmethod
    def at(cls, signal: Any) -> Self:
        return cls(signal)
