"""Poisson counts whose mean may differ between steps, samples and cells, as a function of (key, step, sample, cell)."""

import math

import numpy as np

from snn.inputs.hashing import child, helper, uniform
from snn.kernels.cache import jit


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


@jit
def fill_counts(out: np.ndarray, means: np.ndarray, key: int, first_step: int) -> None:
    """Fills (time, batch, cells). `means` has that shape too, but may have one sample or one cell for all."""
    mean, mode, peak = 0.0, 0, 1.0
    for step in range(out.shape[0]):
        for sample in range(out.shape[1]):
            row, wanted = out[step, sample], means[step, min(sample, means.shape[1] - 1)]
            if len(wanted) == 1 and wanted[0] <= 0:
                row[:] = 0
                continue
            row_key = child(child(child(np.uint64(0), key), first_step + step), sample)
            for cell in range(len(row)):
                its_mean = max(wanted[min(cell, len(wanted) - 1)], 0.0)
                if its_mean != mean:
                    mean, mode = its_mean, int(its_mean)
                    peak = _chance(mode, mean)
                row[cell] = _count(uniform(row_key, cell), mean, mode, peak)
