"""Cells without units, as deep-learning libraries write them: their constants count steps, whatever `dt` is."""

import torch
from torch import Tensor

from snn.dynamics.base import Values
from snn.dynamics.constants import Value, constant
from snn.dynamics.neuron import Drive, Neuron, Scale, Spike
from snn.errors import SnnError

RESETS = ("subtract_next_step", "subtract", "hard")

_TINY = 2.0**-126
"""The least normal float32. Taking it off changes only a zero, so `spike(u - _TINY)` fires where `u > 0`."""

_LONGEST_TAU_MS = 20.0
"""Default weights for a slower leak would be so small that a short run stayed silent."""


class Unitless(Neuron):
    """A voltage that starts at 0, adds its input at each step, and fires when it is above the threshold.

    A jump and a current count alike: each is added as it is.
    """

    threshold: Value = constant(1.0)
    reset: str = "subtract_next_step"
    """"subtract_next_step" takes the threshold off in the step after a spike, "subtract" does so at once, and "hard"
    sets the voltage to 0. Only "subtract" passes a gradient from the reset to the spike."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, torch.nn.Parameter):  # it would be read once, and then never learn
                raise SnnError(f"{type(self).__name__}({name}=): pass snn.Learnable(value), not a Parameter")
        super().__post_init__()
        if self.reset not in RESETS:
            raise SnnError(f"{type(self).__name__}(reset=): expected one of {RESETS}, got {self.reset!r}")

    def decayed(self, v: Tensor, c: Values) -> Tensor:
        """What is left of a voltage after one step."""
        return v

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        def above_threshold(v: Tensor) -> Tensor:
            return spike(v - c.threshold - _TINY)

        # The terms are added in snnTorch's order, so that they round as they do there.
        u = self.decayed(state.voltage, c)
        for part in ("jump", "current"):
            if part in drive:
                u = u + getattr(drive, part)
        if self.reset == "hard":
            spikes = above_threshold(u)
            return {"voltage": torch.where(spikes > 0, 0.0, u), "spikes": spikes, "pre_reset_voltage": u}
        owed = above_threshold(state.voltage).detach()
        u = u - owed * c.threshold
        spikes = above_threshold(u)
        # snnTorch takes `owed` off under either reset, and for "subtract" gives it back once the spike is decided.
        v = u if self.reset == "subtract_next_step" else u - (spikes - owed) * c.threshold
        return {"voltage": v, "spikes": spikes, "pre_reset_voltage": u}

    def scale(self) -> Scale:
        return self.scale_at(1.0)

    def scale_at(self, dt_ms: float) -> Scale:
        leak = max(1 - self.typical("beta", 1.0), min(dt_ms / _LONGEST_TAU_MS, 1.0))
        return Scale(0.0, abs(self.typical("threshold", 1.0)) or 1.0, tau_ms=dt_ms / leak, capacitance_nf=dt_ms)


class Leaky(Unitless, name="leaky"):
    """`v = beta * v + input`: snnTorch's cell of the same name. A learnable `beta` stays within [0, 1]."""

    beta: Value = constant(0.9, sign="fraction", positional=True)

    def decayed(self, v: Tensor, c: Values) -> Tensor:
        return c.beta * v


class IF(Unitless, name="if"):
    """`v = v + input`: an integrate-and-fire cell without a leak. With `reset="hard"` it is NIR's."""
