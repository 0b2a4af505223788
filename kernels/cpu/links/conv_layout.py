"""Where the CPU's convolution keeps each pixel and each weight, as tables of offsets in bytes.

Stride, padding and dilation exist only in these tables. They describe one group of channels, since the routines take
the groups in turn. A *tap* is one (source channel, kernel line, kernel column), and its weights are a row of channels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from snn.kernels.cpu.image_tiles import MOST_VECTORS
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.memory import odd_pitch
from snn.kernels.cpu.records import record_type
from snn.kernels.fused.padding import LANES, ceil_div, padded
from snn.kernels.links import Conv2d

SPAN = 64
"""Events are listed for so many columns of a line at a time, which are the bits of a word."""
_L1_BYTES, _L2_BYTES = 32 << 10, 512 << 10
_LONG_ROW = 128  # channels. Longer rows get an odd pitch, or a strip of their columns would use few of the cache's sets
# The times to find an event, to start one of its runs, and to add one vector of a run. A GEMM's vector takes 1.
_FINDING, _RUN, _RUN_VECTOR = 16, 4, 2.5


class Geometry(NamedTuple):
    """What the routines read as their structure. The fields from `windows` on are the addresses of tables."""

    groups: int
    source_channels: int
    height: int
    width: int
    top: int
    left: int
    """This and `top` are the padding."""
    padded_height: int
    padded_width: int
    plane: int
    """The bytes of one channel of the padded source."""
    channels: int
    out_height: int
    out_width: int
    taps: int
    pitch: int
    """The bytes of a row of channels: a pixel of the drive, or a tap's weights."""
    channel_weights: int
    """The bytes of the weights of one source channel."""
    margin: int
    """The bytes before and after each line of a drive, for what events add past its edges."""
    phases: int
    """The stride along a line. Columns that are a multiple of it apart reach the drive through the same taps."""
    drive_step: int
    kernel_step: int
    """From one line of the drive that a source line reaches to the next, and between their lines of the kernel."""
    lines_at_once: int
    """An event adds to all of its lines before the next does, so that it seldom waits for the last one's sums. If
    those lines would not stay in the L1 cache, all events add to one line first."""
    by_channel: bool
    """Whether the weight's gradient takes events channel by channel. Each then sweeps a drive that is in the cache."""
    most_events: int
    """An image with more is multiplied as a GEMM."""
    columns: int
    """The vectors in a row of the transpose's weight."""
    drive_bytes: int
    source_bytes: int
    """The room has a drive, then so many bytes for a source or its gradient, then as many as a group's sources need."""

    windows: int
    """By pixel of the drive: where its window starts in the padded source."""
    tap_places: int
    """By tap: where it is in a window."""
    rows: int
    """Multiples of `pitch`."""
    vectors: int
    """Multiples of a vector."""
    floats: int
    """Multiples of a float."""

    mirrored: int
    """By pixel: where it is in a drive with margins. Lines run right to left, so an event adds its taps in order."""
    lines: int
    """Triples, by source line: how many lines of that drive it reaches, where the first is, and its kernel line."""
    event_places: int
    """By source column: where in such a line its runs are measured from."""
    masks: int
    """By span and phase: the span's columns of that phase, as bits."""
    run_ends: int
    """By phase, after a zero: where its runs end."""
    runs: int
    """Triples: a number of vectors, their offset in the drive's line, and that in the weights of a kernel line."""

    turns: int
    """The pixels of the drive in the order that the transpose takes them, as multiples of `pitch`."""
    turn_windows: int
    """Where the window of each starts in the source's gradient, which is padded and channels-last."""
    column_places: int
    """By vector of the transpose's weight: where it is in such a window."""
    source_places: int
    """By pixel of the source: where it is in that gradient."""


GEOMETRY = record_type(Geometry)


def _grid(*axes: tuple[int, int]) -> np.ndarray:
    """The offsets of a grid, from the length and the stride of each axis."""
    offsets = np.zeros(1, np.int64)
    for length, stride in axes:
        offsets = (offsets[:, None] + stride * np.arange(length)).ravel()
    return offsets


class ConvLayout:
    """`structure` holds a `Geometry`, then its tables."""

    def __init__(self, kind: Conv2d) -> None:
        self.kind, self.source_channels, self.channels = (
            kind,
            kind.shape[0] // kind.groups,
            kind.channels // kind.groups,
        )
        self.pitch = 4 * (odd_pitch if self.channels > _LONG_ROW else padded)(self.channels)
        self.taps = self.source_channels * kind.kernel_size[0] * kind.kernel_size[1]
        self._padded = kind.shape[1] + 2 * kind.padding[0], kind.shape[2] + 2 * kind.padding[1]
        self._plane = 4 * self._padded[0] * self._padded[1]
        if any(kind.padding):
            self._plane = 4 * odd_pitch(self._plane // 4)
        self.run_floats = self.source_channels * (kind.kernel_size[1] if kind.dilation[1] == 1 else 1)
        """How many taps lie side by side in a channels-last window."""

        fields = self._sizes() | self._gemm_fields() | self._event_fields() | self._transpose_fields()
        # Pixels are read 16 at a time, so every table ends in repeats of its last entry.
        tables = {k: np.append(x, [x[-1]] * LANES) for k, x in fields.items() if isinstance(x, np.ndarray)}
        self.structure = np.concatenate([np.zeros(len(Geometry._fields), np.int64), *tables.values()])
        address = self.structure.ctypes.data + GEOMETRY.itemsize
        for name, table in tables.items():
            fields[name], address = address, address + table.nbytes
        self.geometry = Geometry(**fields)
        self.structure[: len(Geometry._fields)] = self.geometry
        sources = max(
            4 * math.prod(kind.shape) // kind.groups, max(self.source_channels, kind.shape[1]) * (20 * SPAN + 24)
        )
        self.room_bytes = self.geometry.drive_bytes + self.geometry.source_bytes + sources + 2 * VECTOR

    def _sizes(self) -> dict[str, Any]:
        kind = self.kind
        names = "height", "width", "top", "left", "padded_height", "padded_width", "out_height", "out_width"
        return dict(zip(names, (*kind.shape[1:], *kind.padding, *self._padded, *kind.out_shape[1:]), strict=True)) | {
            "groups": kind.groups,
            "source_channels": self.source_channels,
            "channels": self.channels,
            "plane": self._plane,
            "taps": self.taps,
            "pitch": self.pitch,
            "channel_weights": self.taps // self.source_channels * self.pitch,
            "source_bytes": (self.source_channels * self._plane // VECTOR + 2) * VECTOR,
        }

    def _windows(self, pixel: int) -> np.ndarray:
        (_, height, width), stride = self.kind.out_shape, self.kind.stride
        return _grid((height, stride[0] * self._padded[1] * pixel), (width, stride[1] * pixel))

    def _window(self, pixel: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The axes of a window, for `_grid`."""
        (height, width), dilation = self.kind.kernel_size, self.kind.dilation
        return (height, dilation[0] * self._padded[1] * pixel), (width, dilation[1] * pixel)

    def _gemm_fields(self) -> dict[str, Any]:
        windows = self._windows(4)
        return {
            "windows": windows,
            "tap_places": _grid((self.source_channels, self._plane), *self._window(4)),
            "rows": _grid((max(len(windows), self.taps), self.pitch)),
            "vectors": _grid((self.pitch // VECTOR, VECTOR)),
            "floats": _grid((self.channels, 4)),
        }

    def _event_fields(self) -> dict[str, Any]:
        kind, pitch, vectors = self.kind, self.pitch, ceil_div(self.channels, LANES)
        (_, height, width), (_, out_height, out_width), phases = kind.shape, kind.out_shape, kind.stride[1]
        # Column x meets kernel column k in the drive's column (x + padding - k * dilation) / stride, if that is whole.
        reach, phase_of = np.divmod(np.arange(width) + kind.padding[1], phases)
        back, tap_phases = np.divmod(np.arange(kind.kernel_size[1]) * kind.dilation[1], phases)
        margin = int(max(back[-1] - reach[0], reach[-1] - out_width + 1, 0)) * pitch
        line = margin + out_width * pitch
        runs, ends = list[list[int]](), [0]
        for phase in range(phases):
            for k, v in np.ndindex(len(back), vectors):
                if tap_phases[k] == phase:
                    start = [int(back[k]) * pitch + v * VECTOR, k * pitch + v * VECTOR]
                    length, *before = runs[-1] if len(runs) > ends[-1] else [MOST_VECTORS]
                    if length < MOST_VECTORS and [at + length * VECTOR for at in before] == start:
                        runs[-1][0] += 1
                    else:
                        runs.append([1, *start])
            ends.append(len(runs))
        offsets = _grid((height, 1), (kind.kernel_size[0], -kind.dilation[0])) + kind.padding[0]
        lines, between = np.divmod(offsets, kind.stride[0])
        reached = (between == 0) & (lines >= 0) & (lines < out_height)
        reached, lines = reached.reshape(height, -1), lines.reshape(height, -1)
        first, kernel_line = reached.argmax(1), kind.kernel_size[1] * pitch
        common = math.gcd(kind.stride[0], kind.dilation[0])
        fits = kind.kernel_size[0] * min(line, SPAN * pitch) <= _L1_BYTES
        spans = np.pad(phase_of, (0, -width % SPAN), constant_values=-1).reshape(-1, 1, SPAN)
        each_line = (_RUN * len(runs) + _RUN_VECTOR * vectors * len(back)) / phases
        each_event = _FINDING + each_line * reached.sum() / height
        return {
            "margin": margin,
            "phases": phases,
            "by_channel": kind.stride[0] == 1 and out_height * line <= _L2_BYTES,
            "most_events": int(out_height * out_width * self.taps * vectors / each_event),
            "drive_bytes": out_height * line + margin,
            "mirrored": margin + (out_width - 1) * pitch + _grid((out_height, line), (out_width, -pitch)),
            "lines": np.column_stack(
                [reached.sum(1), margin + lines[range(height), first] * line, first * kernel_line]
            ).ravel(),
            "drive_step": -kind.dilation[0] // common * line,
            "kernel_step": kind.stride[0] // common * kernel_line,
            "lines_at_once": kind.kernel_size[0] if fits else 1,
            "event_places": (out_width - 1 - reach) * pitch,
            "masks": np.packbits(spans == np.arange(phases)[:, None], bitorder="little").view(np.int64),
            "run_ends": np.array(ends),
            "runs": np.ravel(runs),
        }

    def _transpose_fields(self) -> dict[str, Any]:
        kind, pixel = self.kind, 4 * self.source_channels
        lines, (columns, step) = self._window(pixel)
        runs = columns * self.source_channels // self.run_floats
        places = _grid(lines, (runs, step), (ceil_div(self.run_floats, LANES), VECTOR))
        y, x = np.divmod(np.arange(kind.out_shape[1] * kind.out_shape[2]), kind.out_shape[2])
        # A load that overlaps part of a recent store waits for it, so unaligned windows are taken down the columns.
        order = np.lexsort((y, x, y // LANES) if pixel % VECTOR else (x, y))
        line = self._padded[1] * pixel
        corner = kind.padding[0] * line + kind.padding[1] * pixel
        return {
            "columns": len(places),
            "turns": order * self.pitch,
            "turn_windows": self._windows(pixel)[order],
            "column_places": places,
            "source_places": corner + _grid((kind.shape[1], line), (kind.shape[2], pixel)),
        }
