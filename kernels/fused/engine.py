"""What a fused backend provides, and the PyTorch form of a link, which serves wherever it has no faster one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from snn.kernels.events import events_in
from snn.kernels.fused.padding import fill, padded, unpadded
from snn.kernels.fused.passes import Buffer, LinkOperation, Pass, Stage, View, WeightGradient
from snn.kernels.links.base import Weight
from snn.kernels.program import Name, Program, Tensors, fitted

Buffers = dict[Buffer, Tensor]
PYTORCH_FORM = "its PyTorch form"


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
    bfloat16 = False
    """Whether the backward pass may round the factors of its products to bfloat16, because autocast asks for it."""

    def __init__(self, program: Program, weights: Tensors, steps: int, batch: int, device: torch.device) -> None:
        self.program, self.weights, self.steps, self.batch, self.device = program, weights, steps, batch, device
        self._prepared: dict[Name, Weight] = {}
        self._gradients: Tensors = {}
        self._first_steps: Buffers = {}
        """The first rows of each drive's gradient in the latest chunk, which the chunk before it reads."""

    @abstractmethod
    def run(self, work: Pass, buffers: Buffers, start: int, stop: int) -> None:
        """Run steps `[start, stop)`, which are the rows of `buffers`. Backward chunks come last first."""

    @abstractmethod
    def algorithm(self, work: Pass, stage: Stage, operation: LinkOperation) -> str:
        """How the engine does one of a stage's operations, in words."""

    @abstractmethod
    def sources(self, work: Pass, stage: Stage) -> list[str]:
        """The source that the engine generates for a stage."""

    def untaped_bytes(self, copied: int, binary: frozenset[Name]) -> int:
        """About what a step of one sample takes in a run without gradients, which copies so many input channels."""
        return self.program.step_bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An aligned, contiguous buffer."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sequence(self, steps: int, batch: int, width: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer of that shape, whose rows are aligned and in the order that suits the engine."""
        return self.empty(steps, batch, width, dtype=dtype)

    def signal_row(self, signal: Name, binary: bool) -> tuple[int, torch.dtype]:
        """The length and the type of a row of a signal's buffer."""
        return padded(self.program.widths[signal]), self.spike_dtype if binary else torch.float32

    def write_signal(self, rows: Tensor, values: Tensor | None) -> None:
        """Fills rows of a signal's buffer. None is silence."""
        fill(rows, values)

    def read_signal(self, rows: Tensor, width: int) -> Tensor:
        """Rows of a signal's buffer as (time, batch, width), perhaps in the same memory."""
        return unpadded(rows, width)

    def events(self, rows: Tensor, width: int, first_step: int) -> Tensor:
        """`events_in` for rows of a signal's buffer."""
        return events_in(self.read_signal(rows, width), first_step)

    def first_steps(self, d_drive: Buffer, count: int) -> Tensor:
        """Steps `[0, count)` of a drive's gradient after the backward pass, zero past the end of the run."""
        return self._first_steps[d_drive][:count]

    def weight_gradients(self) -> Tensors:
        """The gradients summed so far, by link. The engine then forgets what it has prepared."""
        gradients, self._gradients, self._prepared, self._first_steps = self._gradients, {}, {}, {}
        return gradients

    def prepared_weight(self, link: Name) -> Weight:
        """A link's weight as its kind's products take it."""
        if link in self.weights and link not in self._prepared:
            self._prepared[link] = self.program.links[link].kind.prepare(self.weights[link])
        return self._prepared.get(link)

    def add_gradient(self, link: Name, gradient: Tensor) -> None:
        """Adds one chunk's gradient, whose memory the engine then owns."""
        self._gradients[link] = self._gradients[link].add_(gradient) if link in self._gradients else gradient

    def whole_chunk(self, work: Pass, buffer: Buffer, steps: int) -> Tensor:
        """A scratch buffer with a row for each step of a chunk, then the rows that it leads into the next chunk."""
        lead = work.scratch[buffer]
        rows = self.sequence(steps + lead, self.batch, padded(work.widths[buffer]))
        if lead:
            rows[steps:] = self._first_steps.get(buffer, 0)
        return rows

    def keep_first_steps(self, work: Pass, buffers: Buffers) -> None:
        """Saves what the chunk before this one will read of the buffers from `whole_chunk`."""
        leads = {buffer: lead for buffer, lead in work.scratch.items() if lead and buffer in buffers}
        self._first_steps |= {buffer: buffers[buffer][:lead].clone() for buffer, lead in leads.items()}

    def run_in_pytorch(self, work: Pass, operation: LinkOperation, buffers: Buffers, start: int, stop: int) -> None:
        """Does an operation with its kind's own methods, for rows `[start, stop)` of the chunk."""
        name, kind = operation.name, operation.link.kind
        x = with_taps(
            source_rows(work, buffers, operation, start, stop).float(), kind.spread, later=_reads_later(work, operation)
        )
        if isinstance(operation, WeightGradient):
            d_drive = rows_of(work, buffers, View(operation.d_drive), start, stop).flatten(0, 1)
            gradient = kind.weight_gradient(x, d_drive, self.weights[name])
            self.add_gradient(name, fitted(name, "weight_gradient", gradient, self.weights[name].shape).clone())
            return
        target = rows_of(work, buffers, View(operation.target), start, stop)
        method = "transpose" if work.backward else "product"
        if operation.at:
            at = rows_of(work, buffers, operation.at, start, stop).float().flatten(0, 1)
            result = kind.transpose_at(at, x, self.prepared_weight(name))
        else:
            result = getattr(kind, method)(x, self.prepared_weight(name))
        result = fitted(name, method, result, (len(x), target.shape[-1])).unflatten(0, target.shape[:2])
        (target.add_ if operation.add else target.copy_)(result)


def rows_of(work: Pass, buffers: Mapping[Buffer, Tensor], view: View, start: int, stop: int) -> Tensor:
    """What a view covers in steps `[start, stop)` of a chunk, as (time, batch, width) without padding."""
    return buffers[view.buffer][start + view.shift : stop + view.shift, :, : work.widths[view.buffer]]


def _reads_later(work: Pass, operation: LinkOperation) -> bool:
    return work.backward and not isinstance(operation, WeightGradient)


def source_rows(
    work: Pass, buffers: Mapping[Buffer, Tensor], operation: LinkOperation, start: int, stop: int
) -> Tensor:
    """All that an operation reads of its source for steps `[start, stop)`, which includes its link's spread."""
    spread = operation.link.kind.spread
    first, end = (start, stop + spread) if _reads_later(work, operation) else (start - spread, stop)
    return rows_of(work, buffers, operation.source, first, end)


def with_taps(steps: Tensor, spread: int, *, later: bool) -> Tensor:
    """(time + spread, batch, width) as the rows that a kind's methods take. Taps go to `later` or earlier steps."""
    if not spread:
        return steps.flatten(0, 1)
    taps = steps.unfold(0, spread + 1, 1).transpose(2, 3)
    return (taps if later else taps.flip(2)).flatten(0, 1)
