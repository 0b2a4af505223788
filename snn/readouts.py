"""The standard ways from a signal over time to class scores.

Each takes `weight=` as `connect` does, and names its parameter `<name>_projection.weight`.
"""

import math
from dataclasses import dataclass
from typing import Any

from snn import ops
from snn.dynamics import Impulse, LeakyIntegrator
from snn.dynamics.keywords import strict_keywords
from snn.errors import SnnError
from snn.graph.defaults import NOMINAL_RATE
from snn.graph.elements import Population, Signal, SignalLike
from snn.graph.network import Network
from snn.graph.weights import Bounds, NonNegative, Normal, with_scaling
from snn.settings import whole_number
from snn.units import Quantity, ms, scalar

__all__ = ["CumulativePotential", "FinalVoltage", "MaxVoltage", "MeanVoltage", "Readout", "SpikeCount", "SpikeRate"]

_NOMINAL_COUNT = NOMINAL_RATE * 200  # spikes in a presentation of 200 ms
_FINAL_TAU = 20 * ms


@dataclass(frozen=True)
class Readout:
    """Stands for its signal, whose attributes it has, and lists the ids of its parameters."""

    signal: Signal
    parameters: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "signal":
            raise AttributeError(name)
        return getattr(self.signal, name)


def _scaled(source: Signal, size: float) -> Normal:
    """A draw that gives scores of about a half, from a source whose reduced values are about `size`."""
    return Normal(0.0, 0.5 / (size * math.sqrt(source.width)), scaling="direct")


def _project(net: Network, source: Signal, classes: int, name: str, weight: Any) -> tuple[Signal, tuple[str, ...]]:
    size = whole_number(classes, f"the classes of readout {name!r}")
    projected = ops.linear(source, size=size, name=f"{name}_projection", weight=weight)
    return projected, net.operations[projected.owner].parameter_ids


def _integrate(
    net: Network, source: Signal, classes: int, name: str, neuron: LeakyIntegrator, weight: Any, constraint: Any
) -> tuple[Population, tuple[str, ...]]:
    size = whole_number(classes, f"the classes of readout {name!r}")
    cells = net.population(f"{name}_integrator", size=size, neuron=neuron)
    projection = net.connect(
        source, cells.excitatory, name=f"{name}_projection", synapse=Impulse(), weight=weight, constraint=constraint
    )
    return cells, projection.parameter_ids + cells.parameter_ids


def _free_membrane(
    net: Network, source: Signal, classes: int, name: str, tau: Quantity, weight: Any
) -> tuple[Population, tuple[str, ...]]:
    """A leaky membrane for each class, with signed weights and no reset."""
    if weight is None and source.signal_type == "spikes":
        weight = _scaled(source, 4 * NOMINAL_RATE)
    return _integrate(net, source, classes, name, LeakyIntegrator(tau=tau), with_scaling(weight, "direct"), None)


def _summed(source: Signal, weight: Any, dt_ms: float) -> Any:
    """The default weight of a readout that sums over time."""
    if weight is not None:
        return weight
    if source.signal_type == "spikes" or source.unit == "spike":
        return _scaled(source, _NOMINAL_COUNT)
    return _scaled(source, 200 / dt_ms * (65 if source.signal_type == "voltage" else 1))


@strict_keywords
def MeanVoltage(
    *,
    source: SignalLike,
    classes: int,
    name: str,
    tau: Quantity = 2 * ms,
    weight: Any = Normal(1.0, 0.1),  # noqa: B008
    constraint: Bounds | None = NonNegative(),  # noqa: B008
) -> Readout:
    """The mean, before its reset, of a leaky membrane that is lowered by 1 whenever it reaches 1."""
    net, signal, _ = ops.locate(source, name, "readout")
    with net.all_or_nothing():
        neuron = LeakyIntegrator(tau=tau, soft_reset_threshold=1.0)
        cells, parameters = _integrate(net, signal, classes, name, neuron, weight, constraint)
        return Readout(ops.reduce(cells.pre_reset_voltage, operation="mean", over="time", name=name), parameters)


@strict_keywords
def FinalVoltage(
    *, source: SignalLike, classes: int, name: str, tau: Quantity = _FINAL_TAU, weight: Any = None
) -> Readout:
    """At the last step: a leaky membrane that spikes drive and nothing resets, or any other source, projected."""
    net, signal, what = ops.locate(source, name, "readout")
    if signal.signal_type != "spikes" and scalar(tau, "ms", f"tau of {what}") != _FINAL_TAU.value:
        raise SnnError(f"{what}: tau applies only to a source of spikes; {signal.id} is read at the last step as it is")
    with net.all_or_nothing():
        if signal.signal_type == "spikes":
            cells, parameters = _free_membrane(net, signal, classes, name, tau, weight)
            return Readout(ops.select_final(cells.voltage, name=name), parameters)
        projected, parameters = _project(net, signal, classes, name, weight)
        return Readout(ops.select_final(projected, name=name), parameters)


@strict_keywords
def MaxVoltage(
    *,
    source: SignalLike,
    classes: int,
    name: str,
    tau: Quantity = _FINAL_TAU,
    mask: SignalLike | None = None,
    weight: Any = None,
) -> Readout:
    """The highest voltage of a leaky membrane that nothing resets, over all steps or over those in `mask`."""
    net, signal, _ = ops.locate(source, name, "readout")
    with net.all_or_nothing():
        cells, parameters = _free_membrane(net, signal, classes, name, tau, weight)
        return Readout(ops.reduce(cells.voltage, operation="max", over="time", name=name, mask=mask), parameters)


@strict_keywords
def SpikeCount(*, source: SignalLike, classes: int, name: str, weight: Any = None) -> Readout:
    """The weighted count of the source's spikes."""
    net, signal, _ = ops.locate(source, name, "readout")
    with net.all_or_nothing():
        projected, parameters = _project(net, signal, classes, name, _summed(signal, weight, net.dt_ms))
        return Readout(ops.reduce(projected, operation="sum", over="time", name=name), parameters)


@strict_keywords
def SpikeRate(
    *,
    source: SignalLike,
    classes: int,
    name: str,
    duration: float | Quantity | None = None,
    mask: SignalLike | None = None,
    window: str = "full",
    weight: Any = None,
) -> Readout:
    """The weighted count in spikes per second, over the run's `duration` in seconds or the steps in `mask`."""
    net, signal, what = ops.locate(source, name, "readout")
    if signal.signal_type != "spikes" and signal.unit != "spike":
        raise SnnError(f"{what}: expected a source of spikes; {signal.id} is in {signal.unit!r}")
    if (duration is None) == (mask is None):
        got = "neither" if mask is None else "both, which is ambiguous"
        raise SnnError(f"{what}: expected either a duration in seconds or a (time, batch) mask, got {got}")
    seconds = None if duration is None else scalar(duration, "s", f"the duration of {what}", bare=True)
    if seconds is not None and seconds <= 0:
        raise SnnError(f"the duration of {what}: expected a positive number of seconds, got {duration!r}")
    with net.all_or_nothing():
        weight = _scaled(signal, 1000 * NOMINAL_RATE) if weight is None else weight
        projected, parameters = _project(net, signal, classes, name, weight)
        count = ops.reduce(projected, operation="sum", over="time", name=f"{name}_count", window=window, mask=mask)
        valid = net.operations[count.owner].mask
        rate = ops.add(net, name, "duration_normalise", count, count.shape, "Hz", mask=valid, duration_s=seconds)
        return Readout(rate, parameters)


@strict_keywords
def CumulativePotential(*, source: SignalLike, classes: int, name: str, weight: Any = None) -> Readout:
    """The running sum of the projected source, at every step, with no leak."""
    net, signal, _ = ops.locate(source, name, "readout")
    with net.all_or_nothing():
        projected, parameters = _project(net, signal, classes, name, _summed(signal, weight, net.dt_ms))
        return Readout(ops.cumulative_sum(projected, name=name), parameters)
