"""What a fused backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from snn.kernels.program import Program
from snn.kernels.schedule import Buffer, Pass


class Engine(ABC):
    """Executes passes for one call, chunk by chunk, and sums the weights' gradients over the chunks."""

    spike_dtype: torch.dtype
    pads_cells: bool
    """Whether carries and tables are padded too."""
    keeps_tape: bool
    """Whether a finished tape is kept for the next call, because the allocator would return it to the system."""
    memory_budget: int
    """By default, a run whose tape is larger than this is cut into chunks that are recomputed."""
    chunk_bytes: int
    """The buffers of one chunk of a run without gradients."""
    recompute_bytes: int
    """The tape of one chunk that is recomputed."""

    def __init__(
        self, program: Program, weights: Mapping[str, Tensor], steps: int, batch: int, device: torch.device
    ) -> None:
        self.program, self.steps = program, steps
        self.connectivity, self.weights, self.batch, self.device = program.connectivity, weights, batch, device
        self._masked: dict[str, Tensor] = {}

    def weight(self, link: str) -> Tensor:
        """A link's weight, with zeros for the connections that it lacks."""
        if link in self.connectivity and link not in self._masked:
            self._masked[link] = self.connectivity[link].masked(self.weights[link])
        return self._masked.get(link, self.weights[link])

    def untaped_bytes(self, copied: int, binary: frozenset[str]) -> int:
        """About what a step of one sample takes in a run without gradients, which copies so many input channels."""
        return self.program.step_bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An aligned, contiguous buffer."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sequence(self, steps: int, batch: int, width: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer of that shape, whose rows are aligned and in the order that suits the engine."""
        return self.empty(steps, batch, width, dtype=dtype)

    @abstractmethod
    def run(self, work: Pass, buffers: dict[Buffer, Tensor], start: int, stop: int) -> None:
        """Run steps `[start, stop)`, which are the rows of `buffers`. Backward chunks come last first."""

    @abstractmethod
    def first_steps(self, push: Buffer, count: int) -> Tensor:
        """Steps `[0, count)` of a drive's cotangent after the backward pass, zero past the end of the run."""

    @abstractmethod
    def weight_gradients(self) -> dict[str, Tensor]:
        """The gradients summed so far. The engine then forgets what it has prepared."""
