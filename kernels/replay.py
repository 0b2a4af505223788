"""Replays a small differentiable function that keeps recurring, as one autograd node."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from snn.kernels.program import Tensors
from snn.kernels.recording import Recording, Recurring, context, gradients_of, kind_of

Function = Callable[..., Sequence[Tensors]]
"""Takes some dicts of tensors, and returns some."""


def _flat(parts: Sequence[Tensors]) -> list[Tensor]:
    return [x for part in parts for x in part.values()]


def _named(names: Sequence[tuple[str, ...]], tensors: Sequence[Tensor]) -> list[Tensors]:
    rest = iter(tensors)
    return [dict(zip(part, rest)) if part else {} for part in names]  # noqa: B905  (each part takes its share)


def _gradients(
    results: Sequence[Any], cotangents: Sequence[Tensor | None], arguments: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    outputs = [x for x, cotangent in zip(results, cotangents, strict=True) if cotangent is not None]
    given = [x for x in cotangents if x is not None]
    return gradients_of(outputs, given, arguments, retain_graph=True, create_graph=create_graph)


class _Plain(NamedTuple):
    """A function of a list of tensors, as it is written."""

    function: Function
    names: list[tuple[str, ...]]
    device: torch.device

    def gradients(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            # Aliases, so that a tensor given twice gets each gradient once.
            arguments = [x.view_as(x) if create_graph else x.detach().requires_grad_(x.requires_grad) for x in tensors]
            results = _flat(self.function(*_named(self.names, arguments)))
            return _gradients(results, cotangents, arguments, create_graph)


class Slot:
    """One kind of call, recorded with its autograd graph. What that graph saved is from the latest turn."""

    def __init__(self, plain: _Plain, tensors: list[Tensor], where: Hashable, lock: Any) -> None:
        def run(own: list[Tensor]) -> list[Tensor]:
            with torch.set_grad_enabled(differentiate):
                results = plain.function(*_named(plain.names, own))
            self.result_names = [tuple(part) for part in results]
            return _flat(results)

        self.plain, self.where, self.lock, differentiate = plain, where, lock, torch.is_grad_enabled()
        self.forward = Recording(run, tensors, plain.device)
        self.constant = [i for i, x in enumerate(self.forward.originals) if x is not None and not x.requires_grad]
        self.differentiable = len(self.constant) < len(self.forward.originals)
        if not (self.differentiable and self.constant):  # or a plain call might not need its inputs to stay unchanged
            self.forward.borrow()
        self.backwards: dict[tuple[bool, ...], Recording | None] = {}
        self.turn = 0

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensors]:
        with self.lock:
            results = _apply(self, *tensors) if self.differentiable else self.results(tensors)
        return _named(self.result_names, results)

    def results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.turn += 1
        return self.forward(tensors)

    def gradients(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Those of the latest turn."""
        kind, given = tuple([x is None for x in cotangents]), [x for x in cotangents if x is not None]
        if context(self.plain.device) != self.where or any(map(torch._C._functorch.is_legacy_batchedtensor, given)):
            return self.plain.gradients(self.forward.arguments, cotangents)
        if recording := self.backwards.get(kind):
            return recording(given)
        if kind not in self.backwards:  # kernels may have to be compiled, which a recording must not do
            self.backwards[kind] = None
            return self.plain.gradients(self.forward.arguments, cotangents)

        def run(own: list[Tensor]) -> list[Tensor | None]:
            rest = iter(own)
            spread = [None if absent else next(rest) for absent in kind]
            return _gradients(self.forward.originals, spread, self.forward.arguments)

        recording = self.backwards[kind] = Recording(run, given, self.plain.device)
        return recording.results()


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if x.is_inference() else x._version for x in tensors]


class _Node(torch.autograd.Function):
    """It frees nothing after a backward pass, since the caller may have another for results that share no work."""

    @staticmethod
    def forward(ctx: Any, slot: Slot, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = slot.results(tensors)
        ctx.call = slot.plain, weakref.ref(slot), slot.turn, tensors, _versions(tensors)
        ctx.set_materialize_grads(False)
        if slot.constant:
            ctx.mark_non_differentiable(*[results[i] for i in slot.constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plain, find_slot, turn, tensors, versions = ctx.call
        if not [x for x in cotangents if x is not None]:
            return (None,) * (1 + len(tensors))
        slot, copied = find_slot(), []
        if slot is None or torch.is_grad_enabled():
            gradients = plain.gradients(tensors, cotangents)
        else:
            with slot.lock:
                if turn == slot.turn:
                    copied = slot.forward.copied
                else:  # another call has taken the tape
                    slot.results(tensors)
                gradients = slot.forward.lent(tensors, slot.gradients, cotangents)
        if (now := _versions(tensors)) != versions:
            for i, x in enumerate(tensors):
                unused = x.requires_grad and gradients[i] is None
                if now[i] != versions[i] and i not in copied and not unused:
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by an inplace "
                        "operation: an input, parameter or state of the model changed before the backward pass"
                    )
        return None, *gradients


_apply = super(torch.autograd.Function, _Node).apply  # type: ignore[misc]  # without the slow checks for functorch


class Replays:
    """Records the calls that recur."""

    def __init__(self) -> None:
        self._slots: Recurring[Slot | Literal[False]] = Recurring(warm_calls=2)  # after which everything is compiled

    def __call__(
        self, function: Function, arguments: Sequence[Tensors], device: torch.device, where: Hashable
    ) -> Sequence[Tensors]:
        """`function(*arguments)`, from a recording once such a call has recurred.

        Equal functions must do the same operations. `where` is the device's `context`.
        """
        tensors, names, lock = _flat(arguments), [*map(tuple, arguments)], self._slots.lock
        if [x for x in tensors if x._backward_hooks]:  # one node would run the hooks of unused tensors too
            return function(*arguments)
        kind = function, where, torch.is_grad_enabled(), *names, *map(kind_of, tensors)

        def record() -> Slot | Literal[False]:
            slot = Slot(_Plain(function, names, device), tensors, where, lock)
            return slot.forward.pays() and slot

        with lock:
            slot = self._slots.find(kind, record)
        return slot(tensors) if slot else function(*arguments)
