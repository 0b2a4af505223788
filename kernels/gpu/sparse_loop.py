"""The time loop of a stage with sparse links on its cycle: a few launches for each window, repeated as CUDA graphs.

A chunk starts with empty ring buffers and pushes its history again, so it depends only on its state and that history.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.fused.engine import Buffers, Engine
from snn.kernels.fused.padding import ceil_div, padded
from snn.kernels.fused.passes import Buffer, Pass, Product, windows
from snn.kernels.gpu import gather, push
from snn.kernels.gpu.by_cell import by_cell, copy_by_cell
from snn.kernels.gpu.csr import Csr, weighted
from snn.kernels.gpu.phases import Phase, Phases, bound_of, is_pushed, sums_of
from snn.kernels.gpu.plastic import PlasticLink
from snn.kernels.gpu.sweep import Sweep
from snn.kernels.gpu.table import Launch, Table
from snn.kernels.links import Interpolated
from snn.kernels.links.base import Weight
from snn.kernels.links.sparse import Sparse, index_type
from snn.kernels.program import Link, Name

_pairs: WeakKeyDictionary[Link, Sparse] = WeakKeyDictionary()


class SparseLoop:
    """Runs a stage's chunks for one call, during which only plastic weights change."""

    def __init__(self, engine: Engine, work: Pass, sweep: Sweep, phases: Phases) -> None:
        self.work, self.sweep, self.phases = work, sweep, phases
        self.batch, self.device = engine.batch, engine.device
        self.links: dict[Name, tuple[Csr, Tensor]] = {}
        pushed: dict[Buffer, list[Tensor]] = {drive: [] for drive in phases.rings}
        for phase in phases.each:
            for product in phase.listed:
                weight, by_target = (
                    engine.prepared_weight(product.name),
                    not (work.backward or is_pushed(work, product)),
                )
                self.links[product.name] = weighted(_as_list(product.link, weight), weight, by_target=by_target)
            for product in phase.pushed:
                pushed[product.target].append(self.links[product.name][1])
        self.plastic = {
            product.name: PlasticLink(engine.program.plastic[product.name], self.batch, self.device)
            for phase in phases.each
            for product in phase.plastic
        }
        self.bounds = {bound_of(drive): push.bound_of(weights) for drive, weights in pushed.items()}

    def run(self, buffers: Buffers, steps: int, multiply: Callable[[Product, tuple[int, int]], None]) -> None:
        """`multiply(product, window)` does a product that is not over a list of connections."""
        work, phases = self.work, self.phases
        for source in phases.gathered_from:  # only its history, or the steps of the next chunk, exist so far
            copy_by_cell(work, buffers, source, slice(steps, None) if work.backward else slice(-steps))
        buffers = buffers | self.bounds
        for drive, ring in phases.rings.items():
            shape = min(ring, steps), self.batch, padded(work.widths[drive])
            buffers[sums_of(drive)] = torch.zeros(shape, dtype=torch.int64, device=self.device)
        pushed = [[self._pushed(product, buffers) for product in phase.pushed] for phase in phases.each]
        if phases.rings:
            push.push_from_history([link for links in pushed for link in links], 0, steps)

        table = Table(steps, self.device)
        place = table.add(buffers[buffer] for buffer in self.sweep.source.buffers)
        launches = [self._launches(table, place, *pair, buffers) for pair in zip(phases.each, pushed, strict=True)]
        if not any(phase.others for phase in phases.each):
            in_order = tuple(launch for of_phase in launches for launch in of_phase)
            table.repeat(in_order, phases.window, ceil_div(steps, phases.window))
            return
        entries = table.on_device()
        for i, window in enumerate(windows(steps, phases.window, work.backward)):
            for phase, of_phase in zip(phases.each, launches, strict=True):
                for product in phase.others:
                    multiply(product, window)
                for launch in of_phase:
                    launch(entries, i * phases.window)

    def _pushed(self, product: Product, buffers: Buffers) -> push.Pushed:
        spikes, drive = buffers[product.source.buffer], product.target
        sums, bound = buffers[sums_of(drive)], buffers[bound_of(drive)]
        return push.Pushed(*self.links[product.name], spikes, product.source.shift, sums, bound)

    def _gathered(self, product: Product, buffers: Buffers) -> gather.Gathered:
        values, out = buffers[by_cell(product.source.buffer)], buffers[product.target]
        return gather.Gathered(*self.links[product.name], values, product.source.shift, out, product.add)

    def _launches(
        self, table: Table, place: int, phase: Phase, pushed: list[push.Pushed], buffers: Buffers
    ) -> list[Launch]:
        """Those of one phase. The addresses of the sweep's buffers start at `place` in the table."""
        window, batch, sweep, launches = self.phases.window, self.batch, self.sweep, []
        for products in phase.gathered:
            gathered = [self._gathered(product, buffers) for product in products]
            launches.append(gather.gather(table, gathered, window, batch, self.work.backward))
        if pushed:
            launches.append(push.push(table, pushed, window, batch))
        for product in phase.plastic:
            launches += self.plastic[product.name].product(table, product, buffers)
        first, end = (sum(sweep.source.slices[:i]) for i in (phase.updates.start, phase.updates.stop))
        programs = ceil_div(batch, sweep.tiling.samples) * (end - first)
        launches.append(Launch(sweep.kernel, programs, (window, batch, place, first, end - first)))
        changes = (change for i in phase.updates for change in sweep.stage.updates[i].weight_updates)
        return launches + [self.plastic[change.name].weight_update(table, change, buffers) for change in changes]


def _as_list(link: Link, weight: Weight) -> Sparse | Interpolated:
    """A link's kind, or the connections of its dense matrix in the order of its entries.

    Those live as long as the link, since a CUDA graph that is captured around a call keeps their addresses.
    """
    if isinstance(link.kind, Sparse | Interpolated):
        return link.kind
    if link not in _pairs:
        sources, cells = weight.shape
        targets = np.tile(np.arange(cells, dtype=index_type(cells)), sources)
        _pairs.setdefault(link, Sparse(np.arange(sources + 1) * cells, targets, cells))
    return _pairs[link]
