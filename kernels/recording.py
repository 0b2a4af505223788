"""Repeats what a function did to its tensors, without the Python that chose to do it.

A recording reads parameters where they are. It works on its own copies of other arguments, or borrows them for the
length of a replay, and hands out copies of its results, so callers share nothing.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from snn.kernels.cpu import record as cpu
from snn.kernels.gpu import record as gpu

T = TypeVar("T")

_KEPT = 3  # training, its short last batch, and validation
_MOST_WARM_CALLS = 64  # plain calls that take several times as long as making a recording


def context(device: torch.device, size: int = 0) -> Hashable | None:
    """What a recording depends on besides its arguments, or None if work on `size` bytes is to run as it is written.

    That is so for large work, and wherever something else watches or changes PyTorch's operations.
    """
    watched = (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
    )
    if watched:
        return None
    if (kind := device.type) == "cpu":
        return cpu.context(size)
    return gpu.context(device, size) if kind == "cuda" else None


def kind_of(x: Tensor) -> Hashable:
    """What must recur of an argument."""
    if (kind := type(x)) is Parameter and x.layout is torch.strided:
        return x.data_ptr(), x.stride(), x.shape, x.dtype, x.requires_grad, not x._backward_hooks
    return kind, x.device, x.layout, x.shape, x.dtype, x.requires_grad, not x._backward_hooks


def gradients_of(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor] | None, arguments: Sequence[Tensor], **options: bool
) -> list[Tensor | None]:
    """One for each argument, or None where it is unused or requires none. The pass runs on this thread."""
    wanted = [x for x in arguments if x.requires_grad]
    with torch.autograd.set_multithreading_enabled(False):
        found = iter(torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True, **options))
    return [next(found) if x.requires_grad else None for x in arguments]


class Recording:
    """`function(tensors)`, recorded while it runs once. Its arguments require gradients where those given do."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], Sequence[Tensor | None]],
        tensors: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        def run() -> None:
            self.originals = function(self.arguments)
            self._results = [None if x is None else x.detach() for x in self.originals]

        with torch.inference_mode(False), torch.no_grad():
            # With `.data`, a recorded graph does not notice that a parameter has been updated since.
            own = [x.data if type(x) is Parameter else x.clone() for x in tensors]
            self.arguments = [x.requires_grad_(given.requires_grad) for x, given in zip(own, tensors, strict=True)]
            self._replay, touched = cpu.record(run) if device.type == "cpu" else (gpu.record(run, device), None)
        self.copied = [i for i, x in enumerate(tensors) if type(x) is not Parameter]
        self.borrowed: list[int] = []
        self._borrowable = [
            i
            for i, x in enumerate(own)
            if touched is not None and i in self.copied and x.nbytes >= cpu.WORTH_BORROWING and not x.requires_grad
            if cpu.storage(x) not in touched
        ]
        self._hand_out = cpu.copies if device.type == "cpu" else gpu.copies

    def borrow(self) -> None:
        """From now on, large inputs that only the CPU's kernels read are read where they are. Those can follow them."""
        self.borrowed, self.copied = self._borrowable, [i for i in self.copied if i not in self._borrowable]

    def pays(self) -> bool:
        """Whether a replay saves more than it costs to copy the arguments and the results."""
        copied = [*(self.arguments[i] for i in self.copied), *self._results]
        return sum(x.nbytes for x in copied if x is not None and x.is_cpu) <= cpu.MOST_COPIED

    def lent(self, tensors: Sequence[Tensor], function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` while the borrowed arguments are those among `tensors`."""
        if not self.borrowed:
            return function(*arguments)
        try:
            self._point_at(
                [x if x.stride(-1) == 1 else x.contiguous() for x in map(tensors.__getitem__, self.borrowed)]
            )
            return function(*arguments)
        finally:
            self._point_at([self.arguments[i].new_empty(0) for i in self.borrowed])

    def _point_at(self, sources: list[Tensor]) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for i, source in zip(self.borrowed, sources, strict=True):
                self.arguments[i].set_(source)  # type: ignore[call-overload]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        # Below autograd, writing is quicker and counts as no change, so a recorded graph can use what it saved.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for i in self.copied:
                self.arguments[i].copy_(tensors[i])
            self.lent(tensors, self._replay)
            return self.results()

    def results(self) -> list[Any]:
        return self._hand_out(self._results)


class Recurring(Generic[T]):
    """What was made for the latest few kinds of call. Each must first have had `warm_calls` plain ones."""

    def __init__(self, warm_calls: int) -> None:
        self.lock = threading.RLock()
        """To be held while anything is looked up or used."""
        self._warm_calls = warm_calls
        self._made: dict[Hashable, T] = {}
        self._seen: dict[Hashable, int] = {}

    def find(self, kind: Hashable, make: Callable[[], T]) -> T | None:
        if (made := self._made.pop(kind, None)) is None:
            if (earlier := self._seen.pop(kind, 0)) < self._warm_calls:
                _add(self._seen, kind, earlier + 1, 2 * _KEPT)
                return None
            made = make()
            if len(self._made) == _KEPT:  # or kinds that take turns would push each other out for ever
                self._warm_calls = min(2 * self._warm_calls, _MOST_WARM_CALLS)
        _add(self._made, kind, made, _KEPT)
        return made


def _add(latest: dict[Hashable, T], key: Hashable, value: T, most: int) -> None:
    latest[key] = value
    if len(latest) > most:
        del latest[next(iter(latest))]
