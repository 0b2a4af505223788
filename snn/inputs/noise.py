"""Independent draws for every cell, as a function of (key, step, place in the batch).

Stored seeds rely on `fill_normal` too, through `snn/laws.py`, so its values can never change.
"""

import math

import numpy as np

from snn.inputs.hashing import child, fraction, helper, log, word
from snn.kernels.cache import jit

_SINE = tuple(np.float32((-1) ** k / math.factorial(2 * k + 1)) for k in range(5, -1, -1))
_COSINE = tuple(np.float32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))


@helper
def _row_key(key: int, step: int, sample: int) -> tuple[np.uint32, np.uint32]:
    bits = child(child(child(np.uint64(0), key), step), sample)
    return np.uint32(bits), np.uint32(bits >> np.uint64(32))


@helper
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = np.float32(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@jit
def fill_normal(out: np.ndarray, key: int, first_step: int) -> None:
    """Fills (time, batch, cells) float32 by Box and Muller's method, with half a turn of angles and a sign."""
    steps, batch, width = out.shape
    half = (width + 1) // 2
    words, pairs = np.empty(2 * half, np.uint32), np.empty(2 * half, np.float32)
    angles, sines, cosines = words[half:], pairs[:half], pairs[half:]
    for step in range(steps):
        for sample in range(batch):
            low, high = _row_key(key, first_step + step, sample)
            for i in range(2 * half):  # short loops let the processor overlap more of their turns
                words[i] = word(low, high, i)
            for i in range(half):
                sines[i] = np.sqrt(np.float32(-2) * log(fraction(words[i])))
            for i in range(half):
                radius, bits = sines[i], angles[i]
                angle = (fraction(bits) - np.float32(0.5)) * np.float32(math.pi)
                sines[i] = radius * angle * _polynomial(_SINE, angle * angle)
                cosines[i] = (radius if bits & np.uint32(1) else -radius) * _polynomial(_COSINE, angle * angle)
            row = out[step, sample]
            for i in range(width):
                row[i] = pairs[i]


@jit
def fill_chance(out: np.ndarray, key: int, first_step: int, probability: float) -> None:
    """Fills (time, batch, cells) booleans."""
    limit = np.uint32(round(probability * 2**31))
    for step in range(out.shape[0]):
        for sample in range(out.shape[1]):
            (low, high), row = _row_key(key, first_step + step, sample), out[step, sample]
            for i in range(len(row)):
                row[i] = np.uint32(word(low, high, i) >> np.uint32(1)) < limit


@jit
def fill_keys(out: np.ndarray, key: int, first_step: int) -> None:
    """Fills (time, batch, 2) uint32 with each row's own key, for a kernel that draws from it."""
    for step in range(out.shape[0]):
        for sample in range(out.shape[1]):
            out[step, sample, 0], out[step, sample, 1] = _row_key(key, first_step + step, sample)
