"""A loss and its gradients as one call, which is replayed without Python or autograd."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.kernels.recording import WARM_CALLS, Recording, Recurring, context, kind_of, lock
from snn.kernels.rehearsal import Rehearsal

Value = Tensor | tuple[Tensor, ...]


def value_and_grad(module: nn.Module, function: Callable[..., Value]) -> "ValueAndGrad":
    """Makes `step(*arguments)`, which returns `function(*arguments)` and a gradient for each of `module`'s parameters.

    Once the arguments' shapes have recurred, a small step is replayed and `function` no longer runs. It follows new
    values of arguments, parameters and other tensors changed in place, but no other change to a Python variable.

    Args:
        module: A model, or any module that contains one.
        function: Takes tensors, numbers, strings or None. Returns the loss, or a tuple of tensors that starts with it.
    """
    if not isinstance(module, nn.Module) or not callable(function):
        got = f"{type(module).__name__} and {type(function).__name__}"
        raise SnnError(f"value_and_grad: expected a torch.nn.Module and a function, got {got}")
    return ValueAndGrad(module, function)


class _Loss(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., Value]) -> None:
        super().__init__()
        self.module, self.function = module, [function]  # in a list, or it would be a submodule if it is a module

    def forward(self, *arguments: Any) -> Value:
        value = self.function[0](*arguments)
        values = value if isinstance(value, tuple) else (value,)
        if not values or not all(isinstance(x, Tensor) for x in values) or values[0].numel() != 1:
            got = ", ".join(f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__ for x in values)
            raise SnnError(f"value_and_grad: expected a loss of one element, alone or first in a tuple; got {got}")
        if not values[0].requires_grad:
            raise SnnError("value_and_grad: the loss depends on no parameter that requires a gradient")
        return value


def _differentiate(
    loss: Callable[..., Value], arguments: Sequence[Any], parameters: Sequence[Tensor]
) -> tuple[Value, list[Tensor | None]]:
    wanted = [p for p in parameters if p.requires_grad]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        value = loss(*arguments)
        found = iter(torch.autograd.grad(value[0] if isinstance(value, tuple) else value, wanted, allow_unused=True))
    value = tuple(x.detach() for x in value) if isinstance(value, tuple) else value.detach()
    return value, [next(found) if p.requires_grad else None for p in parameters]


def _kind_of_argument(x: Any) -> Any:
    if isinstance(x, Tensor):
        return kind_of(x)
    if not isinstance(x, int | float | str | None):
        raise SnnError(f"value_and_grad: arguments are tensors, numbers, strings or None; got {type(x).__name__}")
    return type(x), x


class _Step:
    """One kind of call, recorded."""

    def __init__(self, loss: _Loss, parameters: dict[str, nn.Parameter], arguments: Sequence[Any]) -> None:
        # A graph that the caller still holds ties a parameter to another CUDA stream, so stand-ins take their place.
        stand_ins: dict[str, Tensor] = {k: nn.Parameter(p.detach(), p.requires_grad) for k, p in parameters.items()}
        self.count = len(parameters)

        def run(tensors: list[Tensor]) -> list[Tensor | None]:
            own = iter(tensors)
            value, found = _differentiate(
                lambda *given: torch.func.functional_call(loss, stand_ins, given),
                [next(own) if isinstance(x, Tensor) else x for x in arguments],
                [*stand_ins.values(), *parameters.values()],  # the function may hold a parameter itself
            )
            self.several = isinstance(value, tuple)
            pairs = zip(found[: self.count], found[self.count :], strict=True)
            gradients = [a if b is None else b if a is None else a + b for a, b in pairs]
            return [*gradients, *(value if isinstance(value, tuple) else [value])]

        device = next(iter(parameters.values())).device
        self.recording = Recording(run, [x for x in arguments if isinstance(x, Tensor)], device)

    def split(self, results: list[Any]) -> tuple[Value, list[Tensor | None]]:
        return tuple(results[self.count :]) if self.several else results[-1], results[: self.count]


class ValueAndGrad:
    """Returns the function's value, detached, and a gradient for each parameter: None if it is frozen or unused."""

    def __init__(self, module: nn.Module, function: Callable[..., Value]) -> None:
        self._module, self._loss = module, _Loss(module, function)
        self._named = dict(self._loss.named_parameters())
        self._parameters = list(self._named.values())
        if not self._parameters:
            raise SnnError("value_and_grad: the module has no parameters")
        self._steps: Recurring[_Step | bool] = Recurring()
        """A kind of call that was rehearsed has whether it is to be recorded, until it is."""

    def __call__(self, *arguments: Tensor | float | str | None) -> tuple[Any, dict[nn.Parameter, Tensor | None]]:
        value, gradients = self._run(arguments)
        return value, dict(zip(self._parameters, gradients, strict=True))

    def _run(self, arguments: Sequence[Any]) -> tuple[Value, list[Tensor | None]]:
        where = context(self._parameters[0].device)
        kind = where, self._module.training, *map(kind_of, self._parameters), *map(_kind_of_argument, arguments)
        if where is not None:
            with lock:
                step = self._steps.get(kind)
                if isinstance(step, _Step):
                    return step.split(step.recording([x for x in arguments if isinstance(x, Tensor)]))
                if step:
                    self._steps.keep(kind, step := _Step(self._loss, self._named, arguments))
                    return step.split(step.recording.results())
                if step is None and self._steps.count(kind) == WARM_CALLS - 1:
                    return self._rehearse(kind, arguments)
        return _differentiate(self._loss, arguments, self._parameters)

    def _rehearse(self, kind: Hashable, arguments: Sequence[Any]) -> tuple[Value, list[Tensor | None]]:
        rehearsal = Rehearsal()
        found = rehearsal.run(lambda: _differentiate(self._loss, arguments, self._parameters))
        small = context(self._parameters[0].device, rehearsal.size) is not None
        if small and rehearsal.obstacle:
            warnings.warn(f"value_and_grad cannot replay this function: {rehearsal.obstacle}", stacklevel=4)
        self._steps.keep(kind, small and not rehearsal.obstacle)
        return found
