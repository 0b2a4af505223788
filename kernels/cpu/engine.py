"""Executes passes on the CPU: one call of the machine for each chunk."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu.assemble import Assembly, odd_pitch
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.record import perform, record
from snn.kernels.cpu.rows import BOOLEANS
from snn.kernels.cpu.threads import product_fields, run_job
from snn.kernels.engine import Engine
from snn.kernels.padding import LANES, padded
from snn.kernels.program import Program
from snn.kernels.schedule import Buffer, Pass

_LARGEST_REPLAY = 16 << 20  # past this, copying the input costs more than the Python that a replay saves
_HUGE_PAGES = 4 << 20  # NumPy asks for huge pages from this size on, which makes first touches far cheaper

_assemblies: WeakKeyDictionary[Pass, Assembly] = WeakKeyDictionary()


@cache
def _zeros(cells: int) -> Tensor:
    return torch.zeros(cells, dtype=torch.float32, device="cpu")


class CpuEngine(Engine):
    spike_dtype = torch.bool
    pads_cells = True
    keeps_tape = True
    memory_budget = 512 << 20
    chunk_bytes = recompute_bytes = 24 << 20

    def __init__(self, program: Program, weights: Mapping[str, Tensor], batch: int, device: torch.device) -> None:
        super().__init__(program, weights, batch, device)
        self._threads = min(torch.get_num_threads(), batch)
        self._helpers = torch.get_num_threads() if batch == 1 else 1
        self._own: dict[Buffer, tuple[Tensor, tuple[int, ...]]] = {}

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGES:
            return super().empty(*shape, dtype=dtype)
        raw = np.empty(size + VECTOR, np.uint8)
        skip = -raw.ctypes.data % VECTOR
        return torch.from_numpy(raw[skip : skip + size]).view(dtype).view(shape)

    def run(self, work: Pass, buffers: dict[Buffer, Tensor], start: int, stop: int) -> None:
        if work not in _assemblies:
            _assemblies[work] = Assembly(work)
        assembly = _assemblies[work]
        layout = assembly.layout(self.batch, self._threads)
        arena = self.empty(layout.arena, dtype=torch.uint8)
        base = arena.data_ptr()
        table: list[int] = []
        for buffer in assembly.buffers:
            if (tensor := buffers.get(buffer)) is not None:
                strides = tensor.stride()
                if buffer.kind == "carry":
                    strides = strides[0], 0, strides[1]
                elif buffer.kind == "table":
                    strides = strides[0], 0, 0
                elif buffer.kind != "tape":
                    strides = 0, strides[0], strides[1]
                item = tensor.itemsize
                plane, time, batch = strides[0] * item, strides[1] * item, strides[2] * item
                table += (
                    tensor.data_ptr(),
                    BOOLEANS if tensor.dtype == torch.bool else item,
                    plane,
                    time,
                    batch,
                    batch,
                    0,
                    0,
                )
            elif row := layout.private.get(buffer):
                table += base + row[0], *row[1:]
            else:
                if buffer not in self._own:
                    self._own[buffer] = self._make(work, buffer, layout.block)
                table += self._own[buffer][0].data_ptr(), 4, *self._own[buffer][1]
        described = np.array(table, np.int64)
        job = np.array(
            (
                *(0, self._threads, self.batch, layout.tile, layout.block, start, stop, work.backward),
                *(described.ctypes.data, *assembly.tables, base, layout.workspace, layout.rows, layout.events),
                *product_fields(self._helpers),
            ),
            np.int64,
        )
        perform(partial(run_job, job, job.ctypes.data, self._threads), (described, arena, {**buffers}, {**self._own}))

    def _make(self, work: Pass, buffer: Buffer, block: int) -> tuple[Tensor, tuple[int, ...]]:
        """A buffer that lasts from chunk to chunk, with its strides and ring as the machine takes them."""
        if buffer.kind == "zero":
            return _zeros(padded(max(work.widths.values()))), (0, 0, 0, 0, 0, 0)
        if buffer.kind == "push":
            ring, pitch = block + work.scratch[buffer], odd_pitch(work.widths[buffer])
            rows = self.empty(ring, self.batch, pitch).zero_()
            return rows, (0, 4 * self.batch * pitch, 4 * pitch, 4 * pitch, 0, ring)
        weight, mask = self.weights[buffer.name].detach(), self.connectivity.get(buffer.name)
        if buffer.kind == "wiring" and mask:
            return mask.compress(weight), (0, 0, 0, 0, 0, 0)
        transposed = buffer.kind == "transposed"
        sources, cells = weight.shape[:: -1 if transposed else 1]
        if buffer.kind == "gradient":  # each thread sums its own
            sums = self.empty(self._threads, sources, odd_pitch(cells)).zero_()
            return sums, (0, 0, 4 * sums.stride(1), 0, 4 * sums.stride(0), 0)
        if transposed or mask or cells % LANES or not weight.is_contiguous() or weight.nbytes > 1 << 15:
            packed = self.empty(sources, odd_pitch(cells))
            view = packed[:, :cells].T if transposed else packed[:, :cells]
            view.copy_(weight)
            if mask:
                mask.clear_(view)
            weight = packed
        return weight, (0, 0, 4 * weight.stride(0), 0, 0, 0)

    def replay_context(self, size: int) -> Hashable | None:
        return (self._threads, self._helpers) if size <= _LARGEST_REPLAY else None

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        return record(function)

    def first_steps(self, push: Buffer, count: int) -> Tensor:
        return self._own[push][0][:count]

    def weight_gradients(self) -> dict[str, Tensor]:
        own, self._own = self._own, {}
        sums = {buffer.name: tensor for buffer, (tensor, _) in own.items() if buffer.kind == "gradient"}
        sums = {link: x[:, :, : self.weights[link].shape[1]].sum(0) for link, x in sums.items()}
        return sums | {link: mask.clear_(sums[link]) for link, mask in self.connectivity.items() if link in sums}
