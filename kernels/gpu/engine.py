"""Executes passes on a GPU: a launch for each whole-chunk product, and one for each stage's time loop."""

import contextlib
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch

from snn.kernels.fused.engine import PYTORCH_FORM, Buffers, Engine
from snn.kernels.fused.padding import padded
from snn.kernels.fused.passes import Buffer, LinkOperation, Pass, Product, Stage
from snn.kernels.gpu.by_cell import drop_copies
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.links import GpuLink, fast_form, sparse
from snn.kernels.gpu.phases import is_listed, lists_connections
from snn.kernels.gpu.sparse_loop import SparseLoop
from snn.kernels.gpu.sweep import Sweep
from snn.kernels.gpu.tiling import Scheme
from snn.kernels.links import Sparse
from snn.kernels.program import Name, Program, Tensors

_sweeps: WeakKeyDictionary[Pass, dict[tuple[int, torch.device], Sweep]] = WeakKeyDictionary()
_SPARSE_CHUNK_BYTES = 1 << 30  # sparse circuits are wide, and each chunk costs Python for every group and link


class GpuEngine(Engine):
    spike_dtype = HALF
    pads_cells = False
    keeps_tape = False
    memory_budget = 1 << 30
    chunk_bytes = 128 << 20
    recompute_bytes = 80 << 20

    def __init__(self, program: Program, weights: Tensors, steps: int, batch: int, device: torch.device) -> None:
        super().__init__(program, weights, steps, batch, device)
        self._loop_weights: Buffers = {}
        self._sparse_loops: dict[Sweep, SparseLoop] = {}
        self._sparse = {name: link for name, link in program.links.items() if lists_connections(link.kind)}
        if program.recurrent & self._sparse.keys():
            self.chunk_bytes, self.recompute_bytes = _SPARSE_CHUNK_BYTES, _SPARSE_CHUNK_BYTES // 4

    def untaped_bytes(self, copied: int, binary: frozenset[Name]) -> int:
        """Sparse links add copies by cell of what they gather, and between stages one link's int64 sums at a time."""
        program, links = self.program, self._sparse
        pushed = {name for name, link in links.items() if link.source in binary and type(link.kind) is Sparse}
        gathered = {link.source for name, link in links.items() if name not in pushed | program.plastic.keys()}
        sums = max((padded(program.groups[links[name].target].size) for name in pushed - program.recurrent), default=0)
        return program.step_bytes + 4 * sum(program.widths[source] for source in gathered) + 8 * sums

    def algorithm(self, work: Pass, stage: Stage, operation: LinkOperation) -> str:
        if operation.name in self.program.plastic:
            return "each arriving spike's row of its sample's weights, by fixed-point atomic adds"
        fast, recurrent = fast_form(operation.link.kind), operation in stage.recurrent
        scheme = self.sweep(work, stage).tiling.scheme if recurrent else None
        if scheme not in (None, Scheme.STEPPED, Scheme.SPARSE):
            return "inside the time loop's kernel"
        words = fast.describe(work, operation, recurrent) if fast else PYTORCH_FORM
        if scheme is not Scheme.SPARSE or not isinstance(operation, Product):
            return words
        return sparse.describe(work, operation) if is_listed(work, operation) else f"{words}, which rules out the graph"

    def sources(self, work: Pass, stage: Stage) -> list[str]:
        return [self.sweep(work, stage).source.text]

    def sweep(self, work: Pass, stage: Stage) -> Sweep:
        """The kernel that runs a stage's time loop."""
        known, key = _sweeps.setdefault(work, {}), (id(stage), self.device)
        if key not in known:
            known[key] = Sweep(work, stage, self.device)
        return known[key]

    def run(self, work: Pass, buffers: Buffers, start: int, stop: int) -> None:
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            for stage in work.stages:
                self._run_stage(work, stage, buffers, stop - start)
            self.keep_first_steps(work, buffers)
        for buffer in work.scratch:
            buffers.pop(buffer, None)
        drop_copies(buffers)

    def weight_gradients(self) -> Tensors:
        self._loop_weights, self._sparse_loops = {}, {}
        return super().weight_gradients()

    def _run_stage(self, work: Pass, stage: Stage, buffers: Buffers, steps: int) -> None:
        def allocate(buffer: Buffer) -> None:
            if buffer not in buffers:
                buffers[buffer] = self.whole_chunk(work, buffer, steps)

        for product in stage.before:
            allocate(product.target)
            self._multiply(work, buffers, steps, product, None)
        if not stage.updates:
            return
        sweep = self.sweep(work, stage)
        for buffer in sweep.source.buffers:
            if buffer in work.scratch:
                allocate(buffer)
        self._run_loop(work, sweep, buffers, steps)
        for product in stage.before:
            buffers.pop(product.target, None)
        for gradient in stage.after:
            fast, weight = fast_form(gradient.link.kind), self.weights[gradient.name]
            if fast and (result := fast.weight_gradient(work, gradient, weight, buffers, steps)) is not None:
                self.add_gradient(gradient.name, result)
            else:
                self.run_in_pytorch(work, gradient, buffers, 0, steps)

    def _run_loop(self, work: Pass, sweep: Sweep, buffers: Buffers, steps: int) -> None:
        multiply = partial(self._multiply, work, buffers, steps)
        if sweep.phases:
            if sweep not in self._sparse_loops:
                self._sparse_loops[sweep] = SparseLoop(self, work, sweep, sweep.phases)
            self._sparse_loops[sweep].run(buffers, steps, multiply)
            return
        for buffer in sweep.source.buffers:
            if buffer not in buffers and buffer not in self._loop_weights:
                form = cast(GpuLink, fast_form(self.program.links[buffer.name].kind))
                self._loop_weights[buffer] = form.loop_weight(self.prepared_weight(buffer.name), work.backward)
        for buffer in sweep.source.polled:  # all bits set marks a value as unwritten
            rows = buffers[buffer][:steps] if work.backward else buffers[buffer][-steps:]
            rows.view(torch.int32).fill_(-1)
        sweep.run(buffers | self._loop_weights, steps, self.batch, multiply)

    def _multiply(
        self, work: Pass, buffers: Buffers, steps: int, product: Product, window: tuple[int, int] | None
    ) -> None:
        """A product outside the time loop's kernel, for a window of steps or for the whole chunk."""
        if fast := fast_form(product.link.kind):
            fast.product(work, product, self.prepared_weight(product.name), buffers, window)
        else:
            self.run_in_pytorch(work, product, buffers, *(window or (0, steps)))
