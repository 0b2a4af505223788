"""Convolution on the CPU, an image at a time, so that it stays in the cache between the link and the cells.

The sums are made channels-last in the workspace, where a pixel's channels are vectors, and are then turned into the
planes of a row. An image with few events adds the kernel for each. One with many is a GEMM that reads its windows in
place. The choice depends on that image alone, so no result depends on the batch, the chunks or the threads.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cpu import image_tiles, memory, simd
from snn.kernels.cpu.image_tiles import TILE_ROWS, TILE_VECTORS, TO_PIXELS, TO_PLANES
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.links.conv_layout import GEOMETRY, SPAN, ConvLayout
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.records import BOOLEANS
from snn.kernels.cpu.rows import as_floats, clear_row, nonzero_bits, read_element
from snn.kernels.cpu.simd import read_word, write_word
from snn.kernels.cpu.workspace import Needed, open_call
from snn.kernels.fused.padding import LANES
from snn.kernels.links import Conv2d

_ROWS, _DEPTH = 96, 192  # of a block of a GEMM, whose strip of the right operand stays in the L1 cache


@internal
def _gemm(out: Any, a: Any, b: Any, sizes: Any, add: bool) -> None:
    """All of `image_tiles.gemm`. `out` and `a` are an address and two tables, and `b` is an address and a pitch."""
    rows, vectors, depth = sizes
    for top in range(0, rows, _ROWS):
        for k in range(0, depth, _DEPTH):
            terms, steps, adding = a[2] + 8 * k, min(_DEPTH, depth - k), np.int64(add or k > 0)
            for v in range(0, vectors, TILE_VECTORS):
                right = b[0] + k * b[1] + v * VECTOR
                for r in range(top, min(top + _ROWS, rows), TILE_ROWS):
                    place = out[0], out[1] + 8 * r, out[2] + 8 * v, rows - r
                    operands = a[0], a[1] + 8 * r, terms, steps, right, b[1], adding
                    image_tiles.gemm(min(vectors - v, TILE_VECTORS), place + operands)


@internal
def _turn(way: int, planes: int, channels: int, pixels: int, image: int, places: int) -> None:
    """All of `image_tiles.turn`."""
    for c in range(0, channels, LANES):
        for p in range(0, pixels, LANES):
            corner = planes + 4 * (c * pixels + p)
            image_tiles.turn(way, (corner, 4 * pixels, channels - c, pixels - p, image + 4 * c, places + 8 * p))


@internal
def _has_few_events(g: Any, x: int, element: int) -> bool:
    sources, events = g.source_channels * g.height * g.width, 0
    for k in range(0, sources, SPAN):
        events += simd.count_bits(nonzero_bits(x, k, sources, element))
    return events <= g.most_events


@internal
def _padded_source(g: Any, x: int, element: int, room: int) -> int:
    """The address of the source as planes of floats, with its padding."""
    image = room + g.drive_bytes
    x = as_floats(x, g.source_channels * g.height * g.width, element, image + g.source_bytes)
    if g.top == 0 and g.left == 0:
        return x
    for c in range(g.source_channels):
        clear_row(image + c * g.plane, g.plane // 4)
        for y in range(g.height):
            line = image + c * g.plane + 4 * ((y + g.top) * g.padded_width + g.left)
            for k in range(0, g.width, LANES):
                image_tiles.store_first(line + 4 * k, image_tiles.load_first(x + 4 * k, g.width - k), g.width - k)
            x += 4 * g.width
    return image


@inlined
def _event_lists(g: Any, room: int) -> tuple[int, int, int, int, int]:
    """The addresses of each event's place in the drive, its place in the weight and its value; then of where each
    span's events start, and of the spans that have any."""
    spans, places = max(g.source_channels, g.height), room + g.drive_bytes + g.source_bytes
    starts = places + 20 * SPAN * spans
    return places, places + 8 * SPAN * spans, places + 16 * SPAN * spans, starts, starts + 8 * spans + 8


@inlined
def _list_events(g: Any, x: int, element: int, spans: Any, left: int, phase: int, lists: Any) -> int:
    """Lists the events of one phase in spans that start at column `left`, and returns their number.

    `spans` are the first one's source, their number, and how far apart they are in the source and in the drive.
    As in `rows.find_events`, neither pass branches on a spike.
    """
    (places, weights, values, starts, words), (first, count, step, drive_step) = lists, spans
    sources, mask = g.source_channels * g.height * g.width, read_word(g.masks + 8 * (left // SPAN * g.phases + phase))
    place_table, channel_weights = g.event_places + 8 * left, g.channel_weights
    events, word = 0, words
    for span in range(count):
        k = first + span * step
        bits = mask & simd.high_bits(nonzero_bits(x, k, sources, element), k if sources < SPAN else 0)
        write_word(word, bits)
        write_word(word + 8, span)
        write_word(starts + 8 * span, events)
        word += 16 * (bits != 0)
        events += simd.count_bits(bits)
    write_word(starts + 8 * count, events)
    word, bits = words, read_word(words)
    for e in range(events):
        span, column, following = read_word(word + 8), simd.lowest_bit(bits), read_word(word + 16)
        write_word(places + 8 * e, read_word(place_table + 8 * column) + span * drive_step)
        write_word(weights + 8 * e, span * channel_weights)
        value = np.float32(1) if element == BOOLEANS else read_element(x, first + span * step + column, element)
        simd.write_float(values + 4 * e, value)
        bits &= bits - 1
        word += 16 * (bits == 0)
        bits = simd.or_else(bits, following)
    return events


@internal
def _add_events(g: Any, x: int, element: int, room: int, weight: int, to_weight: bool) -> None:
    """Each event adds its weights to the drive in the room; or that drive, which is a gradient, `to_weight`."""
    lists = _event_lists(g, room)
    places, weights, values = lists[:3]
    for y in range(g.height):
        lines, reached = g.lines + 24 * y, read_word(g.lines + 24 * y)
        for left in range(0, g.width if reached else 0, SPAN):
            for phase in range(g.phases):
                channels = y * g.width + left, g.source_channels, g.height * g.width, np.int64(0)
                events = _list_events(g, x, element, channels, left, phase, lists)
                first, end = read_word(g.run_ends + 8 * phase), read_word(g.run_ends + 8 * phase + 8)
                for k in range(0, reached if events else 0, g.lines_at_once):
                    line = room + read_word(lines + 8) + k * g.drive_step
                    kernel_line = weight + read_word(lines + 16) + k * g.kernel_step
                    for run in range(g.runs + 24 * first, g.runs + 24 * end, 24):
                        drive = line + read_word(run + 8), places, g.drive_step
                        taps = kernel_line + read_word(run + 16), weights, g.kernel_step
                        sides = taps + drive if to_weight else drive + taps
                        image_tiles.add_runs(read_word(run), (*sides, values, events, min(reached, g.lines_at_once)))


@internal
def _sum_by_channel(g: Any, x: int, element: int, room: int, sums: int) -> None:
    """As `_add_events` to the weight, for a stride of one line. A channel's events all add to the same weights."""
    lists, line = _event_lists(g, room), g.margin + g.out_width * g.pitch
    places, _, values, starts, _ = lists
    kernel_height, dilation = g.channel_weights // g.kernel_step, -g.drive_step // line
    for c in range(g.source_channels):
        for left in range(0, g.width, SPAN):
            for phase in range(g.phases):
                _list_events(
                    g, x, element, (c * g.height * g.width + left, g.height, g.width, line), left, phase, lists
                )
                first, end = read_word(g.run_ends + 8 * phase), read_word(g.run_ends + 8 * phase + 8)
                for k in range(kernel_height):
                    top = k * dilation - g.top  # the source line that this kernel line joins to the drive's first
                    begin = read_word(starts + 8 * min(max(top, 0), g.height))
                    stop = read_word(starts + 8 * min(max(top + g.out_height, 0), g.height))
                    drive, taps = room + g.margin - top * line, sums + c * g.channel_weights + k * g.kernel_step
                    for run in range(g.runs + 24 * first, g.runs + 24 * end if stop > begin else 0, 24):
                        sides = taps + read_word(run + 16), drive + read_word(run + 8)
                        image_tiles.sum_runs(read_word(run), (*sides, places, values, begin, stop))


@inlined
def _source_of(g: Any, row: int, group: int, element: int) -> int:
    return row + group * g.source_channels * g.height * g.width * max(element, 1)


def _product(address: int) -> None:
    call, lists = open_call(address)
    g, room, element = carray(simd.pointer(call.structure), 1, GEOMETRY)[0], lists.room, call.element
    pixels, vectors = g.out_height * g.out_width, (g.channels + LANES - 1) // LANES
    for r in range(call.rows):
        for group in range(g.groups):
            x, weight = _source_of(g, lists.sources[r], group, element), call.weight + group * call.weight_stride
            if _has_few_events(g, x, element):
                clear_row(room, g.drive_bytes // 4)
                _add_events(g, x, element, room, weight, np.bool_(False))
            else:
                windows = _padded_source(g, x, element, room), g.windows, g.tap_places
                _gemm(
                    (room, g.mirrored, g.vectors),
                    windows,
                    (weight, g.pitch),
                    (pixels, vectors, g.taps),
                    np.bool_(False),
                )
            drive = lists.targets[r] + 4 * group * g.channels * pixels
            _turn(TO_PLANES + call.add, drive, g.channels, pixels, room, g.mirrored)


def _transpose(address: int) -> None:
    """Each pixel's gradient times the weight is the gradient of its window, which is added where that window lies."""
    call, lists = open_call(address)
    g, room = carray(simd.pointer(call.structure), 1, GEOMETRY)[0], lists.room
    pixels, source_pixels, d_image = g.out_height * g.out_width, g.height * g.width, room + g.drive_bytes
    for r in range(call.rows):
        for group in range(g.groups):
            d_drive = lists.sources[r] + 4 * group * g.channels * pixels
            _turn(np.int64(TO_PIXELS), d_drive, g.channels, pixels, room, g.rows)
            clear_row(d_image, g.source_bytes // 4)
            weight = call.weight + group * call.weight_stride, call.weight_stride // g.channels
            windows, sizes = (d_image, g.turn_windows, g.column_places), (pixels, g.columns, g.channels)
            _gemm(windows, (room, g.turns, g.floats), weight, sizes, np.bool_(True))
            d_x = lists.targets[r] + 4 * group * g.source_channels * source_pixels
            _turn(TO_PLANES + call.add, d_x, g.source_channels, source_pixels, d_image, g.source_places)


def _weight_gradient(address: int) -> None:
    call, lists = open_call(address)
    g, room, element = carray(simd.pointer(call.structure), 1, GEOMETRY)[0], lists.room, call.element
    pixels, vectors = g.out_height * g.out_width, (g.channels + LANES - 1) // LANES
    if not call.add:
        clear_row(call.weight, g.groups * call.weight_stride // 4)
    for r in range(call.rows):
        for group in range(g.groups):
            x, sums = _source_of(g, lists.sources[r], group, element), call.weight + group * call.weight_stride
            d_drive, few = lists.targets[r] + 4 * group * g.channels * pixels, _has_few_events(g, x, element)
            _turn(np.int64(TO_PIXELS), d_drive, g.channels, pixels, room, g.mirrored if few else g.rows)
            if few:
                for margin in range(room, room + g.drive_bytes + 1, g.margin + g.out_width * g.pitch):
                    clear_row(margin, g.margin // 4)
                if g.by_channel:
                    _sum_by_channel(g, x, element, room, sums)
                else:
                    _add_events(g, x, element, room, sums, np.bool_(True))
            else:
                taps = _padded_source(g, x, element, room), g.tap_places, g.windows
                _gemm((sums, g.rows, g.vectors), taps, (room, g.pitch), (g.taps, vectors, pixels), np.bool_(True))


class CpuConv2d(CpuLink):
    by_image = True

    def __init__(self, kind: Conv2d, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        most = max(LANES * kind.groups // kind.channels, 1)
        self._joined = max(n for n in range(1, most + 1) if kind.groups % n == 0)
        """So many narrow groups, as in a depthwise convolution, fill a vector as one group, with zeros between."""
        sizes = kind.kernel_size, kind.stride, kind.padding, kind.dilation
        self._layout = ConvLayout(Conv2d(kind.shape, kind.channels, *sizes, kind.groups // self._joined))
        self._structure, needed = torch.from_numpy(self._layout.structure), Needed(room_bytes=self._layout.room_bytes)
        share = min(self._layout.geometry.most_events * self._layout.kind.groups / sources, 1)
        choice = f"for each event, or GEMM for an image that is over {share:.0%} active"
        self._product = Routine(f"the kernel {choice}", _product, lambda *_: needed)
        self._transpose = Routine("GEMM", _transpose, lambda *_: needed)
        self._gradient = Routine(f"a window of the gradient {choice}", _weight_gradient, lambda *_: needed)

    def product(self) -> Routine:
        return self._product

    def transpose(self, rows: int) -> Routine:
        return self._transpose

    def weight_gradient(self) -> Routine:
        return self._gradient

    def structure(self, strips: int, weight: Tensor) -> Tensor:
        return self._structure

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        layout, groups = self._layout, self._layout.kind.groups
        if self._joined > 1:
            given, weight = weight, weight.new_zeros(len(weight), layout.source_channels, *weight.shape[2:])
            (blocks := self._blocks(weight)).copy_(given.reshape(blocks.shape))
        if routine is self._product:  # (group, tap, channel)
            packed = memory.empty(groups, layout.taps, layout.pitch // 4).zero_()
            packed[..., : layout.channels] = weight.reshape(groups, layout.channels, -1).transpose(1, 2)
            return packed
        # (group, channel, the taps of a channels-last window), where each run of adjacent taps fills whole vectors
        floats, runs = LANES * layout.geometry.columns, layout.taps // layout.run_floats
        packed = memory.empty(groups, layout.channels, memory.odd_pitch(floats)).zero_()
        taps = weight.permute(0, 2, 3, 1).reshape(groups, layout.channels, runs, -1)
        packed[..., :floats].unflatten(2, (runs, -1))[..., : layout.run_floats] = taps
        return packed

    def gradient_sums(self, slices: int) -> Tensor:
        return memory.empty(slices, self._layout.kind.groups, self._layout.taps, self._layout.pitch // 4)

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        total = super().gradient(sums, weight)[..., : self._layout.channels]
        return self._blocks(total.transpose(1, 2).contiguous()).reshape(weight.shape)

    def _blocks(self, joined: Tensor) -> Tensor:
        """The diagonal blocks of a weight whose groups are joined, as a view in the order of the kind's weight."""
        shape = self._layout.kind.groups, self._joined, self._layout.channels // self._joined, self._joined, -1
        return joined.view(shape).diagonal(dim1=1, dim2=3).movedim(-1, 1)
