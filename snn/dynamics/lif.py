"""Leaky integrate-and-fire cells, and the membrane that they share."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from snn.dynamics.base import Values, approach
from snn.dynamics.constants import Value, constant
from snn.dynamics.neuron import Drive, Neuron, Scale, Spike, add_damped
from snn.dynamics.surrogates import FastSigmoid
from snn.errors import SnnError
from snn.units import ms


def total(*terms: Tensor | None) -> Tensor | None:
    """The sum of the terms that are present."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


class Membrane(Neuron):
    """A leaky membrane with a threshold, a reset and a refractory period. Subclasses add to `step`."""

    units: ClassVar[dict[str, str]] = {"recovery": "nA", "adaptation": "mV"}

    tau_mem: Value = constant(20 * ms)
    capacitance_nf: Value = constant(1.0, "nF", sign="positive")
    resting_mv: Value = constant(-65.0, "mV")
    threshold_mv: Value = constant(-50.0, "mV")
    reset_mv: Value = constant(-65.0, "mV")
    initial_voltage_mv: Value = constant(None, "mV")
    """By default, the resting voltage."""
    refractory: Value = constant(0 * ms, steps=True)
    reset: str = "hard"
    """"hard" sets the voltage to `reset_mv`; "subtract" lowers it by `threshold_mv - reset_mv`."""
    bias_na: Value = constant(0.0, "nA")
    noise_mv: Value = constant(0.0, "mV", sign="non-negative")
    """The standard deviation that noise gives the voltage of a cell at rest."""
    voltage_grad_dampen: Value = constant(1.0, sign="positive", learnable=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if self.reset not in ("hard", "subtract"):
            raise SnnError(f"{name}(reset=): expected 'hard' or 'subtract', got {self.reset!r}; see also reset_mv")
        reset, threshold = self.value("reset_mv").ravel(), self.value("threshold_mv").ravel()
        if (reset.size == threshold.size or 1 in (reset.size, threshold.size)) and (reset >= threshold).any():
            raise SnnError(f"{name}: reset_mv ({reset.max():g}) must lie below threshold_mv ({threshold.min():g})")

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        voltage = c.resting_mv if self.initial_voltage_mv is None else c.initial_voltage_mv
        return {"voltage": voltage} | ({} if self.always("refractory", 0) else {"refractory": 0.0})

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        return self.fire(self.integrate(state.voltage, drive, c), c.threshold_mv, state, c, spike)

    def integrate(self, v: Tensor, drive: Drive, c: Values, intrinsic: Tensor | None = None) -> Tensor:
        """The voltage one step on, solved exactly for a current that is constant within the step."""
        span = c.dt / c.tau_mem
        decay, gain = torch.exp(-span), approach(span) * c.tau_mem / c.capacitance_nf
        # The pull towards rest uses the rounded decay, so that a cell at rest stays there.
        u = decay * v + ((1 - decay) * c.resting_mv + gain * c.bias_na)
        current = total(drive.current if "current" in drive else None, intrinsic)
        u = self.disturb(u if current is None else u + gain * current, drive, c, span)
        return u if self.always("voltage_grad_dampen", 1) else add_damped(v, u - v, c.voltage_grad_dampen)

    def disturb(self, u: Tensor, drive: Drive, c: Values, span: Tensor) -> Tensor:
        """Adds voltage jumps and noise. `span` is the length of a step, in membrane time constants."""
        if "jump" in drive:
            u = u + drive.jump
        return u if self.always("noise_mv", 0) else u + (c.noise_mv * torch.sqrt(approach(2 * span))) * drive.noise

    def fire(self, u: Tensor, threshold: Tensor, state: Values, c: Values, spike: Spike) -> dict[str, Tensor]:
        """Spikes, the reset and the refractory count. No gradient passes from the reset to the spike."""
        spikes = spike(u - threshold)
        new = {}
        if not self.always("refractory", 0):
            held = state.refractory > 0
            spikes = spikes.masked_fill(held, 0.0)
            u = torch.where(held, c.reset_mv if self.reset == "hard" else state.voltage, u)
            new["refractory"] = torch.where(spikes > 0, c.refractory, torch.relu(state.refractory.detach() - 1))
        lowered = c.reset_mv if self.reset == "hard" else u - (c.threshold_mv - c.reset_mv)
        return new | {"voltage": torch.where(spikes > 0, lowered, u), "spikes": spikes}


class CUBA_LIF(Membrane, name="cuba_lif"):
    """Current-based: `C dv/dt = -(C / tau_mem) (v - rest) + I`."""


LIF = CUBA_LIF


class ConductanceMembrane(Membrane):
    """A membrane that also takes conductances."""

    leak_us: Value = constant(None, "uS", sign="positive")
    """If given, it sets the time constant, as `capacitance_nf / leak_us`, in place of `tau_mem`."""
    excitatory_reversal_mv: Value = constant(0.0, "mV")
    inhibitory_reversal_mv: Value = constant(-80.0, "mV")
    floor_mv: Value = constant(-200.0, "mV")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.leak_us is not None and "tau_mem" in self.learnable:
            raise SnnError(f"{type(self).__name__}: leak_us sets the time constant, so tau_mem cannot be learnable")

    def leak(self, c: Values) -> Tensor:
        """The leak conductance, in uS."""
        return c.capacitance_nf / c.tau_mem if self.leak_us is None else c.leak_us

    def integrate(self, v: Tensor, drive: Drive, c: Values, intrinsic: Tensor | None = None) -> Tensor:
        """Exponential Euler: exact for conductances that are constant within the step."""
        conductance = leak = self.leak(c)
        inflow = leak * c.resting_mv + c.bias_na
        for port in ("excitatory", "inhibitory"):
            if port in drive:
                conductance = conductance + getattr(drive, port)
                inflow = inflow + getattr(drive, port) * getattr(c, f"{port}_reversal_mv")
        current = total(drive.current if "current" in drive else None, intrinsic)
        target = (inflow if current is None else inflow + current) / conductance
        rate = -c.dt / c.capacitance_nf
        change = self.disturb((v - target) * torch.expm1(conductance * rate), drive, c, -leak * rate)
        u = v + change if self.always("voltage_grad_dampen", 1) else add_damped(v, change, c.voltage_grad_dampen)
        return torch.where(u < c.floor_mv, c.floor_mv, u)

    def scale(self) -> Scale:
        scale = super().scale()
        return (
            scale if self.leak_us is None else replace(scale, tau_ms=scale.capacitance_nf / self.typical("leak_us", 1))
        )


class COBA_LIF(ConductanceMembrane, name="coba_lif"):
    """Conductance-based: `C dv/dt = -gL (v - rest) - Ge (v - Ee) - Gi (v - Ei) + I`.

    A cell with `tau_mem` of 15 ms or more defaults to 1 nF and a 3 ms refractory period; a faster one to half of each.
    """

    capacitance_nf: Value = constant(None, "nF", sign="positive")
    refractory: Value = constant(None, "ms", steps=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        size = 1.0 if np.mean(self.value("tau_mem")) >= 15 else 0.5
        if self.capacitance_nf is None:
            object.__setattr__(self, "capacitance_nf", size)
        if self.refractory is None:
            object.__setattr__(self, "refractory", 3 * size * ms)


class LeakyIntegrator(Neuron, name="leaky_integrator"):
    """A membrane that emits no spikes: `tau dv/dt = -v + I`.

    With `soft_reset_threshold`, a voltage that reaches it is lowered by it, and that reset carries gradient.
    """

    tau: Value = constant(20 * ms)
    soft_reset_threshold: Value = constant(None, "mV", sign="positive")
    surrogate_slope: Value = constant(5.0, sign="positive", learnable=False)
    initial_voltage: Value = constant(0.0, "mV")
    bias_na: Value = constant(0.0, "nA")

    def initial(self, c: Values) -> dict[str, Tensor | float]:
        return {"voltage": c.initial_voltage}

    def step(self, state: Values, drive: Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        u, gain = torch.exp(-c.dt / c.tau) * state.voltage, approach(c.dt / c.tau)
        if not self.always("bias_na", 0):
            u = u + gain * c.bias_na
        if "current" in drive:
            u = u + gain * drive.current
        if "jump" in drive:
            u = u + drive.jump
        if self.soft_reset_threshold is None:
            return {"voltage": u, "pre_reset_voltage": u}
        crossed = _SOFT_RESET.spike(u - c.soft_reset_threshold, Values(slope=c.surrogate_slope, gain=1.0))
        return {"voltage": u - crossed * c.soft_reset_threshold, "pre_reset_voltage": u}


_SOFT_RESET = FastSigmoid()
