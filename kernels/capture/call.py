"""One captured call with its backward passes, as one autograd node."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.kernels.capture.capture import Capture
from snn.kernels.capture.conditions import conditions
from snn.kernels.gradients import gradients_of
from snn.kernels.private import pytorch

Tensors = dict[Any, Tensor]
Function = Callable[..., Sequence[Tensors]]
"""Takes some dicts of tensors, and returns some."""
Gradients = Sequence[Tensor | None]

with torch.inference_mode(False):
    _MARKER = torch.empty(0, device="cpu")  # a node saves it, so that autograd notices a second backward pass


def flat(parts: Sequence[Tensors]) -> list[Tensor]:
    return [x for part in parts for x in part.values()]


def _named(names: Sequence[tuple[Any, ...]], tensors: Sequence[Tensor]) -> list[Tensors]:
    """The inverse of `flat`."""
    rest = iter(tensors)
    return [dict(zip(part, rest)) if part else {} for part in names]  # noqa: B905  (each part takes its share)


def _gradients(results: Sequence[Any], d_results: Gradients, arguments: Sequence[Tensor], **options: bool) -> Gradients:
    outputs = [x for x, gradient in zip(results, d_results, strict=True) if gradient is not None]
    return gradients_of(outputs, [x for x in d_results if x is not None], arguments, retain_graph=True, **options)


class PlainCall(NamedTuple):
    """A function as it is written, with the names of its arguments."""

    function: Function
    names: list[tuple[Any, ...]]
    device: torch.device

    def gradients(self, tensors: Sequence[Tensor], d_results: Gradients) -> Gradients:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            # Aliases, so that a tensor that is passed twice gets each gradient once.
            arguments = [x.view_as(x) if create_graph else x.detach().requires_grad_(x.requires_grad) for x in tensors]
            results = flat(self.function(*_named(self.names, arguments)))
            return _gradients(results, d_results, arguments, create_graph=create_graph)


class CapturedCall:
    """A capture of the forward pass, and one of the backward pass for each set of results that gets gradients.

    The values saved for the backward pass are those of the latest repeat. `repeats` tells a node if that is its own.
    """

    def __init__(self, plain: PlainCall, tensors: list[Tensor], valid_under: Hashable, lock: Any) -> None:
        def run(arguments: list[Tensor]) -> list[Tensor]:
            with torch.set_grad_enabled(differentiate):
                results = plain.function(*_named(plain.names, arguments))
            self._result_names = [tuple(part) for part in results]
            return flat(results)

        self.plain, self._valid_under, self.lock, differentiate = plain, valid_under, lock, torch.is_grad_enabled()
        self.forward = Capture(run, tensors, plain.device)
        results = self.forward.attached_results
        self.constant = [i for i, x in enumerate(results) if x is not None and not x.requires_grad]
        self._differentiable = len(self.constant) < len(results)
        # Where only some results have gradients, a plain call might not need its inputs to stay unchanged.
        if not (self._differentiable and self.constant):
            self.forward.borrow_large_inputs()
        self._backwards: dict[tuple[bool, ...], Capture | None] = {}
        self.repeats = 0

    def usable(self) -> bool:
        return self.forward.saves_time() and _share_work(self.forward.attached_results)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensors]:
        with self.lock:
            results = _apply(self, *tensors) if self._differentiable else self.results(tensors)
        return _named(self._result_names, results)

    def results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.repeats += 1
        return self.forward(tensors)

    def gradients(self, d_results: Gradients) -> Gradients:
        """Those of the latest repeat."""
        absent, present = tuple([x is None for x in d_results]), [x for x in d_results if x is not None]
        if conditions(self.plain.device) != self._valid_under or any(map(pytorch.is_batched_gradient, present)):
            return self.plain.gradients(self.forward.arguments, d_results)
        if backward := self._backwards.get(absent):
            return backward(present)
        if absent not in self._backwards:  # kernels may have to be compiled, which a capture must not do
            self._backwards[absent] = None
            return self.plain.gradients(self.forward.arguments, d_results)

        def run(arguments: list[Tensor]) -> Gradients:
            rest = iter(arguments)
            spread = [None if missing else next(rest) for missing in absent]
            return _gradients(self.forward.attached_results, spread, self.forward.arguments)

        backward = self._backwards[absent] = Capture(run, present, self.plain.device)
        return backward.results()


def _share_work(results: Sequence[Tensor | None]) -> bool:
    """Whether one autograd node lies behind all results that have gradients.

    If not, as with two readouts of a frozen network, each may have its own backward pass, which one node cannot offer.
    """

    def behind(result: Tensor) -> set[Any]:
        found, pending = set(), [result.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in found and node.next_functions:
                found.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return found

    graphs = [behind(x) for x in results if x is not None and x.requires_grad]
    return not graphs or bool(set.intersection(*graphs))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CapturedCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = call.results(tensors)
        ctx.kept = call.plain, weakref.ref(call), call.repeats, tensors, [*map(pytorch.version, tensors)]
        ctx.save_for_backward(_MARKER)
        ctx.set_materialize_grads(False)
        if call.constant:
            ctx.mark_non_differentiable(*[results[i] for i in call.constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018  (reading them raises PyTorch's own error if an earlier pass freed the graph)
        plain, find_call, repeats, tensors, versions = ctx.kept
        if not pytorch.retains_graph():
            del ctx.kept  # a loss that is kept must not keep the inputs
        if not [x for x in d_results if x is not None]:
            return (None,) * (1 + len(tensors))
        call, copied = find_call(), []
        if call is None or torch.is_grad_enabled():
            gradients = plain.gradients(tensors, d_results)
        else:
            with call.lock:
                if repeats == call.repeats:
                    copied = call.forward.copied
                else:  # a later call has overwritten the saved values
                    call.results(tensors)
                with call.forward.borrowing(tensors):
                    gradients = call.gradients(d_results)
        for i, x in enumerate(tensors):
            if pytorch.version(x) != versions[i] and i not in copied and not (x.requires_grad and gradients[i] is None):
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    "operation: an input, parameter or state of the model changed before the backward pass"
                )
        return None, *gradients


_apply = pytorch.bare_apply(_Node)
