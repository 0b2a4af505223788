"""Recordings as NumPy arrays: telling spikes from the rest, and the spectrum of a population's rate."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from snn.errors import SnnError

_NOT_SPIKES = re.compile(r"(\b|_)(voltage|conductance|current|jump|refractory)$")


def as_array(value: Any) -> np.ndarray:
    """An array from a tensor on any device, or from anything that NumPy reads."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    return np.asarray(value)


def check_step(dt_ms: float) -> None:
    if not (isinstance(dt_ms, int | float | np.number) and math.isfinite(dt_ms) and dt_ms > 0):
        raise SnnError(f"dt_ms must be a positive number of milliseconds, such as bundle.graph.dt_ms; got {dt_ms!r}")


def sequences(recordings: Mapping[str, Any], sample: int | None) -> dict[str, np.ndarray]:
    """Each recording as (time, batch, cells), cut to one sample unless `sample` is None."""
    if not isinstance(recordings, Mapping):
        raise SnnError(f"recordings must map names to arrays, as in {{'E': spikes}}; got a {type(recordings).__name__}")
    result = {}
    for name, value in recordings.items():
        value = value if hasattr(value, "shape") else np.asarray(value)
        if len(value.shape) not in (2, 3) or 0 in value.shape:
            raise SnnError(f"{name!r} must be (time, batch, cells) or (time, cells); got shape {tuple(value.shape)}")
        value = value[:, None] if len(value.shape) == 2 else value
        if sample is not None:
            if not -value.shape[1] <= sample < value.shape[1]:
                raise SnnError(f"sample {sample} is out of range: {name!r} holds {value.shape[1]} sample(s)")
            value = value[:, sample][:, None]
        result[name] = as_array(value)
    return result


def is_spikes(name: str, value: np.ndarray) -> bool:
    """Whether a recording holds spikes. Its name settles the case of graded ones, or of a voltage that stayed at 0."""
    if str(name).endswith("spikes"):
        return True
    if _NOT_SPIKES.search(str(name)):
        return False
    return bool(value.min() >= 0) and (value.dtype.kind != "f" or np.array_equal(value, np.rint(value)))


def spike_sequences(recordings: Mapping[str, Any], sample: int | None) -> dict[str, np.ndarray]:
    """The recordings that hold spikes; there must be one."""
    found = {name: value for name, value in sequences(recordings, sample).items() if is_spikes(name, value)}
    if not found:
        raise SnnError(f"no spikes among the recordings {list(recordings)}; expose some with net.expose(cells.spikes)")
    return found


def rate_hz(spikes: np.ndarray, dt_ms: float) -> np.ndarray:
    """The mean rate of the cells at each step, shaped (time, batch)."""
    check_step(dt_ms)
    return spikes.mean(axis=2, dtype=np.float64) * (1000 / dt_ms)


def rate_spectrum(spikes: Any, *, dt_ms: float, window_ms: float = 500) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies (Hz) and the power density (Hz²/Hz) of the population rate, averaged over samples.

    Welch's method, with Hann windows of `window_ms`, which resolve `1000 / window_ms` Hz.
    """
    from scipy.signal import welch

    rate = rate_hz(sequences({"spikes": spikes}, None)["spikes"], dt_ms)
    window = min(len(rate), max(2, round(window_ms / dt_ms)))
    frequencies, power = welch(rate, fs=1000 / dt_ms, nperseg=window, nfft=4 * window, axis=0)
    return frequencies, power.mean(axis=1)


def peak_frequency(spikes: Any, *, dt_ms: float, low_hz: float = 5, high_hz: float = 150) -> float:
    """The frequency in a band at which the population rate has most power, in Hz; NaN for a silent population."""
    frequencies, power = rate_spectrum(spikes, dt_ms=dt_ms)
    power = np.where((frequencies >= low_hz) & (frequencies <= high_hz), power, 0)
    return float(frequencies[power.argmax()]) if power.any() else math.nan
