"""From the WAV file of one spoken word to a log-mel spectrogram."""

import io
import struct
import warnings
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import rfft, rfftfreq
from scipy.io import wavfile
from scipy.signal import get_window, resample_poly

from snn.errors import SnnError
from snn.storage import check_size
from snn.storage.files import PathLike, existing_file

BANDS = 24
FRAME_MS = 20
WORD_FRAMES = 32
"""The most frames that a word keeps."""
PAUSE_FRAMES = 8
"""Frames of zeros that follow each word, so that its end has time to pass through a network's delays."""

_RATE_HZ = 8000
_FILE_RATES_HZ = (4000, 768_000)
_HOP = _RATE_HZ * FRAME_MS // 1000
_WINDOW, _FFT_SIZE = 2 * _HOP, 512
_BAND_EDGES_HZ = (60, 3800)
_PRE_EMPHASIS = 0.97
_SILENCE_DB, _FLOOR_DB = 40, 50  # below the loudest frame, and below the loudest band of any frame
_UNKNOWN_SIZE = 0x7FFF0000  # A recorder that writes to a pipe declares at least this size, since it cannot know it.
_BYTES_PER_SAMPLE = 64  # of working memory, for a sample's share of the overlapping windows and their spectra


def read_word(path: PathLike) -> np.ndarray:
    """The (frames, bands) spectrogram of a WAV file that holds one word, as `snn data spoken_digits` computes it."""
    file = existing_file(path)
    check_size(str(file), file.stat().st_size)
    return word_spectrogram(file.read_bytes(), str(file))


def word_spectrogram(wav: bytes, name: str) -> np.ndarray:
    """The word's frames in decibels, scaled to a mean of 0 and a standard deviation of 1, and then a pause of zeros.

    That scaling uses this recording alone. So its loudness does not matter, and no split can influence another.
    """
    power = _word_frames(_mel_power(_decode(wav, name)), name)
    decibels = 10 * np.log10(np.maximum(power / power.max(), 10 ** (-_FLOOR_DB / 10)))
    scaled = (decibels - decibels.mean()) / decibels.std()
    return np.pad(scaled, ((0, PAUSE_FRAMES), (0, 0))).astype(np.float32)


def _decode(wav: bytes, name: str) -> np.ndarray:
    """The (channels, time) sound at 8 kHz, without its constant offset."""
    declared = int.from_bytes(wav[4:8], "little")
    if wav.startswith(b"RIFF") and len(wav) < declared < _UNKNOWN_SIZE:
        raise SnnError(f"{name} is truncated: it has {len(wav):,} bytes, and its header declares {declared + 8:,}")
    try:
        # SciPy warns of each block of metadata that it skips. It raises all of these errors for a damaged header.
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate, samples = wavfile.read(io.BytesIO(wav))
    except (ValueError, TypeError, struct.error, ZeroDivisionError, UnboundLocalError) as error:
        raise SnnError(f"{name} is damaged, or is not a WAV file of integers or floats ({error})") from None
    lowest, highest = _FILE_RATES_HZ
    if not lowest <= rate <= highest:
        raise SnnError(f"{name}: expected a sample rate of {lowest:,} to {highest:,} Hz, got {rate:,}")
    if len(samples) * 1000 < rate * FRAME_MS:
        raise SnnError(f"{name} is too short to hold a word: {len(samples)} samples at {rate:,} Hz")
    check_size(f"the spectrogram of {name}", samples.size * _BYTES_PER_SAMPLE)
    if not np.isfinite(samples).all():
        raise SnnError(f"{name}: samples must be finite; found NaN or infinity")
    if (samples == samples[0]).all():
        raise SnnError(f"{name} is silent")
    sound = samples.reshape(len(samples), -1).T.astype(np.float64)
    sound /= np.abs(sound).max()
    return resample_poly(sound - sound.mean(axis=1, keepdims=True), _RATE_HZ, rate, axis=1)


def _mel_power(sound: np.ndarray) -> np.ndarray:
    """The (frames, bands) power. Channels add as powers, because two microphones out of phase would cancel as waves."""
    padded = np.pad(sound, ((0, 0), (_WINDOW // 2, _WINDOW // 2)))
    windows = sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP] * get_window("hann", _WINDOW)
    return (np.abs(rfft(windows, _FFT_SIZE)) ** 2).sum(axis=0) @ _mel_filters()


@cache
def _mel_filters() -> np.ndarray:
    """The (frequencies, bands) weights: triangles that are evenly spaced on the mel scale, times the pre-emphasis.

    Pre-emphasis is the filter `x[t] - 0.97 x[t - 1]`, which lifts the faint high frequencies of consonants.
    """
    hertz = rfftfreq(_FFT_SIZE, 1 / _RATE_HZ)
    lowest, highest = np.log1p(np.array(_BAND_EDGES_HZ) / 700)
    corners = 700 * np.expm1(np.linspace(lowest, highest, BANDS + 2))
    triangles = np.stack([np.interp(hertz, corners[band : band + 3], (0, 1, 0)) for band in range(BANDS)], axis=1)
    emphasis = np.abs(1 - _PRE_EMPHASIS * np.exp(-2j * np.pi * hertz / _RATE_HZ)) ** 2
    return triangles * emphasis[:, None]


def _word_frames(power: np.ndarray, name: str) -> np.ndarray:
    """The loudest stretch of `WORD_FRAMES` frames, without the silence at its ends."""
    # The fourth root of power is close to loudness as it is heard. It keeps a short click from outweighing a word.
    loudness = power.sum(axis=1) ** 0.25
    start = sliding_window_view(loudness, min(WORD_FRAMES, len(power))).sum(axis=1).argmax()
    stretch = power[start : start + WORD_FRAMES]
    if (lost := 1 - stretch.sum() / power.sum()) > 0.25:
        kept = f"only its loudest {WORD_FRAMES * FRAME_MS} ms are kept"
        warnings.warn(f"{name}: {kept}, which leaves out {lost:.0%} of its energy; is it one word?", stacklevel=2)
    energy = stretch.sum(axis=1)
    audible = np.flatnonzero(energy >= energy.max() * 10 ** (-_SILENCE_DB / 10))
    return stretch[audible[0] : audible[-1] + 1]
