"""Cells with a second, slower variable."""

from dataclasses import replace

import torch
from torch import Tensor

from snn.dynamics.base import Values, approach
from snn.dynamics.constants import Value, constant
from snn.dynamics.lif import ConductanceMembrane, Membrane
from snn.dynamics.neuron import Drive, Neuron, Scale, Spike
from snn.units import ms


def _tamed(v: Tensor, onset: Tensor | float) -> Tensor:
    """`v`, without gradient above `onset`. The upswing of a spike would otherwise multiply it at every step."""
    return torch.where(v > onset, v.detach(), v)


class ALIF(Membrane, name="alif"):
    """A current-based LIF whose threshold rises by `adaptation_mv` at each spike, then relaxes (Bellec et al. 2018)."""

    tau_adapt: Value = constant(200 * ms)
    adaptation_mv: Value = constant(1.5, "mV")

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return super().initial(c) | {"adaptation": 0.0}

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        adaptation = state.adaptation * torch.exp(-c.dt / c.tau_adapt)
        new = self.fire(self.integrate(state.voltage, drive, c), c.threshold_mv + adaptation, state, c, spike)
        return new | {"adaptation": adaptation + c.adaptation_mv * new["spikes"]}


class _Recovering(Membrane):
    """Adds a current `-w`, where `tau_adapt dw/dt = coupling (v - rest) - w` and each spike adds `increment_na`.

    `w` is updated from the new voltage (symplectic Euler), which keeps the cell's oscillation stable.
    """

    tau_adapt: Value = constant(100 * ms)
    coupling_us: Value = constant(0.05, "uS")
    increment_na: Value = constant(0.1, "nA")

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return super().initial(c) | {"recovery": 0.0}

    def intrinsic(self, state: Values, c: Values) -> Tensor:
        """The cell's own current, in nA."""
        return -state.recovery

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        u = self.integrate(state.voltage, drive, c, self.intrinsic(state, c))
        new = self.fire(u, c.threshold_mv, state, c, spike)
        decay, gain = torch.exp(-c.dt / c.tau_adapt), approach(c.dt / c.tau_adapt) * c.coupling_us
        recovery = decay * state.recovery + gain * (new["voltage"] - c.resting_mv)
        return new | {"recovery": recovery + c.increment_na * new["spikes"]}


class AdLIF(_Recovering, name="adlif"):
    """The adaptive LIF with a recovery current, in the symplectic form of Baronig et al. (2024)."""


class AdEx(_Recovering, ConductanceMembrane, name="adex"):
    """The adaptive exponential cell, with the constants of Brette and Gerstner (2005).

    The upswing `gL * sharpness * exp((v - onset) / sharpness)` ends in a spike at `threshold_mv`.
    """

    tau_mem: Value = constant(281 / 30 * ms)
    capacitance_nf: Value = constant(0.281, "nF", sign="positive")
    resting_mv: Value = constant(-70.6, "mV")
    reset_mv: Value = constant(-70.6, "mV")
    threshold_mv: Value = constant(-40.4, "mV")
    onset_mv: Value = constant(-50.4, "mV")
    sharpness_mv: Value = constant(2.0, "mV", sign="positive")
    tau_adapt: Value = constant(144 * ms)
    coupling_us: Value = constant(0.004, "uS")
    increment_na: Value = constant(0.0805, "nA")

    def intrinsic(self, state: Values, c: Values) -> Tensor:
        # By e^20 the cell fires within the step anyway; the cap keeps a high threshold from overflowing.
        exponent = ((_tamed(state.voltage, c.onset_mv) - c.onset_mv) * (1 / c.sharpness_mv)).clamp(max=20.0)
        return (self.leak(c) * c.sharpness_mv) * torch.exp(exponent) - state.recovery

    def scale(self) -> Scale:
        scale = super().scale()
        span = self.typical("onset_mv", 0) - scale.rest_mv
        return replace(scale, span_mv=span, upswing_mv=scale.span_mv - span) if 0 < span < scale.span_mv else scale


class Izhikevich(Neuron, name="izhikevich"):
    """`dv/dt = 0.04 v^2 + 5 v + 140 - u + I` and `du/dt = a (b v - u)`, by forward Euler (Izhikevich 2003).

    A spike at `threshold_mv` sets `v` to `c` and adds `d` to `u`. The defaults are a regular-spiking cell of 1 nF.
    """

    a: Value = constant(0.02, sign="positive")
    b: Value = constant(0.2)
    c: Value = constant(-65.0)
    d: Value = constant(8.0)
    threshold_mv: Value = constant(30.0, "mV")
    initial_voltage_mv: Value = constant(-65.0, "mV")
    bias_na: Value = constant(0.0, "nA")
    noise: Value = constant(0.0, sign="non-negative")
    """In mV per square root of a ms."""
    excitatory_reversal_mv: Value = constant(0.0, "mV")
    inhibitory_reversal_mv: Value = constant(-80.0, "mV")

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return {"voltage": c.initial_voltage_mv, "recovery": c.b * c.initial_voltage_mv}

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        v = state.voltage
        tamed = _tamed(v, -62.5)  # where the parabola starts to rise
        slope = (0.04 * tamed + 5) * tamed + (140 + c.bias_na) - state.recovery
        u = v + c.dt * (slope + drive.current if "current" in drive else slope)
        for port in ("excitatory", "inhibitory"):
            if port in drive:  # implicitly, so that no conductance carries the voltage past its reversal
                opened = c.dt * getattr(drive, port)
                u = (u + opened * getattr(c, f"{port}_reversal_mv")) / (1 + opened)
        if "jump" in drive:
            u = u + drive.jump
        if not self.always("noise", 0):
            u = u + (c.noise * torch.sqrt(c.dt)) * drive.noise
        spikes = spike(u - c.threshold_mv)
        recovery = state.recovery + (c.dt * c.a) * (c.b * v - state.recovery) + c.d * spikes.detach()
        return {"voltage": torch.where(spikes > 0, c.c, u), "recovery": recovery, "spikes": spikes}

    def scale(self) -> Scale:
        return Scale(
            rest_mv=-70.0,
            span_mv=20.0,
            tau_ms=4.0,
            capacitance_nf=1.0,
            upswing_mv=max(0.0, self.typical("threshold_mv", 30) + 50),
        )
