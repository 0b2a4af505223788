"""Executes passes on a GPU: a launch for each whole-chunk product, and one for each stage's time loop."""

import contextlib
from collections.abc import Mapping
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn.kernels.engine import Engine
from snn.kernels.gpu import matmul
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.sweep import Sweep
from snn.kernels.padding import padded
from snn.kernels.program import Program
from snn.kernels.schedule import Buffer, Pass, Product

_sweeps: WeakKeyDictionary[Pass, dict[tuple[int, torch.device], Sweep]] = WeakKeyDictionary()


class GpuEngine(Engine):
    spike_dtype = HALF
    pads_cells = False
    keeps_tape = False
    memory_budget = 1 << 30
    chunk_bytes = 128 << 20
    recompute_bytes = 80 << 20

    def __init__(
        self, program: Program, weights: Mapping[str, Tensor], steps: int, batch: int, device: torch.device
    ) -> None:
        super().__init__(program, weights, steps, batch, device)
        self._matrices: dict[tuple[str, bool], Tensor] = {}
        self._ahead: dict[Buffer, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}

    def run(self, work: Pass, buffers: dict[Buffer, Tensor], start: int, stop: int) -> None:
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            self._run(work, buffers, stop - start)

    def _run(self, work: Pass, buffers: dict[Buffer, Tensor], steps: int) -> None:
        sweeps, tensors = _sweeps.setdefault(work, {}), dict(buffers)

        def allocate(buffer: Buffer) -> Tensor:
            if buffer.kind == "matrix":
                tensors[buffer] = self._matrix(buffer.name, work.backward, pad=True)
            elif buffer not in tensors:
                lead = work.scratch[buffer]
                tensors[buffer] = rows = self.empty(steps + lead, self.batch, padded(work.widths[buffer]))
                if lead:
                    rows[steps:] = self._ahead.get(buffer, 0)
            return tensors[buffer]

        for number, stage in enumerate(work.stages):
            for product in stage.before:
                port, out = product.source, allocate(product.target)
                if product.link is None or work.backward:
                    self._multiply(work, tensors, product, 0, steps)
                else:
                    weight = self._matrix(product.link, transposed=False, pad=False)
                    matmul.product(self._parts(work, buffers, port.buffer), port.shift, weight, out)
            if not stage.updates:
                continue
            if (number, self.device) not in sweeps:
                sweeps[number, self.device] = Sweep(work, stage, self.device)
            sweep = sweeps[number, self.device]
            for buffer in sweep.source.buffers:
                allocate(buffer)
            for buffer in sweep.source.polled:
                rows = tensors[buffer][:steps] if work.backward else tensors[buffer][-steps:]
                rows.view(torch.int32).fill_(-1)
            sweep.run(tensors, steps, self.batch, partial(self._multiply, work, tensors))
            for product in stage.before:
                tensors.pop(product.target, None)
            for link, source, push in stage.after:
                parts = self._parts(work, buffers, source.buffer)
                gradient = matmul.outer(parts, source.shift, tensors[push], steps, work.widths[push])
                self._gradients[link] = self._gradients[link].add_(gradient) if link in self._gradients else gradient
        self._ahead |= {buffer: tensors[buffer][:lead].clone() for buffer, lead in work.scratch.items() if lead}

    def _matrix(self, link: str, transposed: bool, pad: bool) -> Tensor:
        """A link's weight, contiguous and aligned."""
        if (link, transposed) not in self._matrices:
            weight = self.weight(link).T if transposed else self.weight(link)
            if pad and (spare := padded(weight.shape[1]) - weight.shape[1]):
                weight = torch.nn.functional.pad(weight, (0, spare))
            if not weight.is_contiguous() or weight.data_ptr() % 16:
                weight = weight.clone(memory_format=torch.contiguous_format)
            self._matrices[link, transposed] = weight
        return self._matrices[link, transposed]

    def _parts(self, work: Pass, buffers: dict[Buffer, Tensor], signal: Buffer) -> matmul.Parts:
        """A signal as halves. They stay with the chunk's buffers, for the backward pass."""
        if signal in work.binary:
            return matmul.Parts(buffers[signal][None], None, work.widths[signal])
        values, inexact = Buffer("parts", signal.name), Buffer("inexact", signal.name)
        if values not in buffers:
            parts = matmul.to_parts(buffers[signal], work.widths[signal])
            buffers[values] = parts.values
            if parts.inexact is not None:
                buffers[inexact] = parts.inexact
        return matmul.Parts(buffers[values], buffers.get(inexact), work.widths[signal])

    def _multiply(self, work: Pass, tensors: Mapping[Buffer, Tensor], product: Product, start: int, stop: int) -> None:
        """A product of floats, or a copy, left to PyTorch."""
        target, port, link, add = product
        x = tensors[port.buffer][start + port.shift : stop + port.shift, :, : work.widths[port.buffer]].flatten(0, 1)
        y = tensors[target][start:stop, :, : work.widths[target]].flatten(0, 1)
        if link is not None:
            y.addmm_(x.float(), self.weight(link).T if work.backward else self.weight(link), beta=int(add))
        elif add:
            y += x
        else:
            y.copy_(x)

    def first_steps(self, push: Buffer, count: int) -> Tensor:
        return self._ahead[push][:count]

    def weight_gradients(self) -> dict[str, Tensor]:
        gradients, self._gradients, self._ahead, self._matrices, self._masked = self._gradients, {}, {}, {}, {}
        return gradients | {k: mask.masked(gradients[k]) for k, mask in self.connectivity.items() if k in gradients}
