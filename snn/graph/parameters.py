"""Turns the weights and learnable constants of a declaration into checked parameters."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from snn.dynamics import Learnable, Synapse
from snn.dynamics.base import Dynamics
from snn.dynamics.constants import plain
from snn.errors import SnnError
from snn.graph.connectivity import Connectivity
from snn.graph.elements import SYNAPSE_UNITS, Parameter
from snn.graph.shapes import CellShape, by_channel_or_cell
from snn.graph.weights import LARGEST, Bounds, FromArray, FromNumber, Initializer, NonNegative, checked_array
from snn.units import Quantity, ScaledMatrix, as_regular, in_unit, scalar


def as_initializer(weight: Any, connectivity: Connectivity, unit: str, what: str) -> Any:
    """What `weight=` gave, as an initialiser with plain numbers in `unit`. None and a shared parameter pass."""
    what = f"the weight of {what}"
    if isinstance(weight, Parameter | None):
        return weight
    if isinstance(weight, Initializer):
        if getattr(weight, "zeroing", None) == "exact_k" and len(connectivity.weight_shape) == 1:
            raise SnnError(f"{what}: zeroing='exact_k' needs a [source, target] weight; use zeroing='bernoulli'")
        return weight.in_unit(unit, what)
    if isinstance(weight, ScaledMatrix):
        weight = weight.factor * checked_array(weight.matrix, connectivity.weight_shape, what)
    if isinstance(weight, Quantity):
        weight = in_unit(weight, unit, what)
    if not isinstance(weight, Real) and getattr(weight, "ndim", None) != 0:
        return FromArray(checked_array(weight, connectivity.weight_shape, what, connectivity.weight_axes))
    if abs(value := scalar(weight, "1", what)) > LARGEST:
        raise SnnError(f"{what}: expected a finite float32 value, got {value:g}")
    return FromNumber(value)


def default_constraint(output: str, port: str, weight: Initializer | Parameter | None, count: int) -> Bounds | None:
    """A conductance cannot be negative. Inhibition stays inhibition, unless it is given negative weights to start.

    A random draw of `count` values counts as negative if over one seed in a hundred would give a negative weight.
    """
    if isinstance(weight, Parameter):  # a shared weight has one constraint, which `check_shared` compares with this
        return NonNegative() if output == "conductance" and not weight.constraint else None
    starts_negative = weight is not None and weight.negative_share() * count > 0.01
    return NonNegative() if output == "conductance" or (port == "inhibitory" and not starts_negative) else None


def new_weight(name: str, connectivity: Connectivity, unit: str, weight: Any, constraint: Any, what: str) -> Parameter:
    """A weight from an initialiser, a number or an array, with or without a unit, or from None for the default."""
    if not isinstance(constraint, Bounds | None):
        raise SnnError(f"{what}: expected a constraint such as snn.NonNegative(), or None, got {constraint!r}")
    weight = as_initializer(weight, connectivity, unit, what)
    if isinstance(weight, Parameter):
        raise SnnError(f"{what}: expected an initialiser, a number or an array, got the parameter {weight.id!r}")
    # Given values are used as they are, so they are refused where a draw would be clamped.
    if isinstance(weight, FromArray | FromNumber) and constraint:
        given = weight.values if isinstance(weight, FromArray) else np.array(weight.value)
        low, high = constraint.limits
        if given.size and (given.min() < low or given.max() > high):
            raise SnnError(
                f"the weight of {what} spans {given.min():g} to {given.max():g}, outside its "
                f"constraint {constraint!r}; pass constraint=None to allow that"
            )
    return Parameter(name, connectivity.weight_shape, unit, weight, constraint, connectivity)


def check_shared(
    weight: Parameter, connectivity: Connectivity, unit: str, constraint: Any, what: str, *, trainable: bool
) -> None:
    """Refuses a shared parameter that does not fit this use."""
    if len(connectivity.weight_shape) != 2:
        raise SnnError(f"{what}: the shared parameter {weight.id!r} is a matrix, which only a dense projection can use")
    if weight.shape != (shape := connectivity.weight_shape):
        raise SnnError(f"{what}: expected a weight of shape {shape}; {weight.id!r} has shape {weight.shape}")
    if unit != "1" and weight.unit not in ("1", unit):
        raise SnnError(f"{what}: expected a weight in {unit}; {weight.id!r} is in {weight.unit}")
    if not (connectivity.shareable and trainable):
        raise SnnError(
            f"{what}: the shared parameter {weight.id!r} cannot be masked or frozen for one use "
            "(a projection from a population to itself needs allow_autapses=True)"
        )
    if constraint not in (None, weight.constraint):
        raise SnnError(f"{what} needs {constraint!r}: declare that constraint on parameter {weight.id!r}")


def bias_parameter(
    name: str, bias: Any, cells: CellShape, synapse: Synapse, what: str, *, by_channel: bool
) -> Parameter | None:
    """The parameter `<name>.bias` that `bias=` asks for, if any. One value is copied to each channel or cell."""
    what, unit = f"the bias of {what}", SYNAPSE_UNITS[synapse.output]
    if bias is None or isinstance(bias, bool | np.bool_):
        if not bias:
            return None
        bias = 0.0
    if "bias" in synapse.rules:
        raise SnnError(f"{what}: {type(synapse).__name__} has a constant of that name; rename the constant")
    values = as_regular(in_unit(bias, unit, what) if isinstance(bias, Quantity) else bias, what)
    if values.dtype.kind not in "iuf" or not (np.abs(values.astype(np.float64)) <= LARGEST).all():
        raise SnnError(f"{what}: expected True, or a finite number or array, plain or in {unit}; got {bias!r}")
    values = by_channel_or_cell(values.astype(np.float64), cells[:1] if by_channel and not values.ndim else cells, what)
    bounds = NonNegative() if synapse.output == "conductance" else None
    if bounds and values.min() < 0:
        raise SnnError(f"{what}: a conductance cannot be negative, got {values.min():g} {unit}")
    return Parameter(f"{name}.bias", values.shape, unit, FromArray(values), bounds, is_constant=True)


def learnable_constants(owner: str, model: Dynamics, cells: CellShape, what: str) -> Iterator[Parameter]:
    """A parameter for each learnable constant. Every constant must have one value, one a channel or one a cell."""
    for name, rule in model.rules.items():
        values, declared = model.value(name), getattr(model, name)
        if values.ndim or isinstance(declared, Learnable):
            values = by_channel_or_cell(values, cells, f"{what}: {name}")
        if not isinstance(declared, Learnable):
            continue
        low, high = (None if bound is None else float(plain(bound)) for bound in (declared.low, declared.high))
        if logarithmic := rule.sign == "positive":
            values = np.log(values)
            low, high = (math.log(bound) if bound and bound > 0 else None for bound in (low, high))
        elif rule.sign:
            low = max(low or 0.0, 0.0)
        bounds = None if low is None and high is None else Bounds(low, high)
        start = FromArray(values)
        yield Parameter(
            f"{owner}.{name}", values.shape, rule.unit, start, bounds, is_constant=True, logarithmic=logarithmic
        )
