"""What changes as training goes on. Each is a function of the update's number alone, so a resumed run agrees."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from snn.errors import SnnError
from snn.graph.recipe_terms import Term, check_count, check_number
from snn.units import Quantity, ms, scalar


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
        return _along_cosine(1, self.floor, progress)


@dataclass(frozen=True, kw_only=True)
class OneCycleSchedule(Term, stored_as="one_cycle"):
    """The rates of PyTorch's `OneCycleLR`, with each group's `lr` as its peak. Momentum does not cycle.

    They rise from `start` times the peak over the share `rise` of `epochs`, fall to `floor` times it, and stay.
    """

    epochs: int
    rise: float = 0.3
    start: float = 0.04
    floor: float = 4e-6

    def __post_init__(self) -> None:
        check_count(self, "epochs")
        for name in ("rise", "start", "floor"):
            check_number(self, name, 0, 1)

    def factor(self, update: int, per_epoch: int) -> float:
        """The multiplier of every learning rate at an update, counted from 0."""
        updates = self.epochs * per_epoch
        peak = max(0.0, self.rise * updates - 1)
        if update <= peak:
            return _along_cosine(self.start, 1, update / peak if peak else 1)
        return _along_cosine(1, self.floor, (update - peak) / (updates - 1 - peak) if update < updates - 1 else 1)


def _along_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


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
class SlopeAnnealing(Term, stored_as="slope_annealing"):
    """In training, `Model.slope_factor` goes in a straight line from `start` to `end` at `epochs`, and stays there.

    It multiplies the slope of each population's surrogate.
    """

    start: float = 1.0
    end: float
    epochs: float

    def __post_init__(self) -> None:
        for name in ("start", "end", "epochs"):
            check_number(self, name, 0, above=True)

    def at(self, update: int, per_epoch: int) -> float:
        """The factor at an update, counted from 0."""
        return self.start + (self.end - self.start) * min(1.0, update / (self.epochs * per_epoch))
