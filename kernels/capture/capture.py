"""The operations that one run of a function did to its tensors, ready to be repeated on the same memory.

A capture reads parameters where they are. It works on its own copies of other arguments, or borrows large ones for the
length of a repeat. It hands out copies of its results, so callers share nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from snn.kernels.capture import cpu, cuda
from snn.kernels.native import MOVABLE_BYTES
from snn.kernels.private import pytorch

_MOST_COPIED = 4 << 20  # bytes on the CPU. Copying more takes longer than the Python that a capture saves
_AS_THEY_ARE = nullcontext()


class Capture:
    """`function(tensors)`, captured while it runs once. Its arguments require gradients where the tensors do."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], Sequence[Tensor | None]],
        tensors: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        def run() -> None:
            self.attached_results = function(self.arguments)
            self._results = [None if x is None else x.detach() for x in self.attached_results]

        with torch.inference_mode(False), torch.no_grad():
            # With `.data`, the captured autograd graph does not notice that a parameter has been updated since.
            own = [x.data if type(x) is Parameter else x.clone() for x in tensors]
            self.arguments = [x.requires_grad_(source.requires_grad) for x, source in zip(own, tensors, strict=True)]
            self._repeat, touched = cpu.capture(run) if device.type == "cpu" else (cuda.capture(run, device), None)
        self.copied = [i for i, x in enumerate(tensors) if type(x) is not Parameter]
        self._borrowed: list[int] = []
        # A PyTorch operation is bound to its memory. Native work is given the tensor, so it can follow it elsewhere.
        self._borrowable = [
            i
            for i in self.copied
            if touched is not None and own[i].nbytes >= MOVABLE_BYTES and not own[i].requires_grad
            if cpu.storage(own[i]) not in touched
        ]
        self._copies = cpu.copies if device.type == "cpu" else cuda.copies

    def borrow_large_inputs(self) -> None:
        """From now on, large arguments that only native work reads are read where they are, instead of copied."""
        self._borrowed, self.copied = self._borrowable, [i for i in self.copied if i not in self._borrowable]

    def saves_time(self) -> bool:
        """Whether a repeat saves more than it costs to copy the arguments and the results."""
        copied = [*(self.arguments[i] for i in self.copied), *self._results]
        return sum(x.nbytes for x in copied if x is not None and x.is_cpu) <= _MOST_COPIED

    def borrowing(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Within the block, the borrowed arguments use the memory of those among `tensors`."""
        return self._borrowing(tensors) if self._borrowed else _AS_THEY_ARE

    @contextmanager
    def _borrowing(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        try:
            self._point_at(lambda i: tensors[i] if tensors[i].stride(-1) == 1 else tensors[i].contiguous())
            yield
        finally:
            self._point_at(lambda i: self.arguments[i].new_empty(0))

    def _point_at(self, memory: Callable[[int], Tensor]) -> None:
        for i in self._borrowed:
            with pytorch.below_autograd():
                self.arguments[i].set_(memory(i))  # type: ignore[call-overload]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        # Below autograd, a write counts as no change, so the captured graph can use the values that it saved.
        with pytorch.below_autograd(), self.borrowing(tensors):
            for i in self.copied:
                self.arguments[i].copy_(tensors[i])
            self._repeat()
            return self.results()

    def results(self) -> list[Any]:
        return self._copies(self._results)
