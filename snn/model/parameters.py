"""A model's parameters: their keys, their starting values, and values loaded from outside."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.elements import Parameter
from snn.graph.graph import Graph
from snn.settings import derive_seed
from snn.storage import check_size


def attribute(parameter: str) -> str:
    """A parameter's key in the `state_dict`, where "." is reserved: "x_h.weight" is "x_h:weight"."""
    key = parameter.replace("%", "%25").replace(":", "%3A").replace(".", ":")
    return key if ":" in key else f"{key}%"


def draw(parameter: Parameter, seed: int) -> Tensor:
    """A parameter's starting values: scaled, within its bounds, and zero where there is no connection."""
    check_size(f"parameter {parameter.id!r}", 4 * math.prod(parameter.shape))
    initializer, connectivity = parameter.initializer, parameter.connectivity
    assert initializer is not None, "the compiler fills in every default"
    generator = torch.Generator().manual_seed(derive_seed(seed, parameter.id))
    values = connectivity.draw(initializer, generator) if connectivity else initializer.draw(parameter.shape, generator)
    values = values.to(torch.get_default_dtype())
    if parameter.constraint:
        values.clamp_(*parameter.constraint.limits)
    if connectivity:
        connectivity.zero_absent_(values)
    return values.to(torch.get_default_device())


def checked_weights(graph: Graph, weights: Any) -> dict[str, Tensor]:
    """One finite tensor of the right shape for each parameter."""
    if not isinstance(weights, Mapping) or weights.keys() != graph.parameters.keys():
        got = sorted(weights, key=str) if isinstance(weights, Mapping) else f"a {type(weights).__name__}"
        raise SnnError(f"expected the parameters {sorted(graph.parameters)}, got {got}")
    tensors = {}
    for name, array in weights.items():
        try:
            value = tensors[name] = torch.as_tensor(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SnnError(f"parameter {name!r}: expected an array of numbers ({error})") from None
        if value.shape != (shape := graph.parameters[name].shape):
            raise SnnError(f"parameter {name!r}: expected shape {shape}, got {tuple(value.shape)}")
        if not value.isfinite().all():
            raise SnnError(f"parameter {name!r}: expected finite values, got NaN or infinity")
    return tensors
