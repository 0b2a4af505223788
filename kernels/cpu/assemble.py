"""Turns stages into the machine's records, and works out the memory that they need for a batch size."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from snn.kernels.cpu import records
from snn.kernels.cpu.emit import compile_update, update_source
from snn.kernels.cpu.links.base import Routine, strip_edges
from snn.kernels.cpu.links.identity import CLEAR, COPY
from snn.kernels.cpu.links.plastic import weight_update
from snn.kernels.cpu.memory import odd_pitch
from snn.kernels.cpu.records import BufferRecord, Operation, Phase, ViewRecord, When, Work
from snn.kernels.cpu.threads import compiled
from snn.kernels.cpu.workspace import Needed, workspace_bytes
from snn.kernels.fused.padding import ceil_div, padded, power_of_two
from snn.kernels.fused.passes import (
    Buffer,
    Holds,
    LinkOperation,
    Pass,
    Product,
    Stage,
    Update,
    View,
    WeightGradient,
    WeightUpdate,
)
from snn.kernels.links import Plastic

_TILE = 36  # samples: enough to reuse each weight in a GEMM, few enough that their state stays in the L2 cache
# A block has steps x samples rows. Fewer revisit the weights more often; more push the drives out of the cache.
_FEWEST_ROWS, _MOST_ROWS, _BLOCK_BYTES = 128, 512, 4 << 20
_MOST_BLOCK_BYTES = 32 << 20  # rows that are so wide are out of the cache anyway, and longer blocks only take memory
_IMAGE_BYTES, _WIDE_BYTES = 384 << 10, 16 << 10  # a block of images; a row that is long enough to make a call alone

_STRIP_BLOCK = 16  # steps, whose addresses stay in the L1 cache
_GAP = 4096  # bytes between the memory of two threads, which is further than a prefetcher looks


class CpuHolds(StrEnum):
    """What the CPU engine's own buffers hold."""

    ZEROS = auto()
    TILE_CARRY = auto()
    """A copy of a group's carry for one tile of samples, in its thread's own memory."""
    WEIGHT = auto()
    """A link's weight, as its product reads it."""
    TRANSPOSED_WEIGHT = auto()
    STRUCTURE = auto()
    """What a link's routines read besides its weight. Its number is that of the strips."""
    GRADIENT_SUMS = auto()


_ZEROS = View(Buffer(CpuHolds.ZEROS, None))


def steps_ahead(operation: LinkOperation) -> int:
    """How many later rows of its drive an operation reaches. A plastic link looks back at its source instead."""
    return 0 if isinstance(operation.link.kind, Plastic) else operation.link.kind.spread


class Limits(NamedTuple):
    """The most samples in a tile, and rows in a block. They are those of a whole program, since a tape is by tile."""

    tile: int = _TILE
    rows: int = _MOST_ROWS


def image_limits(step_bytes: int, weight_bytes: int, recurrent: bool) -> Limits:
    """For a program of wide rows that gain nothing from being taken together: as few as stay in the L2 cache.

    There are still enough to outweigh the weights that its other links read for each block.
    """
    rows = min(max(_IMAGE_BYTES, 8 * weight_bytes) // max(step_bytes, 1) + 1, _MOST_ROWS)
    return Limits(min(rows, _TILE) if recurrent or step_bytes < _WIDE_BYTES else 1, rows)


@dataclass(frozen=True)
class Layout:
    """The sizes that depend on the run's shape."""

    tile: int
    block: int
    window: int
    needed: Needed
    private: Mapping[Buffer, BufferRecord]
    """The buffers that each slice or strip has to itself, with their offset in place of an address."""
    part_bytes: int
    """The workspace of a slice or a strip, then its private buffers."""


class Assembly:
    """The records of one job's stages.

    Args:
        cell_bits: How many a cell takes, in the buffers that do not hold floats.
        own: The scratch buffers that no other job uses, with their leads. A drive that has a lead is a ring buffer.
        strips: Into how many each group's cells are cut.
        prologue: Keep only what a link with a spread does with the steps before a chunk. A forward pass fills its
            ring buffers from them, and a backward pass adds their share of the weight's gradient.
    """

    def __init__(
        self,
        work: Pass,
        stages: tuple[Stage, ...],
        routines: Mapping[LinkOperation, Routine | None],
        cell_bits: Mapping[Buffer, int],
        own: Mapping[Buffer, int],
        strips: int = 1,
        *,
        prologue: bool = False,
    ) -> None:
        self._work, self._routines, self._cell_bits, self.own, self.strips = work, routines, cell_bits, own, strips
        self.buffers: dict[Buffer, int] = {}
        """The place of each in the job's table of buffers."""
        self.weight_routines: dict[Buffer, Routine] = {}
        """The routine that reads each packed weight."""
        self._views: list[list[ViewRecord]] = [[] for _ in range(strips)]
        self._operations: list[list[Operation]] = [[] for _ in range(strips)]
        self._phases: list[Phase] = []
        self._products: list[tuple[Routine, int, int]] = []
        self._longest_window = min(work.shortest_delay or _FEWEST_ROWS, _FEWEST_ROWS) if strips > 1 else _MOST_ROWS
        self._meets = False
        """Whether the phase that is being written must wait for the other strips."""
        self._planes: dict[object, int] = {}
        hoisted = {product.target for stage in stages for product in stage.before}
        self._one_step = {b for b in own if b.holds in (Holds.DRIVE, Holds.D_SIGNAL) and b not in hoisted}
        """The drives and signals' gradients that are read as soon as they are written."""
        if prologue:
            self._prologue(stages)
        else:
            self._stages(stages)
        self.views = np.array(self._views, records.VIEW)
        self.operations = np.array(self._operations, records.OPERATION)
        self.phases = np.array(self._phases, records.PHASE)
        self._layouts: dict[tuple[int, int, int, Limits], Layout] = {}

    def _stages(self, stages: tuple[Stage, ...]) -> None:
        self._planes = {update.group: len(update.rule.carry) for stage in stages for update in stage.updates}
        self._copy_carries(Holds.CARRY, CpuHolds.TILE_CARRY, When.FIRST)
        for stage in stages:
            for product in stage.before:
                self._product(product)
            self._end_phase(When.EACH_BLOCK)
            for update in stage.updates:
                for product in update.products:
                    self._product(product)
                self._update(update)
                for change in update.weight_updates:
                    self._weight_update(change)
                if self.strips > 1:  # a window is within the shortest delay, so each group can run through it alone
                    self._end_phase(When.EACH_STEP)
            self._end_phase(When.EACH_STEP)
            for gradient in stage.after:
                self._weight_gradient(gradient)
            self._end_phase(When.EACH_BLOCK)
        self._copy_carries(CpuHolds.TILE_CARRY, Holds.CARRY, When.LAST)

    def _prologue(self, stages: tuple[Stage, ...]) -> None:
        for operation in (operation for stage in stages for operation in stage.link_operations):
            if isinstance(operation, WeightGradient):
                if operation.link.kind.spread:
                    self._weight_gradient(operation)
            elif not self._work.backward and self.own.get(operation.target):
                self._product(operation)
        self._end_phase(When.EACH_STEP)

    def _end_phase(self, when: When) -> None:
        first = self._phases[-1].end if self._phases else 0
        if first < len(self._operations[0]):
            self._phases.append(Phase(first, len(self._operations[0]), when, self._meets))
        self._meets = False

    def _add(self, operation: Operation, views: tuple[View, ...], by_cell: int) -> None:
        """Adds an operation to each strip. Its first `by_cell` views start at the strip's first cell."""
        for strip, (first, end) in enumerate(pairwise(strip_edges(operation.cells, self.strips))):
            own = operation._replace(first_view=len(self._views[strip]), first_cell=first, cells=end - first)
            self._operations[strip].append(own)
            for i, view in enumerate(views):
                place = self.buffers.setdefault(view.buffer, len(self.buffers))
                offset = first * self._cell_bits.get(view.buffer, 32) // 8 if i < by_cell else 0
                self._views[strip].append(ViewRecord(place, view.shift, view.plane, offset))

    def _call(self, work: Work, operation: LinkOperation, views: tuple[View, View, View], add: bool) -> Routine:
        routine = self._routines[operation]
        assert routine is not None, "an operation without a routine is a segment of its own"
        cells, sources = (self._work.widths[view.buffer] for view in views[:2])
        self._products.append((routine, sources, cells))
        function = compiled(routine.function, 1).address
        structure = View(Buffer(CpuHolds.STRUCTURE, operation.name, self.strips))
        at = (operation.at,) if isinstance(operation, Product) and operation.at else ()
        record = Operation(Work.TRANSPOSE_AT if at else work, 0, function, sources, cells, add, steps_ahead(operation))
        self._add(record, (*views, structure, *at), 1)
        return routine

    def _fill(self, routine: Routine, target: View, source: View, cells: int, spread: int = 0) -> None:
        function = compiled(routine.function, 1).address
        self._add(
            Operation(Work.PRODUCT, 0, function, cells, cells, False, spread), (target, source, _ZEROS, _ZEROS), 1
        )

    def _copy_carries(self, source: StrEnum, target: StrEnum, when: When) -> None:
        for group, planes in self._planes.items():
            cells = padded(self._work.widths[Buffer(Holds.CARRY, group)])
            for i in range(planes):
                self._fill(COPY, View(Buffer(target, group), plane=i), View(Buffer(source, group), plane=i), cells)
        self._end_phase(when)

    def _product(self, product: Product) -> None:
        lead = 0 if self._work.backward else self.own.get(product.target, 0)
        if lead and not product.add:  # the ring buffer's oldest row has been read, and now becomes its newest
            self._fill(CLEAR, View(product.target, lead), _ZEROS, self._work.widths[product.target], lead)
        weight = Buffer(CpuHolds.TRANSPOSED_WEIGHT if self._work.backward else CpuHolds.WEIGHT, product.name)
        weight = Buffer(Holds.PLASTIC, product.name) if isinstance(product.link.kind, Plastic) else weight
        views = View(product.target), product.source, View(weight)
        self.weight_routines[weight] = self._call(Work.PRODUCT, product, views, product.add or lead > 0)
        self._meets |= product.source.buffer in self._work.emitted and product.link.delay < self._longest_window

    def _weight_gradient(self, gradient: WeightGradient) -> None:
        views = View(gradient.d_drive), gradient.source, View(Buffer(CpuHolds.GRADIENT_SUMS, gradient.name))
        self._call(Work.WEIGHT_GRADIENT, gradient, views, add=True)

    def _update(self, update: Update) -> None:
        rule, group = update.rule, update.group
        views = (
            *(View(Buffer(CpuHolds.TILE_CARRY, group), plane=i) for i in range(len(rule.carry))),
            *(view or _ZEROS for view in update.feeds),
            *(View(Buffer(Holds.TABLE, group), plane=i) for i in range(len(rule.rows))),
            *update.emits,
        )
        function = compile_update(update_source(update, self._cell_bits))
        cells = self._work.widths[Buffer(Holds.CARRY, group)]
        self._add(Operation(Work.UPDATE, 0, function.address, 0, cells, False), views, len(views))

    def _weight_update(self, update: WeightUpdate) -> None:
        """Each strip changes the connections to its own cells, which only it reads."""
        rule, widths = update.rule, self._work.widths
        views = (
            update.spikes,
            View(Buffer(Holds.PLASTIC, update.name)),
            View(Buffer(CpuHolds.STRUCTURE, update.name, self.strips)),
            *update.own,
            *update.other,
            *(View(update.table, plane=i) for i in range(len(rule.rows))),
        )
        routine, sources = weight_update(len(views)), widths[Buffer(Holds.SIGNAL, update.link.source)]
        cells = widths[Buffer(Holds.CARRY, update.link.target)]
        self._products.append((routine, sources, cells))
        record = Operation(
            Work.WEIGHT_UPDATE,
            first_view=0,
            function=compiled(routine.function, 1).address,
            sources=sources,
            cells=cells,
            add=False,
            rule=compile_update(update_source(Update(update.name, (), rule, (), ()), {})).address,
            on_source=update.on_source,
            own_signals=len(update.own),
            other_signals=len(update.other),
            constants=len(rule.rows),
        )
        self._add(record, views, 0)

    def layout(self, steps: int, batch: int, slices: int, limits: Limits) -> Layout:
        key = min(power_of_two(steps), _MOST_ROWS), batch, slices, limits
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(*key)
        return self._layouts[key]

    def _lay_out(self, longest: int, batch: int, slices: int, limits: Limits) -> Layout:
        share, widths = ceil_div(batch, slices), self._work.widths
        tile = batch if self.strips > 1 else ceil_div(share, ceil_div(share, limits.tile))
        row_bytes = sum(4 * odd_pitch(widths[buffer]) for buffer in self.own if buffer not in self._one_step) or 1
        rows = min(max(_BLOCK_BYTES // row_bytes, _FEWEST_ROWS), _MOST_ROWS, _MOST_BLOCK_BYTES // row_bytes)
        block = min(max(min(rows, limits.rows) // tile, 1), longest)
        window = min(block, self._longest_window)
        if self.strips > 1:
            block = max(min(block, _STRIP_BLOCK) // window, 1) * window
        needs = [routine.needs(block * tile, sources, cells) for routine, sources, cells in self._products]
        needed = Needed(*map(max, zip(Needed(rows=block * tile), *needs, strict=True)))

        size, private = workspace_bytes(block, self.views.shape[1], needed), {}
        for buffer in (buffer for buffer, lead in self.own.items() if not lead and buffer in self.buffers):
            pitch, ring = 4 * odd_pitch(widths[buffer]), 1 if buffer in self._one_step else block
            private[buffer] = BufferRecord(size, time_stride=tile * pitch, row_stride=pitch, ring=ring)
            size += ring * tile * pitch
        for group, planes in self._planes.items():
            pitch = 4 * padded(widths[Buffer(Holds.CARRY, group)])
            private[Buffer(CpuHolds.TILE_CARRY, group)] = BufferRecord(
                size, plane_stride=tile * pitch, row_stride=pitch
            )
            size += planes * tile * pitch
        size += _GAP
        private = {buffer: record._replace(thread_stride=size) for buffer, record in private.items()}
        return Layout(tile, block, window, needed, private, size)
