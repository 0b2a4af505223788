"""Keeps parameters within their bounds in every call, whatever an optimiser or a parametrisation made of them."""

from typing import Any

import torch
from torch import Tensor

from snn.graph.elements import Parameter


class _Clamp(torch.autograd.Function):
    """`clamp`, which still passes a gradient that would lead a value back inside. A plain clamp would strand it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, low: float, high: float) -> Tensor:
        return value.clamp(low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        value, low, high = inputs
        ctx.save_for_backward(value < low, value > high)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        below, above = ctx.saved_tensors
        return gradient.masked_fill((below & (gradient > 0)) | (above & (gradient < 0)), 0), None, None


def values_to_check(parameter: Parameter, value: Tensor) -> Tensor:
    """All of `value`, or, of a large weight with few connections on the CPU, only their weights."""
    return parameter.connectivity.to_check(value) if parameter.connectivity else value


def clamped(parameter: Parameter, value: Tensor) -> Tensor:
    """`value` within the parameter's bounds, for a value that was computed and so cannot be corrected in place."""
    return _Clamp.apply(value, *parameter.constraint.limits) if parameter.constraint else value


def clamp_(parameter: Parameter, stored: Tensor) -> None:
    """Moves stored values back within their bounds, which makes an optimiser's step one of projected gradient descent.

    Autograd is not told. Values that an earlier call saved for its backward pass were within bounds, so stay the same.
    """
    if not parameter.constraint:
        return
    low, high = parameter.constraint.limits
    if (checked := values_to_check(parameter, stored.data)).numel() < stored.numel():
        least, most = checked.aminmax()
        if low <= least and most <= high:
            return
    with torch.inference_mode(stored.is_inference()):
        values = stored.data.clamp_(low, high)
        if parameter.connectivity and not low <= 0 <= high:  # the clamp has moved absent connections off zero
            parameter.connectivity.zero_absent_(values)
