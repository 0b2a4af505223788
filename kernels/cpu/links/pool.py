"""Pooling on the CPU. A vector holds 16 neighbouring windows of one line, and takes their sources in turn."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cpu import image_tiles, simd
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.records import BOOLEANS, record_type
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
    channels_at_once: int


_COPIED = 4096  # floats at a time, which stay in the L1 cache
_GEOMETRY = record_type(_Geometry)


@inlined
def _load(address: int, stride: int) -> Any:
    if stride == 2:
        return image_tiles.load_evens(address)
    return simd.load(address) if stride == 1 else image_tiles.load_spaced(address, 4 * stride)


@inlined
def _is_usual(g: Any) -> bool:
    """Whether the windows are 2 x 2 and side by side, for which the loops are unrolled."""
    return g.window_height == g.window_width == g.line_stride == g.column_stride == 2


@inlined
def _pool_lines(g: Any, window: tuple[int, int, int], x: int, channels: int, out: int, winners: bool) -> None:
    """`window` is its height, its width and the stride along a line. As in PyTorch, a NaN wins a maximum."""
    width, out_width, divisor, line_stride = g.width, g.out_width, g.divisor, g.line_stride
    for c in range(channels):
        for y in range(g.out_height):
            for j in range(0, out_width, LANES):
                corner = x + 4 * ((c * g.height + y * line_stride) * width + j * window[2])
                total, best, winner = simd.splat(0.0), simd.splat(-np.inf), simd.splat(0.0)
                for i in range(window[0]):
                    for k in range(window[1]):
                        source = _load(corner + 4 * (i * width + k), window[2])
                        wins = simd.either(simd.lt(best, source), simd.invert(simd.eq(source, source)))
                        winner = simd.where(wins, simd.splat(np.float32(i * width + k)), winner)
                        total, best = simd.add(total, source), simd.where(wins, source, best)
                if divisor:
                    best = simd.div(total, simd.splat(np.float32(divisor)))
                simd.store(out + 4 * j, winner if winners else best)
            out += 4 * out_width


@inlined
def _usual_maximum_of_spikes(g: Any, x: int, channels: int, out: int, winners: bool) -> None:
    """As `_pool_lines`, from booleans where they are. It reads up to two vectors of them past the last channel."""
    width, out_width, zero, one = g.width, g.out_width, simd.splat(0.0), simd.splat(1.0)
    third, fourth = (simd.splat(np.float32(width)), simd.splat(np.float32(width + 1))) if winners else (one, one)
    first = zero if winners else one
    for c in range(channels):
        for y in range(g.out_height):
            for j in range(0, out_width, LANES):
                corner = x + (c * g.height + 2 * y) * width + 2 * j
                result = simd.where(image_tiles.even_spikes(corner + width + 1), fourth, zero)
                result = simd.where(image_tiles.even_spikes(corner + width), third, result)
                result = simd.where(image_tiles.even_spikes(corner + 1), one, result)
                simd.store(out + 4 * j, simd.where(image_tiles.even_spikes(corner), first, result))
            out += 4 * out_width


@internal
def _pool(g: Any, x: int, element: int, room: int, winners: bool) -> None:
    """Starts the room with each window's result, or with how many sources into the window its winner is.

    A few channels at a time are first copied to the room as floats, because the last vector of a line reads past it.
    """
    plane, copy, two = g.height * g.width, _after_cells(g, room), np.int64(2)
    done = 0
    if element == BOOLEANS and _is_usual(g) and not g.divisor:
        done = max(g.channels - (2 * LANES + plane - 1) // plane, 0)
        _usual_maximum_of_spikes(g, x, done, room, winners)
    for c in range(done, g.channels, g.channels_at_once):
        channels, out = min(g.channels_at_once, g.channels - c), room + 4 * c * g.out_height * g.out_width
        copy_floats(copy, x + c * plane * max(element, 1), channels * plane, element)
        if _is_usual(g):
            _pool_lines(g, (two, two, two), copy, channels, out, winners)
        else:
            _pool_lines(g, (g.window_height, g.window_width, g.column_stride), copy, channels, out, winners)


@inlined
def _after_cells(g: Any, room: int) -> int:
    """The room starts with a float for each cell."""
    return room + (g.channels * g.out_height * g.out_width // LANES + 2) * VECTOR


def _product(address: int) -> None:
    call, lists = open_call(address)
    g, room = carray(simd.pointer(call.structure), 1, _GEOMETRY)[0], lists.room
    for r in range(call.rows):
        _pool(g, lists.sources[r], call.element, room, np.bool_(False))
        for k in range(0, 4 * call.cells, VECTOR):
            drive, pooled = lists.targets[r] + k, simd.load(room + k)
            simd.store(drive, simd.add(pooled, simd.load(drive)) if call.add else pooled)


@inlined
def _add(address: int, x: Any) -> None:
    simd.write_float(address, simd.read_float(address) + x)


@internal
def _add_to_sources(g: Any, d_drive: int, winners: int, d_x: int) -> None:
    width, out_width, step, divisor = g.width, g.out_width, 4 * g.column_stride, g.divisor
    for c in range(g.channels):
        for y in range(g.out_height):
            line = d_x + 4 * (c * g.height + y * g.line_stride) * width
            for i in range(g.window_height if divisor else 0):
                for k in range(i * width, i * width + g.window_width):
                    for j in range(out_width):
                        _add(line + j * step + 4 * k, simd.read_float(d_drive + 4 * j))
            for j in range(0 if divisor else out_width):
                winner = np.int64(simd.read_float(winners + 4 * j))
                _add(line + j * step + 4 * winner, simd.read_float(d_drive + 4 * j))
            d_drive, winners = d_drive + 4 * out_width, winners + 4 * out_width


@internal
def _set_usual_sources(g: Any, d_drive: int, winners: int, d_x: int) -> None:
    """For 2 x 2 windows side by side, where each source has one window, and so needs no sum."""
    width, out_width, divisor, zero = g.width, g.out_width, g.divisor, simd.splat(0.0)
    for c in range(g.channels):
        for y in range(g.out_height):
            for j in range(0, out_width, LANES):
                d, winner = image_tiles.load_first(d_drive + 4 * j, out_width - j), simd.load(winners + 4 * j)
                for k in (0, width):
                    left = d if divisor else simd.where(simd.eq(winner, simd.splat(np.float32(k))), d, zero)
                    right = d if divisor else simd.where(simd.eq(winner, simd.splat(np.float32(k + 1))), d, zero)
                    corner = (c * g.height + 2 * y) * width + 2 * j
                    image_tiles.store_pairs(d_x + 4 * (corner + k), left, right, out_width - j)
            d_drive, winners = d_drive + 4 * out_width, winners + 4 * out_width


def _transpose(address: int) -> None:
    call, lists = open_call(address)
    g, room = carray(simd.pointer(call.structure), 1, _GEOMETRY)[0], lists.room
    sets = _is_usual(g) and not call.add
    for r in range(call.rows):
        d_x, d_drive = lists.targets[r], lists.sources[r]
        if not g.divisor:
            _pool(g, lists.spare[r], call.at_element, room, np.bool_(True))
        elif g.divisor > 1:
            for k in range(0, 4 * call.sources, VECTOR):
                simd.store(room + k, simd.div(simd.load(d_drive + k), simd.splat(np.float32(g.divisor))))
            d_drive = room
        if not call.add and not (sets and g.height % 2 == g.width % 2 == 0):
            clear_row(d_x, call.cells)
        if sets:
            _set_usual_sources(g, d_drive, room, d_x)
        else:
            _add_to_sources(g, d_drive, room, d_x)


class CpuPool2d(CpuLink):
    by_image = True

    def __init__(self, kind: Pool2d, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        plane = kind.shape[1] * kind.shape[2]
        sizes = *kind.shape, *kind.out_shape[1:], *kind.size, *kind.stride
        geometry = _Geometry(*sizes, divisor=kind.divisor * kind.linear, channels_at_once=max(_COPIED // plane, 1))
        self._structure = torch.from_numpy(np.array(geometry, np.int64))
        needed = Needed(room_bytes=4 * (cells + max(plane, _COPIED)) + (kind.stride[1] + 4) * VECTOR)
        self._product = Routine(f"the {kind.operation} of each window", _product, lambda *_: needed)
        where = "all of its sources" if kind.linear else "its first maximum"
        self._transpose = Routine(f"each window's gradient goes to {where}", _transpose, lambda *_: needed)

    def product(self) -> Routine:
        return self._product

    def transpose(self, rows: int) -> Routine:
        return self._transpose

    def structure(self, strips: int, weight: None) -> Tensor:
        return self._structure
