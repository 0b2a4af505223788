"""Learned delays in a run: from a parameter in ms to a link's steps, their smoothing, and their rounding."""

import math
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.elements import Projection
from snn.graph.graph import Connections, Graph
from snn.kernels.program import Tensors
from snn.units import nearest_steps, scalar

_ROUNDING = 2.0**-21
"""A delay within this share of a whole number of steps is that number. In float32, 0.9 / 0.1 is not quite 9."""

_FILTERS = 3  # enough first-order filters in a row for a bell-shaped response


def in_steps(delays_ms: Tensor, dt_ms: float) -> Tensor:
    """Delays as fractional steps. The gradient is that of the plain division."""
    steps = delays_ms / dt_ms
    nearest = steps.detach().round()
    error = nearest - steps.detach()
    return steps + error * (error.abs() <= _ROUNDING * nearest)


class DelayedWeight:
    """Makes the weight of a `kernels.Interpolated` link: a projection's weights, and its delays beyond the link's."""

    def __init__(self, graph: Graph, projection: Projection) -> None:
        assert projection.learned_delay
        self.parameter, self._dt_ms = projection.learned_delay, graph.dt_ms
        self._shortest, self._longest = graph.delay_limits(projection)
        self._connectivity = graph.connectivity(projection.weight)
        self._sources: dict[torch.device, Tensor] = {}

    def stacked(self, weight: Tensor, delays_ms: Tensor) -> Tensor:
        # A delay becomes an address in the kernels, so nothing out of range may pass. A NaN still shows in the results.
        steps = in_steps(delays_ms, self._dt_ms).nan_to_num().clamp(self._shortest, self._longest) - self._shortest
        if steps.dim() > weight.dim():  # one for each source of a sparse projection
            steps = steps[:, 0].index_select(0, self._sources_on(weight.device))
        return torch.stack([weight, steps.expand_as(weight)])

    def _sources_on(self, device: torch.device) -> Tensor:
        if device not in self._sources:
            with torch.inference_mode(False):
                self._sources[device] = torch.from_numpy(self._connectivity.ends()[0]).to(device)
        return self._sources[device]


def checked_smoothing(graph: Graph, width: Any) -> float:
    """A width of smoothing, in ms."""
    width_ms = scalar(width, "ms", "delay_smoothing", bare=isinstance(width, int | float) and width == 0)
    if width_ms < 0:
        raise SnnError(f"delay_smoothing: expected a non-negative time, got {width!r}")
    if width_ms and not graph.learned_delays:
        raise SnnError(f"delay_smoothing needs a learnable delay, and network {graph.name!r} has none")
    return width_ms


def smoothing_decay(width_steps: float) -> float:
    """The decay `a` of each filter `y = a y + (1 - a) x`, such that together they have this standard deviation.

    One filter's response has the mean `m = a / (1 - a)` and the variance `m (1 + m)`, and variances add.
    """
    mean = math.hypot(0.5, width_steps / math.sqrt(_FILTERS)) - 0.5
    return mean / (1 + mean)


def smoothing_states(projection: Projection) -> tuple[str, ...]:
    """The state variables of a projection's filters. Only one with learned delays has any."""
    return tuple(f"{projection.id}.smoothed_{i + 1}" for i in range(_FILTERS if projection.learned_delay else 0))


def smoothed(projection: Projection, arrived: Tensor, state: Tensors, decay: Tensor) -> tuple[Tensor, Tensors]:
    """One step of the filters: what leaves the last, and their next state. A decay of 0 passes `arrived` exactly."""
    decay, new = decay.detach(), {}
    gain = 1 - decay
    for name in smoothing_states(projection):
        arrived = new[name] = decay * state[name] + gain * arrived
    return arrived, new


def rounded(graph: Graph, parameter_id: str, delays_ms: Tensor) -> Tensor:
    """Delays at the nearest whole steps within their bounds. A half rounds up, as for fixed delays."""
    low, high = graph.delay_bounds(parameter_id)
    shortest, longest = math.ceil(low / graph.dt_ms - 1e-9), math.floor(high / graph.dt_ms + 1e-9)
    if shortest > longest:
        raise SnnError(f"{parameter_id!r}: no whole step of {graph.dt_ms:g} ms lies within {low:g} to {high:g} ms")
    steps = nearest_steps(delays_ms.detach().cpu().double().numpy(), graph.dt_ms).clip(shortest, longest)
    return torch.from_numpy(steps * graph.dt_ms).to(delays_ms)


def fill_by_source(steps: Tensor, connections: Connections, dt_ms: float, projection_id: str) -> None:
    """Writes into `steps` the whole steps that all connections of each source take."""
    each, sources = in_steps(connections.delays_ms, dt_ms), connections.sources
    if (each != each.round()).any():
        raise SnnError(f"projection {projection_id!r} has delays between whole steps; call model.round_delays_() first")
    steps[sources] = each.long()
    if (differs := steps[sources] != each).any():
        raise SnnError(
            f"projection {projection_id!r} has a delay for each connection, and those of source "
            f"{int(sources[differs][0])} differ; declare one for each source, shaped [source, 1]"
        )
