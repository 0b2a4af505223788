"""Recordings and spike times as NumPy arrays: telling spikes from the rest, a population's rate, and its spectrum."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from snn.errors import SnnError

if TYPE_CHECKING:
    from snn.model import SpikeTimes

_NOT_SPIKES = re.compile(r"(\b|_)(voltage|conductance|current|jump|refractory)$")
WINDOW_MS = 500


def as_array(value: Any) -> np.ndarray:
    """An array from a tensor on any device, or from anything that NumPy reads."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    return np.asarray(value)


def checked_step(dt_ms: Any) -> float:
    if not (isinstance(dt_ms, int | float | np.number) and math.isfinite(dt_ms) and dt_ms > 0):
        raise SnnError(f"dt_ms must be a positive number of milliseconds, such as bundle.graph.dt_ms; got {dt_ms!r}")
    return float(dt_ms)


def _is_spike_times(value: Any) -> "TypeGuard[SpikeTimes]":
    """If their module is not loaded there are none, and drawing arrays need not wait for PyTorch to load."""
    module = sys.modules.get("snn.model.spike_times")
    return module is not None and isinstance(value, module.SpikeTimes)


def check_sample(name: str, sample: int, batch: int) -> None:
    if not -batch <= sample < batch:
        raise SnnError(f"sample {sample} is out of range: {name!r} holds {batch} sample(s)")


def sequences(recordings: Mapping[str, Any], sample: int | None) -> dict[str, np.ndarray]:
    """Each recording as (time, batch, cells), cut to one sample unless `sample` is None. Skips spike times.

    Cells with several axes are numbered in C order.
    """
    if not isinstance(recordings, Mapping):
        raise SnnError(f"recordings must map names to arrays, as in {{'E': spikes}}; got a {type(recordings).__name__}")
    result = {}
    for name, value in recordings.items():
        if _is_spike_times(value):
            continue
        value = value if hasattr(value, "shape") else np.asarray(value)
        if len(value.shape) < 2 or 0 in value.shape:
            raise SnnError(f"{name!r} must be (time, batch, cells) or (time, cells); got shape {tuple(value.shape)}")
        value = value[:, None] if len(value.shape) == 2 else value
        if sample is not None:
            check_sample(name, sample, value.shape[1])
            value = value[:, sample][:, None]
        result[name] = as_array(value).reshape(*value.shape[:2], -1)
    return result


def is_spikes(name: str, value: np.ndarray) -> bool:
    """Whether a recording holds spikes. Its name settles the case of graded ones, or of a voltage that stayed at 0."""
    if str(name).endswith("spikes"):
        return True
    if _NOT_SPIKES.search(str(name)):
        return False
    return bool(value.min() >= 0) and (value.dtype.kind != "f" or np.array_equal(value, np.rint(value)))


@dataclass(frozen=True, eq=False)
class Spikes:
    """The spikes of one population as events, whether they came as an array or as spike times."""

    steps: np.ndarray
    samples: np.ndarray
    cells: np.ndarray
    amounts: np.ndarray | None
    """An array's value at each event, which may be a count or a graded spike. None means 1."""
    shape: tuple[int, ...]
    """(time, batch, cells)."""
    dt_ms: float
    start_ms: float = 0

    @classmethod
    def of_array(cls, value: np.ndarray, dt_ms: float | None) -> "Spikes":
        steps, samples, cells = events = np.nonzero(value)
        return cls(steps, samples, cells, value[events], value.shape, checked_step(dt_ms))

    @classmethod
    def of_times(cls, name: str, times: "SpikeTimes", dt_ms: float | None, sample: int | None) -> "Spikes":
        if dt_ms is not None and not math.isclose(checked_step(dt_ms), times.dt_ms):
            raise SnnError(f"dt_ms is {dt_ms:g}, but {name!r} has steps of {times.dt_ms:g} ms; leave dt_ms out")
        if sample is not None:
            check_sample(name, sample, times.batch)
            times = times.select(samples=[sample]) if times.batch > 1 else times
        steps, samples, cells = map(as_array, (times.steps, times.samples, times.cells))
        shape = times.duration_steps, times.batch, times.size
        return cls(steps, samples, cells, None, shape, times.dt_ms, times.first_step * times.dt_ms)

    def to_ms(self, steps: Any) -> Any:
        return self.start_ms + steps * self.dt_ms

    def rate_hz(self) -> np.ndarray:
        """The mean rate of the cells at each step, shaped (time, batch)."""
        duration, batch, size = self.shape
        counts = np.bincount(self.steps.astype(np.int64) * batch + self.samples, self.amounts, duration * batch)
        return counts.reshape(duration, batch) / size * (1000 / self.dt_ms)

    def spectrum(self, window_ms: float = WINDOW_MS) -> tuple[np.ndarray, np.ndarray]:
        """See `rate_spectrum`."""
        from scipy.signal import welch

        window = min(self.shape[0], max(2, round(window_ms / self.dt_ms)))
        frequencies, power = welch(self.rate_hz(), fs=1000 / self.dt_ms, nperseg=window, nfft=4 * window, axis=0)
        return frequencies, power.mean(axis=1)


def spikes_in(recordings: Any, dt_ms: float | None, sample: int | None) -> dict[str, Spikes]:
    """The spike times and the recordings that hold spikes, cut to one sample unless `sample` is None."""
    recordings = {"spikes": recordings} if _is_spike_times(recordings) else recordings
    arrays, found = sequences(recordings, sample), {}
    for name, value in recordings.items():
        if _is_spike_times(value):
            found[name] = Spikes.of_times(name, value, dt_ms, sample)
        elif is_spikes(name, arrays[name]):
            found[name] = Spikes.of_array(arrays[name], dt_ms)
    if not found:
        raise SnnError(
            f"no spikes among the recordings {list(recordings)}; expose some with net.expose(cells.spikes), "
            "or run with spike_times= and draw the result's .spike_times"
        )
    return found


def rate_spectrum(
    spikes: Any, *, dt_ms: float | None = None, window_ms: float = WINDOW_MS
) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies (Hz) and the power density (Hz²/Hz) of the population rate, averaged over samples.

    Welch's method, with Hann windows of `window_ms`, which resolve `1000 / window_ms` Hz.
    """
    return spikes_in({"spikes": spikes}, dt_ms, None)["spikes"].spectrum(window_ms)


def peak_frequency(spikes: Any, *, dt_ms: float | None = None, low_hz: float = 5, high_hz: float = 150) -> float:
    """The frequency in a band at which the population rate has most power, in Hz; NaN for a silent population."""
    frequencies, power = rate_spectrum(spikes, dt_ms=dt_ms)
    power = np.where((frequencies >= low_hz) & (frequencies <= high_hz), power, 0)
    return float(frequencies[power.argmax()]) if power.any() else math.nan
