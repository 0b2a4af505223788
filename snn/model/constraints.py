"""Keeps parameters within their bounds.

An optimiser's step is followed by a clamp, which makes it a step of projected gradient descent. A call never changes
a parameter, since code that perturbs a weight and takes the change back would then drift. It uses a clamped copy of
any value that is out of bounds all the same, such as one that a parametrisation computed.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from snn.graph.elements import Parameter
from snn.graph.weights import Bounds
from snn.model.transforms import hides_values

_declarations = WeakIdKeyDictionary()
"""The declaration of each constrained parameter that a model has used."""


class _Clamp(torch.autograd.Function):
    """`clamp`, which still passes a gradient that would lead a value back inside. A plain clamp would strand it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, low: float, high: float) -> Tensor:
        return value.clamp(low, high).add_(value, alpha=0)  # an infinity becomes NaN, so that it is not hidden

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        value, *ctx.limits = inputs
        ctx.save_for_backward(value)
        ctx.save_for_forward(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (value,) = ctx.saved_tensors
        leads_further_out = (value - value.clamp(*ctx.limits)) * gradient < 0
        return gradient.masked_fill(leads_further_out, 0), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        (value,) = ctx.saved_tensors
        return tangent.masked_fill(value != value.clamp(*ctx.limits), 0)


def values_to_check(parameter: Parameter, value: Tensor) -> Tensor:
    """All of `value`, or, of a large weight with few connections on the CPU, only their weights."""
    return parameter.connectivity.to_check(value) if parameter.connectivity else value


def bounded(parameter: Parameter, value: Tensor) -> Tensor:
    """`value` within the parameter's bounds, with zeros for absent connections. Gradients flow back to `value`."""
    if not isinstance(value, nn.Parameter):
        return _clamped_copy(parameter, value)
    if not parameter.constraint:
        return value
    _clamp_after_optimizer_steps()
    _declarations[value] = parameter
    return value if _is_known_to_be_within_bounds(parameter, value) else _clamped_copy(parameter, value)


@torch.no_grad()
def clamp_(parameter: Parameter, stored: Tensor) -> None:
    """Moves stored values back within their bounds."""
    if parameter.constraint:
        stored.copy_(_clamped_copy(parameter, stored))


def _is_known_to_be_within_bounds(parameter: Parameter, value: Tensor) -> bool:
    """On a GPU, finding out would take longer than the clamp."""
    if not value.is_cpu or hides_values() or not (bounds := parameter.constraint):
        return False
    values = values_to_check(parameter, value.detach())
    return not values.numel() or bool(
        (bounds.low is None or values.amin() >= bounds.low) and (bounds.high is None or values.amax() <= bounds.high)
    )


def _clamped_copy(parameter: Parameter, value: Tensor) -> Tensor:
    low, high = (parameter.constraint or Bounds()).limits
    copy = _Clamp.apply(value, low, high) if parameter.constraint else value.clone()
    # A stored weight has zeros for absent connections already, unless the clamp has moved them.
    if parameter.connectivity and not (isinstance(value, nn.Parameter) and low <= 0 <= high):
        parameter.connectivity.zero_absent_(copy)
    return copy


@cache
def _clamp_after_optimizer_steps() -> None:
    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for stored in group["params"]:
                if stored.grad is not None and (parameter := _declarations.get(stored)):
                    clamp_(parameter, stored)

    register_optimizer_step_post_hook(hook)
