"""Turns a pass into the machine's tables, and works out the memory it needs for a batch size."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from snn.kernels.cpu import machine, operands
from snn.kernels.cpu.emit import compile_update, emit
from snn.kernels.cpu.transposes import TURNED_ROWS
from snn.kernels.padding import LANES, padded
from snn.kernels.schedule import Buffer, Pass, Port, Product, Update

_TILE = 36  # samples: enough to reuse each weight in a GEMM, few enough that their state stays in the L2 cache
# A block has steps x samples rows. Fewer revisit the weights more often; more push the drives out of the cache.
_FEWEST_ROWS, _MOST_ROWS, _BLOCK_BYTES = 128, 512, 4 << 20

_GAP = 4096  # bytes between the memory of two threads, which is further than a prefetcher looks

_ZERO = Buffer("zero", "")


def odd_pitch(cells: int) -> int:
    """Floats in a row that is an odd number of cache lines long, so that a strip of columns uses all cache sets."""
    return (-(-cells // LANES) | 1) * LANES


@dataclass(frozen=True)
class Layout:
    """The sizes that depend on the run's shape. Offsets are in bytes."""

    block: int
    fields: dict[str, int]
    """Its part of a job."""
    private: Mapping[Buffer, tuple[int, ...]]
    """The machine's row for each buffer in the arena, with an offset in place of the address."""
    arena: int


class Assembly:
    """`turned` holds the links whose backward products skip absent connections."""

    def __init__(self, work: Pass, turned: frozenset[str]) -> None:
        self.backward, self.widths, self.scratch, self.binary = work.backward, work.widths, work.scratch, work.binary
        self.links, self._turned = work.links, turned
        self.buffers: dict[Buffer, int] = {}
        self._ports: list[tuple[int, int, int]] = []
        self._operations: list[tuple[int, ...]] = []
        phases: list[tuple[int, int, int]] = []

        def end_phase(when: int) -> None:
            first = phases[-1][1] if phases else 0
            if first < len(self._operations):
                phases.append((first, len(self._operations), when))

        def move_carries(target: str, source: str) -> None:
            for group, planes in self._planes.items():
                cells = padded(self.widths[Buffer("carry", group)])
                for i in range(planes):
                    ports = Port(Buffer(target, group), plane=i), Port(Buffer(source, group), plane=i), Port(_ZERO)
                    self._add(operands.COPY, ports, 0, cells, cells, False)

        # A tile works on a copy of its carry, in its thread's own memory.
        self._planes = {u.group: len(u.rule.carry) for stage in work.stages for u in stage.updates}
        move_carries("working", "carry")
        end_phase(machine.ENTRY)
        for stage in work.stages:
            for product in stage.before:
                self._product(product)
            end_phase(machine.EACH_BLOCK)
            for update in stage.updates:
                for product in update.products:
                    self._product(product)
                self._update(update)
            end_phase(machine.EACH_STEP)
            for link, source, push in stage.after:
                ports = Port(push), source, Port(Buffer("gradient", link))
                self._add(operands.OUTER, ports, 0, self.widths[source.buffer], self.widths[push], True)
            end_phase(machine.EACH_BLOCK)
        move_carries("carry", "working")
        end_phase(machine.EXIT)
        self.ports = np.array(self._ports, machine.PORT)
        self.operations = np.array(self._operations, machine.OPERATION)
        self.phases = np.array(phases, machine.PHASE)
        self.fields = {
            "backward": work.backward,
            "ports": self.ports.ctypes.data,
            "port_count": len(self.ports),
            "operations": self.operations.ctypes.data,
            "phases": self.phases.ctypes.data,
            "phase_count": len(phases),
        }
        """Its part of a job."""
        self._layouts: dict[tuple[int, int, int], Layout] = {}

    def _add(self, code: int, ports: tuple[Port, ...], function: int, sources: int, cells: int, add: bool) -> None:
        self._operations.append((code, len(self._ports), function, sources, cells, add))
        self._ports += [(self.buffers.setdefault(p.buffer, len(self.buffers)), p.shift, p.plane) for p in ports]

    def _product(self, product: Product) -> None:
        target, source, link, add = product
        if link is None:
            code, matrix = operands.COPY, _ZERO
        elif link in self._turned:
            code, matrix = operands.TURNED, Buffer("turned", link)
        elif self.backward:
            code, matrix = operands.DENSE, Buffer("transposed", link)
        elif (connectivity := self.links[link].connectivity) and connectivity.sparse:
            code, matrix = operands.WIRED, Buffer("wiring", link)
        else:
            code, matrix = operands.SPARSE, Buffer("weight", link)
        self._add(code, (Port(target), source, Port(matrix)), 0, self.widths[source.buffer], self.widths[target], add)

    def _update(self, update: Update) -> None:
        rule, carry, table = update.rule, Buffer("carry", update.group), Buffer("table", update.group)
        function = compile_update(emit(rule, [port.buffer in self.binary for port in update.emits]))
        ports = (
            *(Port(Buffer("working", update.group), plane=i) for i in range(len(rule.carry))),
            *(port or Port(_ZERO) for port in update.feeds),
            *(Port(table, plane=i) for i in range(len(rule.rows))),
            *update.emits,
        )
        self._add(operands.UPDATE, ports, function.address, 0, self.widths[carry], False)

    def layout(self, steps: int, batch: int, threads: int) -> Layout:
        key = min(1 << (steps - 1).bit_length(), _MOST_ROWS), batch, threads
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(*key)
        return self._layouts[key]

    def _lay_out(self, longest: int, batch: int, threads: int) -> Layout:
        share = -(-batch // threads)
        tile = -(-share // -(-share // _TILE))
        row_bytes = sum(4 * odd_pitch(self.widths[buffer]) for buffer in self.scratch)
        block = min(max(_BLOCK_BYTES // max(row_bytes, 1), _FEWEST_ROWS), _MOST_ROWS) // tile
        block = min(block, longest)
        products = self.operations[~np.isin(self.operations["code"], (operands.UPDATE, operands.COPY))]
        sources, cells = (int(products[field].max(initial=1)) for field in ("sources", "cells"))
        # A turned product lists a row for each cell, and has a column for each source and each cell.
        rows = max(block * tile, sources + 1, cells)
        limits = (operands.most_events(block * tile, int(op["sources"]), int(op["cells"])) for op in products)
        events = max(limits, default=0) + 2 * sources + 64
        dense = 4 * (max(block * tile, 2 * TURNED_ROWS) + 1) * (odd_pitch(sources) + odd_pitch(cells))
        workspace = operands.workspace_bytes(block, len(self.ports), rows, events, dense)
        # A thread's part of the arena is its workspace, then its own buffers.
        size, places = workspace, {}
        for buffer in (buffer for buffer, lead in self.scratch.items() if not lead):
            pitch = 4 * odd_pitch(self.widths[buffer])
            places[buffer] = size, 0, tile * pitch, pitch, block
            size += block * tile * pitch
        for group, planes in self._planes.items():
            pitch = 4 * padded(self.widths[Buffer("carry", group)])
            places[Buffer("working", group)] = size, tile * pitch, 0, pitch, 0
            size += planes * tile * pitch
        size += _GAP
        private = {
            k: (at, 4, plane, time, pitch, 0, size, ring) for k, (at, plane, time, pitch, ring) in places.items()
        }
        fields = {"tile": tile, "block": block, "workspace_size": size, "rows": rows, "events": events}
        return Layout(block, fields, private, threads * size)
