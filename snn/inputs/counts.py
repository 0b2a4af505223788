"""Poisson counts whose mean may differ between steps, samples and cells, as a function of (key, step, sample, cell)."""

import math

import numpy as np

from snn.inputs.hashing import child, helper, word
from snn.kernels.cache import jit

_PIECE = 128  # cells that are drawn together; the slowest of them sets the pace
_MOST_SMALL_MEAN = 30.0
_MOST_SMALL_COUNT = 100  # no 32-bit draw of a small mean comes near it


@helper
def _chance(count: int, mean: float) -> float:
    if count == 0:
        return math.exp(-mean)
    return math.exp(count * math.log(mean) - mean - math.lgamma(count + 1.0))


@helper
def _count(u: float, mean: float, mode: int, peak: float) -> int:
    """Inverts the distribution at `u`, trying counts outwards from the mode, whose chance is `peak`."""
    low, high, below, above = mode, mode, peak, peak
    u -= peak
    while u >= 0 and above + below > 1e-18:  # rounding can leave the sum of all chances just short of `u`
        high += 1
        above *= mean / high
        u -= above
        if u < 0:
            return high
        if low == 0:
            below = 0.0
            continue
        below *= low / mean
        low -= 1
        u -= below
        if u < 0:
            return low
    return mode


@helper
def _small_counts(counts: np.ndarray, left: np.ndarray, chances: np.ndarray, means: np.ndarray) -> None:
    """Inverts each cell's distribution from zero upwards, all cells in step, which vectorises.

    `left` comes in as the uniform draws, and `chances` as those of a count of zero.
    """
    counts[:] = 0
    for count in range(1, _MOST_SMALL_COUNT):
        share, unfinished = 1 / count, False
        for i in range(len(counts)):
            left[i] -= chances[i]
            counts[i] += left[i] >= 0
            unfinished |= left[i] >= 0
            chances[i] *= means[i] * share
        if not unfinished:
            break


@helper
def _fill_alike(row: np.ndarray, mean: float, low: np.uint32, high: np.uint32, scratch: np.ndarray) -> None:
    """The same counts for cells that share a small mean. Each is the number of the distribution's steps below its draw.

    Those steps are worked out once, as 32-bit words, so the cells need only integer comparisons.
    """
    edges, words, counts = scratch[0], scratch[1], scratch[2]
    total, chance, length = 0.0, math.exp(-mean), 0
    for count in range(_MOST_SMALL_COUNT):
        total += chance
        edge = np.ceil(total * 2.0**32 - 0.5)
        if edge >= 2.0**32:
            break
        edges[count], length = edge, count + 1
        chance *= mean / length
    for first in range(0, len(row), len(words)):
        part = row[first : first + len(words)]
        for i in range(len(part)):
            words[i], counts[i] = word(low, high, first + i), 0
        largest = words[: len(part)].max()
        for edge in edges[:length]:
            if edge > largest:
                break
            for i in range(len(part)):
                counts[i] += np.uint32(words[i] >= edge)
        for i in range(len(part)):
            part[i] = counts[i]


@jit
def fill_counts(out: np.ndarray, means: np.ndarray, key: int, first_step: int) -> None:
    """Fills (time, batch, cells). `means` has that shape too, but may have one sample or one cell for all."""
    scratch = np.empty((4, min(out.shape[2], _PIECE)))
    integers, mean, peak = np.empty((3, 4 * _PIECE), np.uint32), 0.0, 1.0
    for step in range(out.shape[0]):
        for sample in range(out.shape[1]):
            row, wanted = out[step, sample], means[step, min(sample, means.shape[1] - 1)]
            highest = wanted.max()
            if highest <= 0:
                row[:] = 0
                continue
            bits = child(child(child(np.uint64(0), key), first_step + step), sample)
            low, high = np.uint32(bits), np.uint32(bits >> np.uint64(32))
            if len(wanted) == 1 and highest <= _MOST_SMALL_MEAN:
                _fill_alike(row, highest, low, high, integers)
                continue
            for first in range(0, len(row), _PIECE):
                n = min(_PIECE, len(row) - first)
                counts, draws, chances, its_means = scratch[0, :n], scratch[1, :n], scratch[2, :n], scratch[3, :n]
                for i in range(n):
                    draws[i] = (word(low, high, first + i) + 0.5) * 2.0**-32
                if len(wanted) == 1:
                    its_means[:] = highest
                else:
                    for i in range(n):
                        its_means[i] = max(wanted[first + i], 0.0)
                if highest > _MOST_SMALL_MEAN:
                    for i in range(n):
                        if its_means[i] != mean:
                            mean = its_means[i]
                            peak = _chance(int(mean), mean)
                        counts[i] = _count(draws[i], mean, int(mean), peak)
                else:
                    for i in range(n):
                        chances[i] = math.exp(-its_means[i])
                    _small_counts(counts, draws, chances, its_means)
                for i in range(n):
                    row[first + i] = counts[i]
