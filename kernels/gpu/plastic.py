"""Plastic links on the GPU: launches for one step, which visit only the connections of the cells that fired.

Spikes are delivered as `push.py` does it, in fixed point, so that the order of the atomic adds changes no bit. But the
weights change, so no bound on the sums is known beforehand. A first launch therefore finds one for each cell that
is reached, a second adds, and a third turns the sums into floats. A rule is one more launch, after the group's update.
"""

from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.cache import generated_module
from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.padding import LANES, ceil_div, padded
from snn.kernels.fused.passes import Buffer, Holds, Product, View, WeightUpdate
from snn.kernels.gpu.launch import Kernel
from snn.kernels.gpu.push import unit
from snn.kernels.gpu.table import Launch, Table, address, span
from snn.kernels.links.plastic import Plastic
from snn.kernels.links.sparse import Sparse
from snn.kernels.tracing.expression import spell

_CELLS = 128  # one program looks through so many cells for spikes

# A program takes some cells of one sample, as they were `delay` steps ago, and runs a body on the connections of each
# that fired. `PlasticLink._each_spike` writes its record in the table: a view of the spikes (fields 0 to 2), the
# `_Lists` (3 to 6), and the weights with their stride (7 and 8). `extra` points to the body's own fields, which follow.
_EACH_SPIKE = """import triton
import triton.language as tl

from snn.kernels.gpu import functions
from snn.kernels.gpu.push import scale
from snn.kernels.gpu.table import address, span


@triton.jit
def row(view, t, sample, ELEMENT: tl.constexpr):
    return address(view, ELEMENT) + t.to(tl.int64) * tl.load(view + 1) + sample * tl.load(view + 2)


@triton.jit
def each_spike(table, begin, batch, place, cells, blocks):
    t, end, _ = span(table, begin, 1)
    record, extra = table + place, table + place + 9
    delay, sample = tl.program_id(0) // blocks // batch, tl.program_id(0) // blocks % batch
    cell = tl.program_id(0) % blocks * {cells} + tl.arange(0, {cells})
    spikes = row(record, t - delay, sample, tl.{element})
    waiting = tl.where(tl.load(spikes + cell, (cell < cells) & (t < end), 0).to(tl.float32) != 0, cell, -1)
    picked = tl.max(waiting, 0)
    starts = address(record + 3, tl.int64) + delay.to(tl.int64) * cells
    weights = address(record + 7, tl.float32) + sample * tl.load(record + 8)
    while picked >= 0:
        count = {count}
        start, stop = tl.load(starts + picked), tl.load(starts + picked + 1)
        for along in range(0, stop - start, 128):
            k = start + along + tl.arange(0, 128)[None, :]
            inside = k < stop
            weight = weights + tl.load(address(record + 4, tl.int64) + k, inside, 0)
            other = tl.load(address(record + 5, tl.int32) + k, inside, 0)
{body}
        picked = tl.max(tl.where(waiting < picked, waiting, -1), 0)
"""
# The fields of these bodies are the bounds, the sums, the stride of both from sample to sample, and the largest fan-in.
_TERM = (
    "term = tl.load(weight, inside, 0) * count",
    "at = sample * tl.load(extra + 2) + other",
)
_FIND_BOUNDS = (
    *_TERM,
    "bound = tl.abs(term) * tl.load(extra + 3).to(tl.float32)",
    "tl.atomic_max(address(extra, tl.int32) + at, bound.to(tl.int32, bitcast=True), inside, 'relaxed')",
)
_ADD_TERMS = (
    *_TERM,
    "whole = (term * scale(address(extra, tl.float32) + at)).to(tl.int64)",
    "tl.atomic_add(address(extra + 1, tl.int64) + at, whole, inside, 'relaxed')",
)


@cache
def _kernel(body: tuple[str, ...], spikes: torch.dtype) -> Kernel:
    count = "tl.full((1, 1), 1.0, tl.float32)" if spikes == torch.bool else "tl.load(spikes + picked).to(tl.float32)"
    element = "uint8" if spikes == torch.bool else str(spikes).removeprefix("torch.")
    lines = "\n".join(" " * 12 + line for line in body)
    text = _EACH_SPIKE.format(cells=_CELLS, element=element, count=count, body=lines)
    return Kernel(generated_module(text).each_spike, {}, num_warps=4, num_stages=1)


def _rule_body(update: WeightUpdate) -> tuple[str, ...]:
    """Its fields are the address of the rule's table, then a view of each signal."""
    rule, delayed = update.rule, not update.on_source and update.link.kind.spread
    when = "t - tl.load(address(record + 6, tl.int32) + k, inside, 0)" if delayed else "t"
    values = ["count"]
    for i in range(len(update.own) + len(update.other)):
        view = f"extra + {1 + 3 * i}"
        if i < len(update.own):
            values.append(f"tl.load(row({view}, t - delay, sample, tl.float32) + picked)")
        else:
            values.append(f"tl.load(row({view}, {when}, sample, tl.float32) + other, inside, 0)")
    values += [f"tl.load(address(extra, tl.float32) + {i * LANES})" for i in range(len(rule.rows))]
    known = {x: f"tl.zeros((1, 1), tl.float32) + {v}" for x, v in zip((*rule.feeds, *rule.rows), values, strict=True)}
    lines, names = spell(rule.next_carry, known | {rule.carry[0]: "tl.load(weight, inside, 0)"}, "triton")
    return (*lines, f"tl.store(weight, tl.broadcast_to({names[rule.next_carry[0]]}, (1, 128)), inside)")


@triton.jit
def _take_sums(table: tl.tensor, begin: tl.tensor, size: tl.tensor, place: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Writes the step's drive, and empties the bounds and the sums for the next."""
    t, end, _ = span(table, begin, 1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < size) & (t < end)
    bounds, sums = address(table + place, tl.float32), address(table + place + 1, tl.int64) + at
    drive = tl.load(sums, inside, 0).to(tl.float32) * unit(bounds + tl.minimum(at, size - 1))
    tl.store(address(table + place + 2, tl.float32) + t.to(tl.int64) * size + at, drive, inside)
    tl.debug_barrier()  # another thread of this program may still be reading what this one empties
    tl.store(bounds + at, 0, inside)
    tl.store(sums, 0, inside)


_TAKE_SUMS = Kernel(_take_sums, {"BLOCK": 512}, num_warps=4)


class _Lists(NamedTuple):
    """The connections, sorted by the cell that fires. Each has its place in the weights, and its other cell."""

    starts: Tensor
    order: Tensor
    others: Tensor
    delays: Tensor | int


_lists: WeakKeyDictionary[Sparse, dict[torch.device, tuple[_Lists, _Lists, int]]] = WeakKeyDictionary()
"""By arrival and by target, with the largest fan-in."""


def _lists_of(kind: Plastic, device: torch.device) -> tuple[_Lists, _Lists, int]:
    connections, known = kind.connections, _lists.setdefault(kind.connections, {})
    if device not in known:
        (starts, order), (target_starts, by_target) = (
            kind.by_arrival([0, connections.cells]),
            kind.connections.by_target(),
        )

        def copy(x: np.ndarray, dtype: type = np.int32) -> Tensor:
            return torch.tensor(x.astype(dtype, copy=False), device=device)

        delays = 0 if connections.delays is None else copy(connections.delays[by_target])
        sources = copy(kind.connections.source_of_each()[by_target])
        lists = (
            _Lists(copy(starts, np.int64), copy(order, np.int64), copy(connections.targets[order]), 0),
            _Lists(copy(target_starts, np.int64), copy(by_target, np.int64), sources, delays),
            int(np.diff(target_starts).max()),
        )
        known.setdefault(device, lists)  # another thread may have been first, and a graph may hold its addresses
    return known[device]


class PlasticLink:
    """Makes the launches of one link. It owns their working memory, so it must outlive them."""

    def __init__(self, kind: Plastic, batch: int, device: torch.device) -> None:
        self.kind, self.batch = kind, batch
        self.arrivals, self.by_target, self.fan_in = _lists_of(kind, device)
        self.bounds = torch.zeros(batch, padded(kind.connections.cells), dtype=torch.float32, device=device)
        self.sums = torch.zeros_like(self.bounds, dtype=torch.int64)

    def product(self, table: Table, product: Product, buffers: Buffers) -> list[Launch]:
        fields: list[int | Tensor] = [self.bounds, self.sums, self.sums.stride(0), self.fan_in]
        launches = [
            self._each_spike(table, body, fields, product.name, product.source, True, buffers)
            for body in (_FIND_BOUNDS, _ADD_TERMS)
        ]
        size, place = self.sums.numel(), table.add([self.bounds, self.sums, buffers[product.target]])
        return [*launches, Launch(_TAKE_SUMS, ceil_div(size, _TAKE_SUMS.constants["BLOCK"]), (size, place))]

    def weight_update(self, table: Table, update: WeightUpdate, buffers: Buffers) -> Launch:
        fields = [buffers[update.table], *(x for view in (*update.own, *update.other) for x in _view(view, buffers))]
        return self._each_spike(
            table, _rule_body(update), fields, update.name, update.spikes, update.on_source, buffers
        )

    def _each_spike(
        self,
        table: Table,
        body: tuple[str, ...],
        fields: list[int | Tensor],
        link: object,
        spikes: View,
        on_source: bool,
        buffers: Buffers,
    ) -> Launch:
        connections, weights = self.kind.connections, buffers[Buffer(Holds.PLASTIC, link)]
        lists, cells = (self.arrivals, connections.sources) if on_source else (self.by_target, connections.cells)
        place = table.add([*_view(spikes, buffers), *lists, weights, weights.stride(0), *fields])
        blocks, delays = ceil_div(cells, _CELLS), connections.spread + 1 if on_source else 1
        kernel = _kernel(body, buffers[spikes.buffer].dtype)
        return Launch(kernel, delays * self.batch * blocks, (self.batch, place, cells, blocks))


def _view(view: View, buffers: Buffers) -> list[int | Tensor]:
    """The address of a view's first row, and its strides along time and the batch."""
    rows = buffers[view.buffer]
    return [rows.data_ptr() + view.shift * rows.stride(0) * rows.itemsize, *rows.stride()[:2]]
