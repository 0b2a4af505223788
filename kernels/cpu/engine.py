"""Executes passes on the CPU: one call of the machine for each chunk."""

import math
from collections.abc import Mapping
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu import wiring
from snn.kernels.cpu.assemble import Assembly, odd_pitch
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.machine import JOB
from snn.kernels.cpu.record import WORTH_BORROWING, perform, recording
from snn.kernels.cpu.rows import BOOLEANS
from snn.kernels.cpu.sharing import OFFER_BYTES
from snn.kernels.cpu.threads import compiled, job_functions, launcher
from snn.kernels.cpu.transposes import TURNED_ROWS, transpose
from snn.kernels.engine import Engine
from snn.kernels.padding import LANES, padded
from snn.kernels.program import Program
from snn.kernels.schedule import Buffer, Pass

_THREAD_START = 1 << 18  # as bytes of state that a thread could advance in that time
_WORTH_HELPERS = 1 << 22  # multiply-adds, if the sources are dense
_FEW_ROWS = 64
_CONNECTION = 100  # multiply-adds of a GEMM that take as long as one connection of a turned product
_PAGE = 4096
_HUGE_PAGES = 4 << 20  # NumPy asks for huge pages from this size on, which makes first touches far cheaper

_assemblies: WeakKeyDictionary[Pass, dict[frozenset[str], Assembly]] = WeakKeyDictionary()


@cache
def _zeros(cells: int) -> Tensor:
    return torch.zeros(cells, dtype=torch.float32, device="cpu")


def _described(buffer: Buffer, tensor: Tensor) -> tuple[int, ...]:
    """The machine's record of a buffer that the scan supplies."""
    item, strides = tensor.itemsize, tensor.stride()
    if buffer.kind == "tape":  # only the machine reads it, so each tile has its own stretch
        row = item * tensor.shape[3]
        return tensor.data_ptr(), item, item * strides[0], -1, row, tensor.shape[1] * row, 0, 0
    if buffer.kind == "carry":
        strides = strides[0], 0, strides[1]
    elif buffer.kind == "table":
        strides = strides[0], 0, 0
    else:
        strides = 0, strides[0], strides[1]
    plane, time, batch = strides[0] * item, strides[1] * item, strides[2] * item
    return tensor.data_ptr(), BOOLEANS if tensor.dtype == torch.bool else item, plane, time, batch, batch, 0, 0


def _follow(described: np.ndarray, inputs: dict[int, tuple[Buffer, Tensor]]) -> None:
    """Describes inputs anew, since a replay may have pointed them at other memory."""
    for place, (buffer, tensor) in inputs.items():
        record = _described(buffer, tensor)
        described[place : place + len(record)] = record


def _total(planes: Tensor) -> Tensor:
    """`planes.sum(0)`, which is slow for so few."""
    if len(planes) > 2:
        return planes.sum(0)
    if len(planes) == 2:
        return planes[0] + planes[1]
    return planes[0] if recording() else planes[0].contiguous()  # a recording hands out a copy anyway


def _division(program: Program, weights: int, steps: int, batch: int) -> tuple[int, int]:
    """How many slices the batch is cut into, and how many threads run them or help with their products.

    Each slice costs a thread's start and a copy of the gradients, so it must have more work than that.
    """
    threads, rows = torch.get_num_threads(), steps * batch
    slices = min(threads, batch, 1 + rows * program.step_bytes // (4 * weights + _THREAD_START))
    return slices, threads if rows * weights > _WORTH_HELPERS else slices


class CpuEngine(Engine):
    spike_dtype = torch.bool
    pads_cells = True
    memory_budget = 512 << 20
    chunk_bytes = recompute_bytes = 24 << 20

    def __init__(
        self, program: Program, weights: Mapping[str, Tensor], steps: int, batch: int, device: torch.device
    ) -> None:
        super().__init__(program, weights, steps, batch, device)
        self.keeps_tape = not recording()  # a recording's memory is its own
        self._slices, self._threads = _division(program, sum(map(Tensor.numel, weights.values())), steps, batch)
        self._own: dict[Buffer, tuple[Tensor, tuple[int, ...]]] = {}

    def untaped_bytes(self, copied: int, binary: frozenset[str]) -> int:
        """Only signals and inputs last a whole chunk. Signals count thrice, as a third of a chunk's bytes is plenty."""
        groups = self.program.groups.values()
        signals = (padded(group.size) * (1 if s in binary else 4) for group in groups for s in group.signals)
        return max(3 * sum(signals) + copied, 1)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGES:
            return super().empty(*shape, dtype=dtype)
        raw = np.empty(size + VECTOR, np.uint8)
        skip = -raw.ctypes.data % VECTOR
        return torch.frombuffer(raw[skip : skip + size], dtype=dtype).view(shape)

    def sequence(self, steps: int, batch: int, width: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._slices == 1:
            return super().sequence(steps, batch, width, dtype=dtype)
        return self.empty(batch, steps, width, dtype=dtype).transpose(0, 1)  # which keeps the slices apart

    def run(self, work: Pass, buffers: dict[Buffer, Tensor], start: int, stop: int) -> None:
        turned = frozenset(filter(self._turns, self.connectivity) if work.backward else ())
        if turned not in (known := _assemblies.setdefault(work, {})):
            known[turned] = Assembly(work, turned)
        assembly = known[turned]
        layout = assembly.layout(self.steps, self.batch, self._slices)
        arena = self.empty(layout.arena, dtype=torch.uint8)
        base = arena.data_ptr()
        table: list[int] = []
        inputs: dict[int, tuple[Buffer, Tensor]] = {}
        for buffer in assembly.buffers:
            if (tensor := buffers.get(buffer)) is not None:
                if buffer.kind == "signal" and buffer.name in self.program.inputs and tensor.nbytes >= WORTH_BORROWING:
                    inputs[len(table)] = buffer, tensor
                table += _described(buffer, tensor)
            elif row := layout.private.get(buffer):
                table += base + row[0], *row[1:]
            else:
                if buffer not in self._own:
                    self._own[buffer] = self._make(work, buffer, layout.block)
                table += self._own[buffer][0].data_ptr(), 4, *self._own[buffer][1]
        described = np.array(table, np.int64)
        offers = np.zeros(self._slices * OFFER_BYTES // 8, np.int64)
        job = np.zeros(JOB.itemsize // 8, np.int64)
        fields = {"address": job.ctypes.data, "buffers": described.ctypes.data, "offers": offers.ctypes.data}
        fields |= {"start": start, "stop": stop, "unwritten": stop == self.steps, "workspace": base}
        fields |= {"slices": self._slices, "batch": self.batch, **assembly.fields, **layout.fields, **job_functions()}
        job[3:] = [fields[name] for name in (JOB.names or ())[3:]]  # after the counts
        if inputs:
            perform(partial(_follow, described, inputs))
        perform(launcher(job, self._threads), (described, offers, arena, assembly, {**buffers}, {**self._own}))

    def _turns(self, link: str) -> bool:
        """Whether a link's backward product is faster connection by connection than as a GEMM."""
        rows = -(-self.batch // self._slices) * (1 if link in self.program.recurrent else self.steps)
        return self.connectivity[link].density * _CONNECTION < min(max(rows, 3), TURNED_ROWS)

    def _make(self, work: Pass, buffer: Buffer, block: int) -> tuple[Tensor, tuple[int, ...]]:
        """A buffer that lasts from chunk to chunk, with its strides and ring as the machine takes them."""
        if buffer.kind == "zero":
            return _zeros(padded(max(work.widths.values()))), (0, 0, 0, 0, 0, 0)
        if buffer.kind == "push":
            ring, pitch = block + work.scratch[buffer], odd_pitch(work.widths[buffer])
            rows, end = self.sequence(ring, self.batch, pitch), self.steps % ring
            # Nothing comes back from after the last step.
            for after in rows[end : end + work.scratch[buffer]], rows[: max(end - block, 0)]:
                if len(after):
                    after.zero_()
            return rows, (0, 4 * rows.stride(0), 4 * rows.stride(1), 4 * rows.stride(1), 0, ring)
        weight, mask = self.weights[buffer.name].detach(), self.connectivity.get(buffer.name)
        if buffer.kind in ("wiring", "turned") and mask:
            return wiring.packed(mask, weight, buffer.kind == "turned"), (0, 0, 0, 0, 0, 0)
        transposed = buffer.kind == "transposed"
        sources, cells = weight.shape[:: -1 if transposed else 1]
        if buffer.kind == "gradient":  # each slice sums its own
            sums = self.empty(self._slices, sources, padded(cells))
            return sums, (0, 0, 4 * sums.stride(1), 0, 4 * sums.stride(0), 0)
        if transposed or mask or not self._reads_in_place(weight):
            packed = self.empty(sources, odd_pitch(cells))
            view = packed[:, :cells].T if transposed else packed[:, :cells]
            if transposed and min(sources, cells) >= 8:  # several times as fast as PyTorch's copy
                source = weight.contiguous()
                sizes = packed.data_ptr(), 4 * packed.stride(0), source.data_ptr(), cells, sources
                perform(partial(compiled(transpose, 5).ctypes, *sizes), (packed, source))
            else:
                view.copy_(weight)
            if mask:
                mask.clear_(view)
            weight = packed
        return weight, (0, 0, 4 * weight.stride(0), 0, 0, 0)

    def _reads_in_place(self, weight: Tensor) -> bool:
        """Whether a weight is safe to read where it is, and is read too little to repay an aligned copy."""
        end = weight.data_ptr() + weight.nbytes
        past = end + 4 * (-weight.shape[1] % LANES)  # the last vector reaches here, which cannot fault within a page
        safe = weight.is_contiguous() and (end - 1) // _PAGE == (past - 1) // _PAGE
        aligned = weight.shape[1] % LANES == 0 and weight.nbytes <= 1 << 15
        return safe and (aligned or self.steps * self.batch <= _FEW_ROWS)

    def first_steps(self, push: Buffer, count: int) -> Tensor:
        return self._own[push][0][:count]

    def weight_gradients(self) -> dict[str, Tensor]:
        own, self._own, self._masked = self._own, {}, {}
        sums = {buffer.name: tensor for buffer, (tensor, _) in own.items() if buffer.kind == "gradient"}
        sums = {link: _total(x[:, :, : self.weights[link].shape[1]]) for link, x in sums.items()}
        return sums | {link: mask.clear_(sums[link]) for link, mask in self.connectivity.items() if link in sums}
