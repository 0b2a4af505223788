"""The interface of a neuron model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from snn.dynamics.base import Dynamics, Values

Spike = Callable[[Tensor], Tensor]
"""1 where its argument is at least 0, else 0, with the surrogate's derivative."""


class Drive:
    """What reaches a population in one step. A part that nothing feeds is zero, and `part in drive` is false."""

    PARTS = ("current", "jump", "excitatory", "inhibitory", "noise")

    current: Tensor
    """nA: the excitatory port less the inhibitory one."""
    jump: Tensor
    """mV to add to the voltage: the excitatory port less the inhibitory one."""
    excitatory: Tensor
    """The conductance on the excitatory port, in uS."""
    inhibitory: Tensor
    """The conductance on the inhibitory port, in uS."""
    noise: Tensor
    """A fresh standard normal draw for each cell."""

    def __init__(self, parts: Mapping[str, Tensor], zero: Tensor) -> None:
        self._parts, self._zero = parts, zero
        self.read: set[str] = set()

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def __getattr__(self, part: str) -> Tensor:
        if part not in self.PARTS:
            raise AttributeError(f"a drive has no {part!r}; its parts are {', '.join(self.PARTS)}")
        self.read.add(part)
        return self._parts.get(part, self._zero)


@dataclass(frozen=True)
class Scale:
    """The rough size of a cell's response, from which default weights and the default surrogate are set."""

    rest_mv: float
    span_mv: float
    """From rest to firing."""
    tau_ms: float
    capacitance_nf: float
    upswing_mv: float = 0.0
    """From where firing starts to where the spike is counted, in a cell that makes its own upswing."""


class Neuron(Dynamics):
    """A cell model: constants as fields, a starting state, and one step of its dynamics in elementwise PyTorch."""

    role: ClassVar[str] = "neuron"
    units: ClassVar[Mapping[str, str]] = {}
    """Units of the signals other than spikes and voltages."""

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        """Each state variable's starting value. One of them is "voltage"."""
        return {"voltage": 0.0}

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        """Every state variable's next value, and any other signals. A cell that fires returns "spikes"."""
        raise NotImplementedError

    def scale(self) -> Scale:
        """By default, read from `resting_mv`, `threshold_mv`, `tau_mem` and `capacitance_nf`, where they exist."""
        rest, tau = self.typical("resting_mv", 0.0), self.typical("tau_mem", self.typical("tau", 20.0))
        span = self.typical("threshold_mv", self.typical("threshold", rest + 1)) - rest
        if span <= 0:  # a cell that fires at rest
            span = rest + span - self.typical("reset_mv", rest + span - 1)
        return Scale(rest, span, tau, self.typical("capacitance_nf", tau))

    def scale_at(self, dt_ms: float) -> Scale:
        """`scale`, at this time step. Only a cell whose constants count steps depends on it."""
        return self.scale()


class _DampedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, change: Tensor, share: Tensor) -> Tensor:
        ctx.save_for_backward(share)
        return value + change

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad * ctx.saved_tensors[0], None


def add_damped(value: Tensor, change: Tensor, damping: Tensor) -> Tensor:
    """`value + change`, where `change` gets only `1 / damping` of the gradient."""
    return _DampedSum.apply(value, change, 1 / damping)
