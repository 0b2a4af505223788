"""Synapse models. Each projection has one synapse for each target cell, fed the weighted sum of what arrives."""

from typing import ClassVar

import torch
from torch import Tensor

from snn.dynamics.base import Dynamics, Values, approach
from snn.dynamics.constants import Value, constant
from snn.units import ms


class Synapse(Dynamics):
    """Turns what arrives into a current, a conductance or a voltage jump. The port sets its sign."""

    role: ClassVar[str] = "synapse"
    output: ClassVar[str] = "current"
    """"current" (nA), "conductance" (uS) or "jump" (mV). `step` returns it under this name."""

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        """Each state variable's starting value."""
        return {}

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        """Every state variable's next value, and the output. `voltage` is the target's, before its own step."""
        raise NotImplementedError

    def area(self, dt_ms: float) -> float:
        """The output after one spike of weight 1, integrated over time in ms. Default weights are set from it."""
        return self.typical("tau", dt_ms)


class _Exponential(Synapse):
    """Decays, then jumps by the weight of each spike."""

    tau: Value = constant(5 * ms)

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return {self.output: 0.0}

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        return {self.output: getattr(state, self.output) * torch.exp(-c.dt / c.tau) + arrived}


class ExponentialCurrent(_Exponential, name="exponential_current"):
    """A current that jumps by the weight, in nA, and decays."""


class AMPA(_Exponential, name="ampa"):
    """A fast conductance that jumps by the weight, in uS, and decays."""

    output: ClassVar[str] = "conductance"
    tau: Value = constant(2 * ms)


class GABA(_Exponential, name="gaba"):
    """A slower conductance that jumps by the weight, in uS, and decays."""

    output: ClassVar[str] = "conductance"
    tau: Value = constant(9 * ms)


class Delta(Synapse, name="delta"):
    """Adds its weight, in mV, to the voltage."""

    output: ClassVar[str] = "jump"

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        return {"jump": arrived}


class Direct(Synapse, name="direct"):
    """Injects a continuous signal, times its weight, as a current in nA."""

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        return {"current": arrived}


class Impulse(Synapse, name="impulse"):
    """Delivers each spike's weight as a charge, in nA ms, within one step."""

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        return {"current": arrived * (1 / c.dt)}

    def area(self, dt_ms: float) -> float:
        return 1.0


class DoubleExponential(Synapse, name="double_exponential"):
    """A conductance that rises and decays, with the area of a single exponential of `tau_decay`.

    Two filters in a row give the difference of exponentials, and stay valid where the time constants meet.
    """

    output: ClassVar[str] = "conductance"
    tau_rise: Value = constant(0.5 * ms)
    tau_decay: Value = constant(5 * ms)

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return {"rising": 0.0, "open": 0.0}

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        rising = state.rising * torch.exp(-c.dt / c.tau_rise) + arrived
        opened = state.open * torch.exp(-c.dt / c.tau_decay) + rising * approach(c.dt / c.tau_rise)
        return {"rising": rising, "open": opened, self.output: opened}

    def area(self, dt_ms: float) -> float:
        return self.typical("tau_decay", dt_ms)


class DoubleExponentialCurrent(DoubleExponential, name="double_exponential_current"):
    """The same time course as a current, in nA."""

    output: ClassVar[str] = "current"


class NMDA(DoubleExponential, name="nmda"):
    """A slow conductance under the magnesium block of Jahr and Stevens (1990), which depolarisation lifts."""

    tau_rise: Value = constant(2 * ms)
    tau_decay: Value = constant(100 * ms)
    magnesium_mm: Value = constant(1.0, sign="non-negative")

    def step(self, state: Values, arrived: Tensor, voltage: Tensor, c: Values) -> dict[str, Tensor]:
        new = super().step(state, arrived, voltage, c)
        return new | {"conductance": new["open"] / (1 + (c.magnesium_mm / 3.57) * torch.exp(-0.062 * voltage))}

    def area(self, dt_ms: float) -> float:
        return super().area(dt_ms) / (1 + 10 * self.typical("magnesium_mm", 1.0))  # the block at -58 mV
