"""Replays a small differentiable function that keeps recurring, as one autograd node."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.kernels.program import Tensors
from snn.kernels.recording import WARM_CALLS, Recording, Recurring, context, kind_of, lock

Function = Callable[..., Sequence[Tensors]]
"""Takes some dicts of tensors, and returns some."""


def _flat(parts: Sequence[Tensors]) -> list[Tensor]:
    return [x for part in parts for x in part.values()]


def _named(names: Sequence[tuple[str, ...]], tensors: Sequence[Tensor]) -> list[Tensors]:
    rest = iter(tensors)
    return [dict(zip(part, rest)) for part in names]  # noqa: B905  (each part takes its share)


def _gradients(
    results: Sequence[Any], cotangents: Sequence[Tensor | None], arguments: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    """One for each argument."""
    used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]
    outputs, given = [results[i] for i in used], [x for x in cotangents if x is not None]
    wanted = [x for x in arguments if x.requires_grad]
    with torch.autograd.set_multithreading_enabled(False):
        found = iter(torch.autograd.grad(outputs, wanted, given, True, create_graph, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in arguments]


class _Slot:
    """One kind of call, recorded with its autograd graph. What that graph saved is from the latest replay."""

    def __init__(self, function: Function, arguments: Sequence[Tensors], device: torch.device, where: Hashable) -> None:
        def run(tensors: list[Tensor]) -> list[Tensor]:
            with torch.set_grad_enabled(differentiate):
                results = function(*_named(self.argument_names, tensors))
            self.result_names = [tuple(part) for part in results]
            return _flat(results)

        self.function, self.device, self.where, differentiate = function, device, where, torch.is_grad_enabled()
        self.argument_names = [tuple(part) for part in arguments]
        self.forward = Recording(run, _flat(arguments), device)
        self.constant = [i for i, x in enumerate(self.forward.originals) if x is not None and not x.requires_grad]
        self.differentiable = len(self.constant) < len(self.forward.originals)
        self.backwards: dict[tuple[bool, ...], Recording | None] = {}
        self.turn = 0

    def results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.turn += 1
        return self.forward(tensors)

    def gradients(
        self, turn: int, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None] | None:
        """Those of that turn's call, or None the first time that these results have cotangents: kernels may compile."""
        kind, given = tuple([x is None for x in cotangents]), [x for x in cotangents if x is not None]
        if kind not in self.backwards:
            self.backwards[kind] = None
            return None
        if turn != self.turn:  # another call has taken the tape
            self.results(tensors)
        if recording := self.backwards[kind]:
            return recording(given)

        def run(own: list[Tensor]) -> list[Tensor | None]:
            rest = iter(own)
            spread = [None if absent else next(rest) for absent in kind]
            return _gradients(self.forward.originals, spread, self.forward.arguments)

        recording = self.backwards[kind] = Recording(run, given, self.device)
        return recording.results()

    def recomputed_gradients(
        self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            # Aliases, so that a tensor given twice gets each gradient once, and its hooks do not run here.
            arguments = [x.view_as(x) if create_graph else x.detach().requires_grad_(x.requires_grad) for x in tensors]
            results = _flat(self.function(*_named(self.argument_names, arguments)))
            return _gradients(results, cotangents, arguments, create_graph)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]


class _Node(torch.autograd.Function):
    """It frees nothing after a backward pass, since the caller may have another for results that share no work."""

    @staticmethod
    def forward(ctx: Any, slot: _Slot, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = slot.results(tensors)
        ctx.call = slot, slot.turn, tensors, _versions(tensors)
        ctx.set_materialize_grads(False)
        if slot.constant:
            ctx.mark_non_differentiable(*[results[i] for i in slot.constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        slot, turn, tensors, versions = ctx.call
        if _versions(tensors) != versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "an input, parameter or state of the model changed between its call and the backward pass"
            )
        if not [x for x in cotangents if x is not None]:
            return (None,) * (1 + len(tensors))
        with lock:
            usual = not torch.is_grad_enabled() and context(slot.device) == slot.where
            gradients = slot.gradients(turn, tensors, cotangents) if usual else None
        return None, *(gradients or slot.recomputed_gradients(tensors, cotangents))


_apply = super(torch.autograd.Function, _Node).apply  # type: ignore[misc]  # without the slow checks for functorch


class Replays:
    """Calls functions, and replays those that recur."""

    def __init__(self) -> None:
        self._slots: Recurring[_Slot] = Recurring()

    def __call__(
        self, function: Function, arguments: Sequence[Tensors], device: torch.device, where: Hashable
    ) -> Sequence[Tensors]:
        """`function(*arguments)`. Equal functions must do the same operations. `where` is the device's `context`."""
        tensors = _flat(arguments)
        kind = function, where, torch.is_grad_enabled(), *map(tuple, arguments), *map(kind_of, tensors)
        with lock:
            slot = self._slots.get(kind)
            if slot is None and self._slots.count(kind) >= WARM_CALLS:
                slot = _Slot(function, arguments, device, where)
                self._slots.keep(kind, slot)
            if slot is not None:
                results = _apply(slot, *tensors) if slot.differentiable else slot.results(tensors)
                return _named(slot.result_names, results)
        return function(*arguments)
