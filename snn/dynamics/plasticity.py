"""Plasticity rules: traces of the two cells' spikes, and what a spike does to the weight between them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from torch import Tensor

from snn.dynamics.base import Dynamics, Values
from snn.dynamics.constants import WEIGHT, Value, constant
from snn.errors import SnnError
from snn.settings import flag
from snn.units import Quantity, in_unit, ms


class Plasticity(Dynamics):
    """A rule that changes each weight of a projection when a spike arrives at it, and when its target fires.

    Its constants are single numbers. Declare one that is in the weight's unit as `snn.constant(unit="weight")`.

    In the two `on_` methods, `source` and `target` hold the cells' traces by name. The cell that set the method off
    also has `.spikes`, its number of spikes in the step. A target has its `.voltage`, and the `.modulator` of the
    projection. No trace includes the step's own spikes yet, except those of the source in `on_target_spike`.
    """

    role: ClassVar[str] = "plasticity"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.rules:
            if name in self.learnable or name in self.drawn or self.value(name).ndim:
                raise SnnError(f"{type(self).__name__}({name}=): a rule's constant is one fixed number")

    def source_traces(self, c: Values) -> Mapping[str, Tensor | Quantity | float]:
        """The time constant of each trace that a source keeps: one of `c`, a time, or a number of ms."""
        return {}

    def target_traces(self, c: Values) -> Mapping[str, Tensor | Quantity | float]:
        """Likewise for a target."""
        return {}

    def after_spikes(self, name: str, trace: Tensor, spikes: Tensor, c: Values) -> Tensor:
        """A trace after a step in which its cell fired `spikes` times, which is usually 0 or 1."""
        return trace + spikes

    def on_source_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        """The weight after it has delivered a spike."""
        return weight

    def on_target_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        """The weight after its target has fired."""
        return weight

    def weight_range(self) -> tuple[float, float] | None:
        """The bounds that the rule keeps, if any. They are the default constraint of the starting weights."""
        return None

    def for_weights_in(self, unit: str, what: str) -> Self:
        """This rule, with its constants in the weight's unit as plain numbers."""
        converted: dict[str, Any] = {
            name: in_unit(value, unit, f"{type(self).__name__}({name}=) of {what}")
            for name, rule in self.rules.items()
            if rule.unit == WEIGHT and isinstance(value := getattr(self, name), Quantity)
        }
        return replace(self, **converted) if converted else self


class STDP(Plasticity, name="stdp"):
    """Spike-timing-dependent plasticity between all pairs of spikes (Song, Miller and Abbott 2000).

    A target's spike `t` after a source's arrives adds `a_plus * exp(-t / tau_pre)` to the weight. One `t` before it
    subtracts `a_minus * exp(-t / tau_post)`. Weights stay from 0 to `w_max`.
    """

    tau_pre: Value = constant(20 * ms)
    tau_post: Value = constant(20 * ms)
    a_plus: Value = constant(unit=WEIGHT, sign="non-negative")
    a_minus: Value = constant(unit=WEIGHT, sign="non-negative")
    w_max: Value = constant(unit=WEIGHT, sign="positive")
    multiplicative: bool = False
    """Scale a rise by `1 - weight / w_max` and a fall by `weight / w_max`, which keeps weights off the bounds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "multiplicative", flag(self.multiplicative, "STDP(multiplicative=)"))

    def source_traces(self, c: Values) -> Mapping[str, Tensor]:
        return {"trace": c.tau_pre}

    def target_traces(self, c: Values) -> Mapping[str, Tensor]:
        return {"trace": c.tau_post}

    def on_source_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        fall = c.a_minus * (weight / c.w_max) if self.multiplicative else c.a_minus
        return (weight - fall * target.trace * source.spikes).clamp(min=0)

    def on_target_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        rise = c.a_plus * (1 - weight / c.w_max) if self.multiplicative else c.a_plus
        return (weight + rise * source.trace * target.spikes).minimum(c.w_max)

    def weight_range(self) -> tuple[float, float]:
        return 0.0, float(self.value("w_max"))


class InhibitorySTDP(Plasticity, name="inhibitory_stdp"):
    """Inhibition that grows or shrinks until its target fires at `target_hz` (Vogels et al. 2011).

    Two spikes that are `t` apart, in either order, add `rate * exp(-t / tau)` to the weight. Each source's spike
    also subtracts `rate * 2 * target_hz * tau`. Weights stay from 0 to `w_max`.
    """

    tau: Value = constant(20 * ms)
    rate: Value = constant(unit=WEIGHT, sign="non-negative")
    target_hz: Value = constant(3.0, "Hz", sign="non-negative")
    w_max: Value = constant(unit=WEIGHT, sign="positive")

    def source_traces(self, c: Values) -> Mapping[str, Tensor]:
        return {"trace": c.tau}

    def target_traces(self, c: Values) -> Mapping[str, Tensor]:
        return {"trace": c.tau}

    def on_source_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        depression = 2 * c.target_hz * c.tau / 1000
        return (weight + c.rate * (target.trace - depression) * source.spikes).clamp(min=0).minimum(c.w_max)

    def on_target_spike(self, weight: Tensor, source: Values, target: Values, c: Values) -> Tensor:
        return (weight + c.rate * source.trace * target.spikes).minimum(c.w_max)

    def weight_range(self) -> tuple[float, float]:
        return 0.0, float(self.value("w_max"))
