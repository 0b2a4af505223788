"""Delays that are a parameter, in ms: how they are declared, and the whole steps that their bounds span."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from snn.dynamics import Learnable
from snn.errors import SnnError
from snn.graph.connectivity import Connectivity, Masked
from snn.graph.delays import MOST_STEPS, delays_from_keyword
from snn.graph.elements import Parameter
from snn.graph.weights import Bounds, FromArray, FromNumber, Initializer
from snn.units import scalar

LEARNING_RATE_STEPS = 0.1
"""Adam's default learning rate for delays, in steps. It is that of Hammouamri et al. (2024)."""


def delay_parameter(name: str, delay: Learnable, connectivity: Connectivity, dt_ms: float, what: str) -> Parameter:
    """The parameter `<name>.delay`. It is shaped like the weight, or [source, 1] if its starting times are."""
    described = f"the delay of {what}"
    if delay.high is None:
        raise SnnError(
            f"{described}: a learnable delay needs an upper bound, since a run keeps that much of its source's past; "
            f"expected Learnable(times, high=25 * snn.ms) or the like, got high=None with low={delay.low!r}"
        )
    low, high = (_bound(value, f"a bound of {described}") for value in (delay.low, delay.high))
    if not 0 <= low < high <= MOST_STEPS * dt_ms:
        raise SnnError(f"{described}: expected 0 <= low < high <= {MOST_STEPS:,} steps, got {low:g} and {high:g} ms")
    shape, start = connectivity.weight_shape, delay.value
    if isinstance(start, Initializer):  # a draw is clipped to the bounds
        start.law_in("ms", described)
        start = start.in_unit("ms", described)
    else:
        one, each = delays_from_keyword(start, connectivity, dt_ms, 0, what)
        if one is None and each is None:
            raise SnnError(f"{described}: expected starting times, such as 5 * snn.ms, got None")
        times = np.asarray(each.times if each else one)
        if times.shape == (connectivity.sources, 1):
            shape = times.shape
        elif times.ndim > len(shape):  # a [source, target] matrix, of which a sparse projection uses a part
            times = times[connectivity.ends()]
        used = times[connectivity.mask] if isinstance(connectivity, Masked) and times.shape[1:] > (1,) else times
        if used.size and not low <= used.min() <= used.max() <= high:
            spans = f"{used.min():g} to {used.max():g} ms"
            raise SnnError(f"{described} starts from {spans}, outside its bounds, {low:g} to {high:g} ms")
        start = FromArray(times) if times.ndim else FromNumber(float(times))
    return Parameter(f"{name}.delay", shape, "ms", start, Bounds(low, high), is_constant=True)


def _bound(value: Any, what: str) -> float:
    return 0.0 if value is None else scalar(value, "ms", what, bare=isinstance(value, int | float) and value == 0)


def from_one_step(parameter: Parameter, dt_ms: float) -> Parameter:
    """The delays of a projection on a cycle, which takes at least one step."""
    assert parameter.constraint
    low, high = parameter.constraint.limits
    if high < dt_ms or math.isclose(high, dt_ms):
        raise SnnError(
            f"{parameter.id!r}: a recurrent delay is at least one step, so high must exceed {dt_ms:g} ms; got {high:g}"
        )
    return replace(parameter, constraint=Bounds(max(low, dt_ms), high))
