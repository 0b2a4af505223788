"""A loss and its gradients as one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.kernels.gradients import gradients_of

Value = Tensor | tuple[Tensor, ...]
Gradients = dict[nn.Parameter, Tensor | None]


def value_and_grad(module: nn.Module, function: Callable[..., Value]) -> Callable[..., tuple[Any, Gradients]]:
    """Makes `step(*arguments)`, which returns `function(*arguments)` and a gradient for each of `module`'s parameters.

    The value is detached. The gradient of a frozen or unused parameter is None. The backward pass runs on the calling
    thread, which on a GPU saves the hand-over to autograd's own thread.

    Args:
        module: A model, or any module that contains one.
        function: Returns the loss, or a tuple of tensors that starts with it. It runs at every call.
    """
    if not isinstance(module, nn.Module) or not callable(function):
        got = f"{type(module).__name__} and {type(function).__name__}"
        raise SnnError(f"value_and_grad: expected a torch.nn.Module and a function, got {got}")

    def step(*arguments: Any, **keywords: Any) -> tuple[Any, Gradients]:
        with torch.enable_grad():
            value = function(*arguments, **keywords)
        parameters = list(module.parameters())
        if not parameters:
            raise SnnError("value_and_grad: the module has no parameters")
        gradients = gradients_of([_loss_in(value)], None, parameters)
        detached = tuple(x.detach() for x in value) if isinstance(value, tuple) else value.detach()
        return detached, dict(zip(parameters, gradients, strict=True))

    return step


def _loss_in(value: Any) -> Tensor:
    values = value if isinstance(value, tuple) else (value,)
    if not values or not all(isinstance(x, Tensor) for x in values) or values[0].numel() != 1:
        got = ", ".join(f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__ for x in values)
        raise SnnError(f"value_and_grad: expected a loss of one element, alone or first in a tuple; got {got}")
    if not values[0].requires_grad:
        raise SnnError("value_and_grad: the loss depends on no parameter that requires a gradient")
    return values[0]
