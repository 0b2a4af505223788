"""Executes passes on a GPU: a launch for each whole-chunk product, and one for each stage's time loop."""

import contextlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn.kernels.engine import Engine, padded
from snn.kernels.gpu import matmul
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.sweep import Sweep
from snn.kernels.schedule import Buffer, Pass, Product

_sweeps: WeakKeyDictionary[Pass, list[Sweep | None]] = WeakKeyDictionary()


class GpuEngine(Engine):
    spike_dtype = HALF
    memory_budget = 1 << 30
    chunk_bytes = 128 << 20

    def __init__(self, weights: Mapping[str, Tensor], batch: int, device: torch.device) -> None:
        super().__init__(weights, batch, device)
        self._padded: dict[Buffer, Tensor] = {}
        for link, weight in weights.items():
            spare = padded(weight.shape[1]) - weight.shape[1]
            if spare or not weight.is_contiguous() or weight.data_ptr() % 16:
                weight = torch.nn.functional.pad(weight.detach(), (0, spare)).contiguous()
            self._padded[Buffer("weight", link)] = weight
        self._ahead: dict[Buffer, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}

    def run(self, work: Pass, buffers: dict[Buffer, Tensor], start: int, stop: int) -> None:
        if work not in _sweeps:
            _sweeps[work] = [Sweep(work, stage) if stage.updates else None for stage in work.stages]
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            self._run(work, buffers, stop - start)

    def _run(self, work: Pass, buffers: dict[Buffer, Tensor], steps: int) -> None:
        tensors = buffers | self._padded

        def scratch(buffer: Buffer) -> Tensor:
            if buffer not in tensors:
                lead = work.scratch[buffer]
                tensors[buffer] = rows = self.empty(steps + lead, self.batch, padded(work.widths[buffer]))
                if lead:
                    rows[steps:] = self._ahead.get(buffer, 0)
            return tensors[buffer]

        for stage, sweep in zip(work.stages, _sweeps[work], strict=True):
            for product in stage.before:
                self._product(work, product, buffers, tensors[product.source.buffer], scratch(product.target))
            if sweep:
                for buffer in sweep.source.buffers:
                    scratch(buffer)
                for buffer in sweep.polled:
                    rows = tensors[buffer][:steps] if work.backward else tensors[buffer][-steps:]
                    rows.view(torch.int32).fill_(-1)
                sweep.run(tensors, steps, self.batch, self.device)
            for link, source, push in stage.after:
                gradient = matmul.outer(self._parts(work, buffers, source.buffer), source.shift, tensors[push], steps)
                self._gradients[link] = self._gradients[link].add_(gradient) if link in self._gradients else gradient
            for product in stage.before:
                tensors.pop(product.target, None)
        self._ahead |= {buffer: tensors[buffer][:lead] for buffer, lead in work.scratch.items() if lead}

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

    def _product(
        self, work: Pass, product: Product, buffers: dict[Buffer, Tensor], source: Tensor, out: Tensor
    ) -> None:
        port, link = product.source, product.link
        if link is not None and not work.backward:
            matmul.product(
                self._parts(work, buffers, port.buffer), port.shift, self._padded[Buffer("weight", link)], out
            )
            return
        x = source[port.shift : port.shift + len(out), :, : work.widths[port.buffer]].flatten(0, 1)
        y = out[:, :, : work.widths[product.target]].flatten(0, 1)
        if link is not None:
            y.addmm_(x, self.weights[link].T, beta=int(product.add))
        elif product.add:
            y += x
        else:
            y.copy_(x)

    def first_steps(self, push: Buffer, count: int) -> Tensor:
        return self._ahead[push][:count]

    def weight_gradients(self) -> dict[str, Tensor]:
        gradients, self._gradients, self._ahead = self._gradients, {}, {}
        return {link: gradient[:, : self.weights[link].shape[1]] for link, gradient in gradients.items()}
