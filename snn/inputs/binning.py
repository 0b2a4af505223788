"""Encoders for timestamped events. Events are binned and sorted once; a batch then costs only its own events."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch

from snn.errors import SnnError
from snn.inputs import checks
from snn.inputs.encoders import Encoder, Request
from snn.inputs.sample_events import SampleEvents, channel_bits
from snn.inputs.streams import Value
from snn.kernels.cache import jit

# A time may lie this many steps below the start of a bin and still mean that start. Subtracting a trial's start from
# the clock of a long session leaves errors far larger than the rounding of the small times that result.
_GRID_TOLERANCE = 1e-6

# A coarse float type needs more room than that at late times: this share of the time, by the type's size in bytes.
# float16 is so coarse that it gets its own rounding alone. The others also get that of the arithmetic behind them.
_ROUNDING = {2: 2.0**-11, 4: 2.0**-23, 8: 2.0**-50}


@jit
def _cells(
    sample: np.ndarray, time_ms: np.ndarray, channel: np.ndarray, dt_ms: float, rounding: float, steps: int, bits: int
) -> np.ndarray:
    """Each event's flat index in a (samples, steps, 2 ** bits) array, or -1 if it is past the end."""
    cells = np.empty(len(sample), np.int64)
    for i in range(len(sample)):
        position = time_ms[i] / dt_ms
        nearest = np.rint(position)
        step = nearest if nearest - position <= max(_GRID_TOLERANCE, rounding * position) else nearest - 1
        cells[i] = ((sample[i] * steps + np.int64(step)) << bits) + channel[i] if step < steps else -1
    return cells


@jit
def _repeats(cells: np.ndarray, starts: np.ndarray, samples: np.ndarray) -> tuple[int, int]:
    """How many events of `samples` share a cell with an earlier one, and the most events in any cell."""
    repeats, most, run = 0, 1, 1
    for sample in samples:
        run = 1
        for i in range(starts[sample] + 1, starts[sample + 1]):
            same = cells[i] == cells[i - 1]
            run = run * same + 1
            repeats, most = repeats + same, max(most, run)
    return repeats, most


def _times(what: str, times: np.ndarray, dt_ms: float) -> np.ndarray:
    if times.ndim != 1 or (times.size and times.dtype.kind != "f"):
        raise SnnError(f"{what} must be one-dimensional and floating point, got {times.dtype} of shape {times.shape}")
    times = times.astype(np.float64 if times.itemsize == 8 else np.float32, copy=False)
    if times.size and not (float(times.min()) / dt_ms >= -_GRID_TOLERANCE and times.max() < np.inf):
        raise SnnError(f"{what} must be finite and non-negative, got values from {times.min()} to {times.max()}")
    return times


class EventBin(Encoder):
    """Left-closed, right-open bins of one step. Events that share a bin and a channel become one spike."""

    takes = ("duration_ms",)
    merges = True

    @staticmethod
    def keys(feature_key: str) -> dict[str, str]:
        return {"sample": "event_sample", "time_ms": "event_time_ms", "channel": "event_channel"}

    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None:
        what, total, selected = request.what, request.sample_count, request.selected
        self.steps, self.width = request.steps(), request.width
        sample = checks.coordinates(f"event_sample of {what}", arrays["sample"], total)
        channel = checks.coordinates(f"event_channel of {what}", arrays["channel"], self.width)
        times = _times(f"event_time_ms of {what}", arrays["time_ms"], request.dt_ms)
        checks.equal_lengths(what, {"event_sample": sample, "event_time_ms": times, "event_channel": channel})
        checks.whole(f"samples * steps * channels of {what}", total * self.steps * self.width, 1, 2**61)

        rounding = _ROUNDING.get(arrays["time_ms"].itemsize, 0.0)
        bits = channel_bits(self.width)
        self.cells = _cells(sample, times, channel, float(request.dt_ms), rounding, self.steps, bits)
        cropped = np.bincount(sample[self.cells < 0], minlength=total)[selected]
        self.cells.sort()
        self.starts = np.searchsorted(self.cells, np.arange(total + 1) * (self.steps << bits))
        retained = np.diff(self.starts)[selected]
        if (emptied := selected[(cropped > 0) & (retained == 0)]).size:
            raise SnnError(
                f"sample {emptied[0]} of {what} would lose every event: its first is at "
                f"{times[sample == emptied[0]].min():g} ms, and the duration is {request.settings.duration_ms} ms. "
                "Is the time unit wrong? event_time_ms must be in milliseconds"
            )
        collisions, most = _repeats(self.cells, self.starts, selected)
        self.dtype = torch.bool if self.merges else torch.uint8 if most <= 255 else torch.float32
        self.facts = {
            "timestamp_unit": "ms",
            "binning": "floor_left_closed_right_open",
            "retained_events": int(retained.sum()),
            "binary_collisions": collisions if self.merges else 0,
            "cropped_events": int(cropped.sum()),
        }
        if cropped.any():
            warnings.warn(
                f"{what}: cropped {cropped.sum():,} of {cropped.sum() + retained.sum():,} events, "
                f"which lie at or past the duration of {request.settings.duration_ms} ms",
                stacklevel=2,
            )
        elif collisions > retained.sum() / 2 and times.max() < self.steps * request.dt_ms / 100:
            warnings.warn(f"{what}: the last event is at {times.max():g} ms; are the times in seconds?", stacklevel=2)

    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        spans, shape = self.starts[samples[:, None] + np.arange(2)], (self.steps, len(samples), self.width)
        return SampleEvents(self.cells, spans, -self.steps * samples, samples, epoch, shape, self.dtype)


class EventCount(EventBin):
    """The same bins, holding the number of events."""

    signal_types = ("spikes", "continuous")
    merges = False
