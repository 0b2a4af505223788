"""The terms of a recipe's loss: objectives and regularizers, built in or a user's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, cast, dataclass_transform

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snn.errors import SnnError
from snn.graph.recipe_terms import Term, check_number, element_id, element_ids

REGISTRY: dict[tuple[str, str], type["LossTerm"]] = {}
"""Users' objectives and regularizers, by (role, name)."""


@dataclass_transform(kw_only_default=True, frozen_default=True)
class LossTerm(Term):
    """A frozen dataclass of plain data. `class Mine(Objective, name="mine")` registers one, so bundles can name it."""

    role: ClassVar[str]
    registered_as: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str | None = None, **stored: Any) -> None:
        super().__init_subclass__(**stored)
        dataclass(frozen=True, kw_only=True)(cls)
        cls.registered_as = name
        if name is not None:
            earlier = REGISTRY.get((cls.role, name), cls)
            if earlier.__name__ != cls.__name__:  # A notebook cell may run twice; only another class is a clash.
                raise SnnError(f"the {cls.role} name {name!r} is taken by {earlier.__module__}.{earlier.__name__}")
            REGISTRY[cls.role, name] = cls

    def __post_init__(self) -> None:
        for each in fields(cast(Any, self)) if self.registered_as else ():
            what = f"{type(self).__name__}({each.name}=)"
            object.__setattr__(self, each.name, _plain_value(getattr(self, each.name), what))

    def to_named(self) -> dict[str, Any]:
        """A user's term as its registered name and its keywords."""
        if self.registered_as is None:
            name = type(self).__name__
            raise SnnError(f'{name} has no registered name; declare it as `class {name}(..., name="{name.lower()}")`')
        values = {each.name: getattr(self, each.name) for each in fields(cast(Any, self))}
        return {"name": self.registered_as, "values": values}

    @classmethod
    def from_named(cls, name: str, values: Mapping[str, Any]) -> Self:
        """The term that `to_named` described. Nothing is imported: a name that is not registered gives a stand-in."""
        if found := REGISTRY.get((cls.role, name)):
            return cast(Self, found(**values))
        shared = {each.name: values[each.name] for each in fields(cast(Any, cls))}
        stand_in: Any = _UnregisteredObjective if cls.role == "objective" else _UnregisteredRegularizer
        return stand_in(**shared, stored={"name": name, "values": dict(values)})

    def check_registered(self) -> None:
        """Refuse to train with a stand-in."""


def _plain_value(value: Any, what: str) -> Any:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_plain_value(item, what) for item in value)
    if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not np.isfinite(value)):
        raise SnnError(f"{what}: a bundle stores text, flags, finite numbers and lists of them; got {value!r}")
    return value


class Objective(LossTerm):
    """A loss between an output and a target. A subclass declares its keywords as fields, and writes `loss`.

    Args:
        prediction: A signal that has been made an output, or the output's name.
        target: The id of a target, such as a snapshot binding's `target_id`.
        weight: The factor of this term in the total loss.
        mask: The mask input whose false steps a per-step output ignores. Defaults to the graph's only mask.
    """

    role: ClassVar[str] = "objective"
    classifies: ClassVar[bool] = False
    """Whether the output scores classes and the target holds integer labels. If so, an accuracy is logged."""

    prediction: Any
    target: str
    weight: float = 1.0
    mask: Any = None

    def __post_init__(self) -> None:
        for name in ("prediction", "target") + (() if self.mask is None else ("mask",)):
            object.__setattr__(self, name, element_id(self, name, getattr(self, name)))
        check_number(self, "weight", 0, above=True)
        super().__post_init__()

    def loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        """One number, or losses that start with the axes (batch,) or (time, batch), which the trainer averages.

        Args:
            output: (batch, width), or (time, batch, width) with zeros at the steps that the mask leaves out.
            target: (batch, ...) or (time, batch, ...).
            mask: The (time, batch) valid steps of a per-step output, if it has a mask.
        """
        raise SnnError(f"{type(self).__name__} needs a method `loss(self, output, target, mask)`")


class CrossEntropy(Objective, stored_as="cross_entropy"):
    """Softmax cross-entropy with integer labels. A per-step output takes one label a sample, or one a step.

    Args:
        label_smoothing: The share of each label's probability that is spread evenly over all classes.
    """

    classifies: ClassVar[bool] = True
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "label_smoothing", 0, 1)

    def loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        if output.dim() == 2:
            return functional.cross_entropy(output, target, label_smoothing=self.label_smoothing)
        labels = target.expand(output.shape[:2])
        losses = functional.cross_entropy(
            output.flatten(0, 1), labels.flatten(), reduction="none", label_smoothing=self.label_smoothing
        )
        return losses.view_as(labels)


class PoissonLikelihood(Objective, stored_as="poisson"):
    """`exp(y) - target * y`: the negative log-likelihood, up to a constant, of counts whose log mean is output `y`."""

    def loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        return output.exp() - _with_width(target, output) * output


class MeanSquaredError(Objective, stored_as="mean_squared_error"):
    """`(y - target) ** 2`."""

    def loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        return (output - _with_width(target, output)).square()


def _with_width(target: Tensor, output: Tensor) -> Tensor:
    """The target of an output that is 1 wide may lack that axis, and would then broadcast across samples."""
    lacks_it = output.shape[-1] == 1 and (target.dim() == 1 or target.shape == output.shape[:-1])
    return target[..., None] if lacks_it else target


@dataclass(frozen=True, eq=False)
class Activity:
    """What a regularizer sees of one batch. Each list is in the order in which the regularizer named its entries."""

    counts: list[Tensor]
    """For `signals`: each cell's spikes in each sample's valid steps, as (batch, cells)."""
    seconds: float | Tensor
    """The time that they were counted over: one number, or one for each sample."""
    recordings: list[Tensor] = field(default_factory=list)
    """For `recorded`: (time, batch, ...)."""
    parameters: list[Tensor] = field(default_factory=list)
    mask: Tensor | None = None
    """The (time, batch) valid steps, if the batch has any others."""
    batch_mean: Callable[[Tensor], Tensor] = field(default=lambda values: values.mean(0))
    """The mean of (batch, ...) values over the whole batch, even if several processes share it."""

    @property
    def rates_hz(self) -> list[Tensor]:
        """`counts` as rates."""
        seconds = self.seconds[:, None] if isinstance(self.seconds, Tensor) else self.seconds
        return [count / seconds for count in self.counts]


class Regularizer(LossTerm):
    """A penalty on activity or parameters. A subclass declares its keywords as fields, and writes `penalty`.

    Args:
        strength: The factor of this term in the total loss.
        signals: Populations' spikes, to count. That is far cheaper than recording them.
        recorded: Signals of any kind, to record at every step.
        parameters: Weights, biases, delays or learnable constants.
    """

    role: ClassVar[str] = "regularizer"

    strength: float
    signals: Sequence[Any] = ()
    recorded: Sequence[Any] = ()
    parameters: Sequence[Any] = ()

    def __post_init__(self) -> None:
        named = [name for name in ("signals", "recorded", "parameters") if getattr(self, name) not in ((), [])]
        for name in named or ["signals"]:
            object.__setattr__(self, name, element_ids(self, name))
        check_number(self, "strength", 0)
        super().__post_init__()

    def penalty(self, activity: Activity) -> Tensor:
        """One number, before `strength`."""
        raise SnnError(f"{type(self).__name__} needs a method `penalty(self, activity)`")


class _RatePenalty(Regularizer):
    """A regularizer that reads only `signals`, and so has no keywords for the rest."""

    recorded: ClassVar[Sequence[Any]] = ()  # type: ignore[misc]
    parameters: ClassVar[Sequence[Any]] = ()  # type: ignore[misc]


class SpikeBudgetPenalty(_RatePenalty, stored_as="spike_budget"):
    """`strength * max(0, rate - ceiling_hz) ** 2`, averaged over signals and samples. Rates are population means."""

    ceiling_hz: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "ceiling_hz", 0)

    def penalty(self, activity: Activity) -> Tensor:
        rates = torch.stack([count.mean(1) for count in activity.counts]) / activity.seconds
        return torch.relu(rates - self.ceiling_hz).square().mean()


def UpperRatePenalty(*, signal: Any, threshold: float, strength: float) -> SpikeBudgetPenalty:
    """A spike budget of `threshold` Hz on one signal."""
    return SpikeBudgetPenalty(signals=(signal,), ceiling_hz=threshold, strength=strength)


class RateTarget(_RatePenalty, stored_as="rate_target"):
    """`strength * distance ** 2`, averaged over cells and signals, where each cell's rate is its mean over the batch.

    The distance is from `target_hz`, or from the range between `floor_hz` and `ceiling_hz`, either of which may be left
    out. Each is one number, or has one for each cell. A cell is free to be selective, since only its mean counts.
    """

    target_hz: Any = None
    floor_hz: Any = None
    ceiling_hz: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [name for name in ("target_hz", "floor_hz", "ceiling_hz") if getattr(self, name) is not None]
        if not given or (len(given) > 1 and "target_hz" in given):
            raise SnnError(f"RateTarget: give target_hz, or else floor_hz, ceiling_hz or both; got {given or 'none'}")
        for name in given:
            object.__setattr__(self, name, _rates(getattr(self, name), f"RateTarget: {name}"))
        low, high = self.limits
        if low.ndim and high.ndim and low.size != high.size:
            raise SnnError(f"RateTarget: floor_hz has {low.size} rates, and ceiling_hz has {high.size}")
        if (low > high).any():
            raise SnnError("RateTarget: floor_hz must not be above ceiling_hz")
        object.__setattr__(self, "_placed", {})

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest rate that cost nothing."""
        low, high = (self.floor_hz, self.ceiling_hz) if self.target_hz is None else (self.target_hz, self.target_hz)
        return np.array(0.0 if low is None else low), np.array(np.inf if high is None else high)

    def penalty(self, activity: Activity) -> Tensor:
        rates = [activity.batch_mean(rate) for rate in activity.rates_hz]
        low, high = self._limits_like(rates[0])
        return torch.stack([(rate - rate.detach().clamp(low, high)).square().mean() for rate in rates]).mean()

    def _limits_like(self, rate: Tensor) -> list[Tensor]:
        """They are kept on each device, because copying them there would wait for it."""
        placed = vars(self)["_placed"]
        if (key := (rate.device, rate.dtype)) not in placed:
            with torch.inference_mode(False):
                placed[key] = [torch.from_numpy(limit).to(rate) for limit in self.limits]
        return placed[key]


def _rates(value: Any, what: str) -> float | tuple[float, ...]:
    rates = np.array(_plain_value(value, what), dtype=object).reshape(-1)
    if not rates.size or not all(type(rate) in (int, float) and rate >= 0 for rate in rates):
        raise SnnError(f"{what} must be a rate in Hz, or one for each cell, and not negative; got {value!r}")
    return tuple(map(float, rates)) if np.ndim(value) else float(rates[0])


class _Unregistered(LossTerm):
    """Stands in for a user's term that has not been imported. A network can be run without its loss."""

    stored: dict[str, Any]

    def to_named(self) -> dict[str, Any]:
        return self.stored

    def check_registered(self) -> None:
        raise SnnError(
            f"the {self.role} {self.stored['name']!r} is not registered; import the module that defines it before you "
            "load the bundle (on the command line, --import MODULE)"
        )


class _UnregisteredObjective(Objective, _Unregistered):
    pass


class _UnregisteredRegularizer(Regularizer, _Unregistered):
    pass
