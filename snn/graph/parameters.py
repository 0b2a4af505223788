"""Turns the weights and learnable constants of a declaration into checked parameters."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from snn.dynamics import Learnable, Neuron, Synapse
from snn.dynamics.constants import plain
from snn.errors import SnnError
from snn.graph.connectivity import Connectivity
from snn.graph.elements import Parameter
from snn.graph.weights import Bounds, FromArray, Initializer, NonNegative, checked_array
from snn.units import Quantity


def default_constraint(output: str, port: str, weight: Any, shape: tuple[int, ...], what: str) -> Bounds | None:
    """A conductance cannot be negative. Inhibition stays inhibition, unless it is given negative weights to start."""
    if isinstance(weight, Parameter):  # a shared weight has one constraint, which `check_shared` compares with this
        return NonNegative() if output == "conductance" and not weight.constraint else None
    if output == "conductance" or (port == "inhibitory" and not _starts_negative(weight, shape, what)):
        return NonNegative()
    return None


def _starts_negative(weight: Any, shape: tuple[int, ...], what: str) -> bool:
    """For a random draw: whether over one seed in a hundred would give a negative weight."""
    if isinstance(weight, Initializer):
        return weight.negative_share() * math.prod(shape) > 0.01
    # The default is non-negative, and `new_weight` refuses a bare number.
    if isinstance(weight, int | float | Quantity | None):
        return False
    return bool(checked_array(weight, shape, f"the weight of {what}").min() < 0)


def new_weight(name: str, connectivity: Connectivity, unit: str, weight: Any, constraint: Any, what: str) -> Parameter:
    """A weight from an initialiser, an array, or None for the default."""
    shape = connectivity.weight_shape
    if not isinstance(constraint, Bounds | None):
        raise SnnError(f"{what}: expected a constraint such as snn.NonNegative(), or None, got {constraint!r}")
    if isinstance(weight, int | float | Quantity):
        raise SnnError(
            f"the weight of {what}: expected an array, or an initialiser such as "
            f"snn.Constant(0.5, scaling='direct') in plain {unit}, got {weight!r}"
        )
    if not isinstance(weight, Initializer | None):
        weight = FromArray(checked_array(weight, shape, f"the weight of {what}"))
        low, high = (constraint or Bounds()).limits
        if weight.values.min() < low or weight.values.max() > high:
            raise SnnError(
                f"the weight of {what} spans {weight.values.min():g} to {weight.values.max():g}, outside its "
                f"constraint {constraint!r}; pass constraint=None to allow that"
            )
    return Parameter(name, shape, unit, weight, constraint, connectivity)


def check_shared(
    weight: Parameter, connectivity: Connectivity, unit: str, constraint: Any, what: str, *, trainable: bool
) -> None:
    """Refuses a shared parameter that does not fit this use."""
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


def learnable_constants(owner: str, model: Neuron | Synapse, size: int, what: str) -> Iterator[Parameter]:
    """A parameter for each learnable constant. Every constant must have one value, or one per cell."""
    for name, rule in model.rules.items():
        values, declared = model.value(name), getattr(model, name)
        if values.shape not in ((), (size,)):
            raise SnnError(f"{what}: {name} has {values.size} values for {size} cells")
        if not isinstance(declared, Learnable):
            continue
        values = np.broadcast_to(values, size).copy()
        low, high = (None if bound is None else float(plain(bound)) for bound in (declared.low, declared.high))
        if logarithmic := rule.sign == "positive":
            values = np.log(values)
            low, high = (math.log(bound) if bound and bound > 0 else None for bound in (low, high))
        elif rule.sign:
            low = max(low or 0.0, 0.0)
        bounds = None if low is None and high is None else Bounds(low, high)
        yield Parameter(
            f"{owner}.{name}", (size,), rule.unit, FromArray(values), bounds, is_constant=True, logarithmic=logarithmic
        )
