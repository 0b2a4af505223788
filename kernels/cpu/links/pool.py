"""Pooling on the CPU. A vector holds 16 neighbouring windows of one line, and takes their sources in turn."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cpu import image_tiles, simd
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.records import record_type
from snn.kernels.cpu.rows import clear_row, copy_floats
from snn.kernels.cpu.workspace import Needed, open_call
from snn.kernels.fused.padding import LANES
from snn.kernels.links import Pool2d


class _Geometry(NamedTuple):
    channels: int
    height: int
    width: int
    out_height: int
    out_width: int
    window_height: int
    window_width: int
    line_stride: int
    column_stride: int
    divisor: int
    """Of a sum, or 0 for the maximum."""


_GEOMETRY = record_type(_Geometry)


@inlined
def _load(address: int, stride: int) -> Any:
    if stride == 2:
        return image_tiles.load_evens(address)
    return simd.load(address) if stride == 1 else image_tiles.load_spaced(address, 4 * stride)


@inlined
def _maximum(g: Any, corner: int) -> tuple[Any, Any]:
    """That of the 16 windows from `corner` on, and how many sources into each it is. As in PyTorch, a NaN wins."""
    best, winner = simd.splat(-np.inf), simd.splat(0.0)
    for i in range(g.window_height):
        for k in range(i * g.width, i * g.width + g.window_width):
            x = _load(corner + 4 * k, g.column_stride)
            wins = simd.either(simd.lt(best, x), simd.invert(simd.eq(x, x)))
            best, winner = simd.where(wins, x, best), simd.where(wins, simd.splat(np.float32(k)), winner)
    return best, winner


@inlined
def _sum(g: Any, corner: int) -> Any:
    total = simd.splat(0.0)
    for i in range(g.window_height):
        for k in range(i * g.width, i * g.width + g.window_width):
            total = simd.add(total, _load(corner + 4 * k, g.column_stride))
    return simd.div(total, simd.splat(np.float32(g.divisor)))


@internal
def _pool(g: Any, x: int, element: int, out: int, room: int, winners: bool) -> None:
    """Writes each window's result to `out`, or its winner. It may write a vector past the end.

    A channel is first copied to the room as floats, because the last vector of a line reads past it.
    """
    plane = g.height * g.width
    for c in range(g.channels):
        copy_floats(room, x + c * plane * max(element, 1), plane, element)
        for y in range(g.out_height):
            for k in range(0, g.out_width, LANES):
                corner = room + 4 * (y * g.line_stride * g.width + k * g.column_stride)
                if g.divisor:
                    simd.store(out + 4 * k, _sum(g, corner))
                else:
                    best, winner = _maximum(g, corner)
                    simd.store(out + 4 * k, winner if winners else best)
            out += 4 * g.out_width


@inlined
def _after_cells(g: Any, room: int) -> int:
    """The room starts with a float for each cell."""
    return room + (g.channels * g.out_height * g.out_width // LANES + 2) * VECTOR


def _product(address: int) -> None:
    call, lists = open_call(address)
    g, room = carray(simd.pointer(call.structure), 1, _GEOMETRY)[0], lists.room
    for r in range(call.rows):
        _pool(g, lists.sources[r], call.element, room, _after_cells(g, room), np.bool_(False))
        for k in range(0, 4 * call.cells, VECTOR):
            drive, pooled = lists.targets[r] + k, simd.load(room + k)
            simd.store(drive, simd.add(pooled, simd.load(drive)) if call.add else pooled)


@inlined
def _add(address: int, x: Any) -> None:
    simd.write_float(address, simd.read_float(address) + x)


def _transpose(address: int) -> None:
    call, lists = open_call(address)
    g, room = carray(simd.pointer(call.structure), 1, _GEOMETRY)[0], lists.room
    width, out_width, step, divisor = g.width, g.out_width, 4 * g.column_stride, g.divisor
    for r in range(call.rows):
        d_x, d_line, winners = lists.targets[r], lists.sources[r], room
        if not divisor:
            _pool(g, lists.spare[r], call.at_element, winners, _after_cells(g, room), np.bool_(True))
        elif divisor > 1:
            for k in range(0, 4 * call.sources, VECTOR):
                simd.store(room + k, simd.div(simd.load(d_line + k), simd.splat(np.float32(divisor))))
            d_line = room
        if not call.add:
            clear_row(d_x, call.cells)
        for c in range(g.channels):
            for y in range(g.out_height):
                line = d_x + 4 * (c * g.height + y * g.line_stride) * width
                for i in range(g.window_height if divisor else 0):
                    for k in range(i * width, i * width + g.window_width):
                        for j in range(out_width):
                            _add(line + j * step + 4 * k, simd.read_float(d_line + 4 * j))
                for j in range(0 if divisor else out_width):
                    winner = np.int64(simd.read_float(winners + 4 * j))
                    _add(line + j * step + 4 * winner, simd.read_float(d_line + 4 * j))
                d_line, winners = d_line + 4 * out_width, winners + 4 * out_width


class CpuPool2d(CpuLink):
    by_image = True

    def __init__(self, kind: Pool2d, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        geometry = _Geometry(*kind.shape, *kind.out_shape[1:], *kind.size, *kind.stride, kind.divisor * kind.linear)
        self._structure = torch.from_numpy(np.array(geometry, np.int64))
        needed = Needed(room_bytes=4 * (cells + geometry.height * geometry.width) + (kind.stride[1] + 4) * VECTOR)
        self._product = Routine(f"the {kind.operation} of each window", _product, lambda *_: needed)
        where = "all of its sources" if kind.linear else "its first maximum"
        self._transpose = Routine(f"each window's gradient goes to {where}", _transpose, lambda *_: needed)

    def product(self) -> Routine:
        return self._product

    def transpose(self, rows: int) -> Routine:
        return self._transpose

    def structure(self, strips: int, weight: None) -> Tensor:
        return self._structure
