"""Turns stages into the machine's records, and works out the memory that they need for a batch size."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from snn.kernels.cpu import records
from snn.kernels.cpu.emit import compile_update, update_source
from snn.kernels.cpu.links.base import Routine
from snn.kernels.cpu.links.identity import COPY
from snn.kernels.cpu.memory import odd_pitch
from snn.kernels.cpu.records import BufferRecord, Operation, Phase, ViewRecord, When, Work
from snn.kernels.cpu.threads import compiled
from snn.kernels.cpu.workspace import Needed, workspace_bytes
from snn.kernels.fused.padding import ceil_div, padded, power_of_two
from snn.kernels.fused.passes import Buffer, Holds, LinkOperation, Pass, Product, Stage, Update, View

_TILE = 36  # samples: enough to reuse each weight in a GEMM, few enough that their state stays in the L2 cache
# A block has steps x samples rows. Fewer revisit the weights more often; more push the drives out of the cache.
_FEWEST_ROWS, _MOST_ROWS, _BLOCK_BYTES = 128, 512, 4 << 20

_GAP = 4096  # bytes between the memory of two threads, which is further than a prefetcher looks


class CpuHolds(StrEnum):
    """What the CPU engine's own buffers hold."""

    ZEROS = auto()
    TILE_CARRY = auto()
    """A copy of a group's carry for one tile of samples, in its thread's own memory."""
    WEIGHT = auto()
    """A link's weight, as its product reads it."""
    TRANSPOSED_WEIGHT = auto()
    GRADIENT_SUMS = auto()


_ZEROS = View(Buffer(CpuHolds.ZEROS, None))


@dataclass(frozen=True)
class Layout:
    """The sizes that depend on the run's shape."""

    tile: int
    block: int
    needed: Needed
    private: Mapping[Buffer, BufferRecord]
    """The buffers that each slice of the batch has to itself, with their offset in place of an address."""
    slice_bytes: int
    """A slice's workspace, then its private buffers."""


class Assembly:
    """The records of one job's stages. `own` holds the scratch buffers that no other job uses, with their leads."""

    def __init__(
        self,
        work: Pass,
        stages: tuple[Stage, ...],
        routines: Mapping[LinkOperation, Routine | None],
        own: Mapping[Buffer, int],
    ) -> None:
        self._widths, self._binary, self._backward, self._own = work.widths, work.binary, work.backward, own
        self.buffers: dict[Buffer, int] = {}
        """The place of each in the job's table of buffers."""
        self.weight_routines: dict[Buffer, Routine] = {}
        """The routine that reads each packed weight."""
        self._views: list[ViewRecord] = []
        self._operations: list[Operation] = []
        self._phases: list[Phase] = []
        self._products: list[tuple[Routine, int, int]] = []
        self._planes = {update.group: len(update.rule.carry) for stage in stages for update in stage.updates}
        self._copy_carries(Holds.CARRY, CpuHolds.TILE_CARRY, When.FIRST)
        for stage in stages:
            for product in stage.before:
                self._product(product, routines[product])
            self._end_phase(When.EACH_BLOCK)
            for update in stage.updates:
                for product in update.products:
                    self._product(product, routines[product])
                self._update(update)
            self._end_phase(When.EACH_STEP)
            for gradient in stage.after:
                views = View(gradient.d_drive), gradient.source, View(Buffer(CpuHolds.GRADIENT_SUMS, gradient.name))
                self._call(Work.WEIGHT_GRADIENT, routines[gradient], views, add=True)
            self._end_phase(When.EACH_BLOCK)
        self._copy_carries(CpuHolds.TILE_CARRY, Holds.CARRY, When.LAST)
        self.views = np.array(self._views, records.VIEW)
        self.operations = np.array(self._operations, records.OPERATION)
        self.phases = np.array(self._phases, records.PHASE)
        self._layouts: dict[tuple[int, int, int], Layout] = {}

    def _end_phase(self, when: When) -> None:
        first = self._phases[-1].end if self._phases else 0
        if first < len(self._operations):
            self._phases.append(Phase(first, len(self._operations), when))

    def _add(self, work: Work, views: tuple[View, ...], function: int, sources: int, cells: int, add: bool) -> None:
        self._operations.append(Operation(work, len(self._views), function, sources, cells, add))
        for view in views:
            place = self.buffers.setdefault(view.buffer, len(self.buffers))
            self._views.append(ViewRecord(place, view.shift, view.plane))

    def _call(self, work: Work, routine: Routine | None, views: tuple[View, View, View], add: bool) -> None:
        assert routine is not None, "an operation without a routine is a segment of its own"
        cells, sources = (self._widths[view.buffer] for view in views[:2])
        self._products.append((routine, sources, cells))
        self._add(work, views, compiled(routine.function, 1).address, sources, cells, add)

    def _copy_carries(self, source: StrEnum, target: StrEnum, when: When) -> None:
        for group, planes in self._planes.items():
            cells = padded(self._widths[Buffer(Holds.CARRY, group)])
            for i in range(planes):
                views = View(Buffer(target, group), plane=i), View(Buffer(source, group), plane=i), _ZEROS
                self._add(Work.PRODUCT, views, compiled(COPY.function, 1).address, cells, cells, False)
        self._end_phase(when)

    def _product(self, product: Product, routine: Routine | None) -> None:
        weight = Buffer(CpuHolds.TRANSPOSED_WEIGHT if self._backward else CpuHolds.WEIGHT, product.name)
        self._call(Work.PRODUCT, routine, (View(product.target), product.source, View(weight)), product.add)
        self.weight_routines[weight] = routine  # type: ignore[assignment]

    def _update(self, update: Update) -> None:
        rule, group = update.rule, update.group
        views = (
            *(View(Buffer(CpuHolds.TILE_CARRY, group), plane=i) for i in range(len(rule.carry))),
            *(view or _ZEROS for view in update.feeds),
            *(View(Buffer(Holds.TABLE, group), plane=i) for i in range(len(rule.rows))),
            *update.emits,
        )
        function = compile_update(update_source(update, self._binary))
        self._add(Work.UPDATE, views, function.address, 0, self._widths[Buffer(Holds.CARRY, group)], False)

    def layout(self, steps: int, batch: int, slices: int) -> Layout:
        key = min(power_of_two(steps), _MOST_ROWS), batch, slices
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(*key)
        return self._layouts[key]

    def _lay_out(self, longest: int, batch: int, slices: int) -> Layout:
        share = ceil_div(batch, slices)
        tile = ceil_div(share, ceil_div(share, _TILE))
        row_bytes = sum(4 * odd_pitch(self._widths[buffer]) for buffer in self._own)
        block = min(min(max(_BLOCK_BYTES // max(row_bytes, 1), _FEWEST_ROWS), _MOST_ROWS) // tile, longest)
        needs = [routine.needs(block * tile, sources, cells) for routine, sources, cells in self._products]
        needed = Needed(*map(max, zip(Needed(rows=block * tile), *needs, strict=True)))

        size, private = workspace_bytes(block, len(self.views), needed), {}
        for buffer in (buffer for buffer, lead in self._own.items() if not lead):
            pitch = 4 * odd_pitch(self._widths[buffer])
            private[buffer] = BufferRecord(size, time_stride=tile * pitch, row_stride=pitch, ring=block)
            size += block * tile * pitch
        for group, planes in self._planes.items():
            pitch = 4 * padded(self._widths[Buffer(Holds.CARRY, group)])
            private[Buffer(CpuHolds.TILE_CARRY, group)] = BufferRecord(
                size, plane_stride=tile * pitch, row_stride=pitch
            )
            size += planes * tile * pitch
        size += _GAP
        private = {buffer: record._replace(thread_stride=size) for buffer, record in private.items()}
        return Layout(tile, block, needed, private, size)
