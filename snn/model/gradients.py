"""A loss and its gradients as one call, which is replayed without Python or autograd."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.kernels.recording import Recording, Recurring, context, gradients_of, kind_of
from snn.kernels.rehearsal import Rehearsal

Value = Tensor | tuple[Tensor, ...]
Result = tuple[Value, list[Tensor | None]]


def value_and_grad(module: nn.Module, function: Callable[..., Value]) -> "ValueAndGrad":
    """Makes `step(*arguments)`, which returns `function(*arguments)` and a gradient for each of `module`'s parameters.

    Once the arguments' shapes have recurred, a small step is replayed and `function` no longer runs. It follows the
    arguments, the module and other tensors that change in place, but no other change to a Python variable.

    Args:
        module: A model, or any module that contains one.
        function: Takes tensors, numbers, strings or None. Returns the loss, or a tuple of tensors that starts with it.
    """
    if not isinstance(module, nn.Module) or not callable(function):
        got = f"{type(module).__name__} and {type(function).__name__}"
        raise SnnError(f"value_and_grad: expected a torch.nn.Module and a function, got {got}")
    return ValueAndGrad(module, function)


class _Call(NamedTuple):
    function: Callable[..., Value]
    arguments: Sequence[Any]
    tensors: list[Tensor]
    """The arguments that are tensors."""
    modules: list[nn.Module]
    parameters: list[Any]

    def run(self) -> Result:
        """As it is written."""
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            value = self.function(*self.arguments)
            gradients = gradients_of([_loss_in(value)], None, self.parameters)
        return tuple(x.detach() for x in value) if isinstance(value, tuple) else value.detach(), gradients


class _Contents(NamedTuple):
    modules: list[nn.Module]
    parameters: list[Any]
    state: list[Any] | None
    """What else a recording takes for granted about the modules. None if a tensor is lazy, sparse or the like."""


def _contents(module: nn.Module) -> _Contents:
    """`modules()` and `parameters()` would take as long as a small step."""
    modules, parameters, state, plain = [module], [], list[Any](), True
    for module in modules:
        state.append(module.training)
        for child in module._modules.values():
            if child is not None:
                modules.append(child)
        for parameter in module._parameters.values():
            if parameter is not None:
                parameters.append(parameter)
                plain = plain and type(parameter) is nn.Parameter
        for buffer in module._buffers.values():
            if buffer is not None:
                plain = plain and type(buffer) is Tensor and buffer.layout is torch.strided
                state.append(plain and buffer.data_ptr())
    return _Contents(modules, parameters, state if plain else None)


def _loss_in(value: Any) -> Tensor:
    values = value if isinstance(value, tuple) else (value,)
    if not values or not all(isinstance(x, Tensor) for x in values) or values[0].numel() != 1:
        got = ", ".join(f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__ for x in values)
        raise SnnError(f"value_and_grad: expected a loss of one element, alone or first in a tuple; got {got}")
    if not values[0].requires_grad:
        raise SnnError("value_and_grad: the loss depends on no parameter that requires a gradient")
    return values[0]


def _flat(result: Result) -> list[Tensor | None]:
    value, gradients = result
    return [*gradients, *(value if isinstance(value, tuple) else [value])]


def _agree(a: Tensor | None, b: Tensor | None) -> bool:
    """To within what a GPU's atomic sums vary by."""
    if a is None or b is None:
        return a is b
    scale = float(b.nan_to_num(0, 0, 0).abs().max()) if b.is_floating_point() and b.numel() else 0
    return a.shape == b.shape and torch.allclose(a, b, 0, 1e-5 * scale, equal_nan=True)


@contextmanager
def _standing_in(call: _Call) -> Iterator[list[Any]]:
    """Gives the modules new parameters on the same memory, as a graph that is still held ties the old to a stream."""
    new = {p: nn.Parameter(p.detach(), p.requires_grad) for p in call.parameters}
    places = [(m._parameters, name, p) for m in call.modules for name, p in m._parameters.items() if p is not None]
    try:
        for own, name, p in places:
            own[name] = new[p]
        yield [new[p] for p in call.parameters]
    finally:
        for own, name, p in places:
            own[name] = p


class _Step:
    """One kind of call. `next` rehearses it, then records it, checks the recording, and from then on replays it."""

    def __init__(self) -> None:
        self.next: Callable[[_Step, _Call], Result] = _Step._rehearse

    def _give_up(self, reason: str) -> None:
        self.next = _Step._as_written
        warnings.warn(f"value_and_grad cannot replay this function: {reason}", stacklevel=4)

    def _as_written(self, call: _Call) -> Result:
        return call.run()

    def _rehearse(self, call: _Call) -> Result:
        def untouched() -> tuple[Any, list[int]]:
            return _contents(call.modules[0]).state, [x._version for x in call.tensors if not x.is_inference()]

        self.rehearsal, before = Rehearsal(call.parameters[0].device), untouched()
        result = self.rehearsal.run(call.run)
        if untouched() != before:
            self.rehearsal.note("it changes an argument, or replaces a buffer")
        if context(self.rehearsal.device, self.rehearsal.size) is None:
            self.next = _Step._as_written
        elif self.rehearsal.obstacle:
            self._give_up(self.rehearsal.obstacle)
        else:
            self.next = _Step._record
        return result

    def _record(self, call: _Call) -> Result:
        def run(tensors: list[Tensor]) -> list[Tensor | None]:
            own = iter(tensors)
            arguments = [next(own) if isinstance(x, Tensor) else x for x in call.arguments]
            with _standing_in(call) as stand_ins:  # the function may also hold a parameter itself
                value, found = call._replace(arguments=arguments, parameters=stand_ins + call.parameters).run()
            self.several, pairs = isinstance(value, tuple), zip(found, found[len(stand_ins) :], strict=False)
            return _flat((value, [a if b is None else b if a is None else a + b for a, b in pairs]))

        self.next = _Step._as_written  # should recording raise
        recording = Recording(run, call.tensors, self.rehearsal.device)
        recording.borrow()
        if recording.pays(slice(len(call.parameters), None)):
            self.recording, self.next = recording, _Step._check
        return self._split(recording.results(), call)

    def _check(self, call: _Call) -> Result:
        with self.rehearsal.undone():
            replayed = self.recording(call.tensors)
        result = call.run()
        if len(replayed) == len(_flat(result)) and all(map(_agree, replayed, _flat(result))):
            self.next = _Step._replay
        else:
            del self.recording
            self._give_up("a replay gave another result; does it read a variable that changes, or call compiled code?")
        return result

    def _replay(self, call: _Call) -> Result:
        return self._split(self.recording(call.tensors), call)

    def _split(self, results: list[Any], call: _Call) -> Result:
        count = len(call.parameters)
        return tuple(results[count:]) if self.several else results[-1], results[:count]


def _unusual(call: _Call) -> bool:
    """Whether autograd has more to do than to find the parameters' gradients."""
    return any(p._backward_hooks for p in call.parameters) or any(x.requires_grad for x in call.tensors)


def _kind_of_argument(x: Any) -> Any:
    if isinstance(x, Tensor):
        return kind_of(x)
    if not isinstance(x, int | float | str | None):
        raise SnnError(f"value_and_grad: arguments are tensors, numbers, strings or None; got {type(x).__name__}")
    return type(x), x


class ValueAndGrad:
    """Returns the function's value, detached, and a gradient for each parameter: None if it is frozen or unused."""

    def __init__(self, module: nn.Module, function: Callable[..., Value]) -> None:
        self._module, self._function = module, function
        self._steps: Recurring[_Step] = Recurring(warm_calls=1)

    def __call__(self, *arguments: Tensor | float | str | None) -> tuple[Any, dict[nn.Parameter, Tensor | None]]:
        modules, parameters, state = _contents(self._module)
        if not parameters:
            raise SnnError("value_and_grad: the module has no parameters")
        where, tensors = context(parameters[0].device), [x for x in arguments if isinstance(x, Tensor)]
        kinds = where, *map(_kind_of_argument, arguments)
        kind = None if where is None or state is None else (*kinds, *map(kind_of, parameters), *state)
        call, (latest, step) = _Call(self._function, arguments, tensors, modules, parameters), self._steps.latest
        if kind is None or (kind != latest and _unusual(call)):
            value, gradients = call.run()
        else:
            with self._steps.lock:
                step = step if kind == latest else self._steps.find(kind, _Step)
                value, gradients = step.next(step, call) if step else call.run()
        return value, dict(zip(parameters, gradients, strict=True))
