"""Draws random connections straight into compressed sparse rows (CSR): by source, with ascending targets.

Each function does one thread's share. Every source or target has its own stream of the hash, and only exactly rounded
arithmetic is used, so the result depends on neither the shares nor the machine. Bundles store only a seed: a change
to any draw here would change users' networks.

`skip` is 1 if cell `i` may not reach cell `i`, and otherwise 0. A partner is then drawn from one cell fewer, and
moved up by one if it is at or past `i`.
"""

import numpy as np

from snn.inputs.hashing import child, fraction, helper, log, uniform, word
from snn.kernels.cache import jit

_ATANH_SERIES = tuple(2 / k for k in range(19, 0, -2))


@helper
def _stream(seed: int, index: int) -> np.uint64:
    return child(child(np.uint64(0), seed), index)


@helper
def _log64(x: float) -> float:
    """`hashing.log` in float64, which a gap of millions of cells needs. The library's differs between machines."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa in [sqrt(1/2), sqrt(2))
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (s * s) + coefficient
    return exponent * 0.6931471805599453 + s * series


@jit
def bernoulli_rows(
    seed: int, p: float, cells: int, skip: int, first: int, stop: int, starts: np.ndarray, targets: np.ndarray
) -> None:
    """Gives each pair the chance `p` > 0, by drawing the geometric gap from each target to the next.

    If `targets` is empty, it only counts: the length of each source's row goes in `starts[source + 1]`.
    """
    q = 1 - p
    scale = 0.0 if q <= 0 else -1 / p if q == 1 else (1 - q) / (p * _log64(q))  # 1 / log(1 - p)
    gaps = np.empty(16, np.int64)  # drawn several at a time, which vectorises
    for source in range(first, stop):
        key, count, target = _stream(seed, source), 0, -1
        while target < cells - skip:
            for i in range(len(gaps)):
                gaps[i] = np.int64(min(float(cells), _log64(1 - uniform(key, count + i)) * scale))
            for gap in gaps:
                target += int(gap) + 1
                if target >= cells - skip:
                    break
                if len(targets):
                    targets[starts[source] + count] = target + skip * (target >= source)
                count += 1
        if not len(targets):
            starts[source + 1] = count


@jit
def pick_sources(
    seed: int, k: int, repeats: bool, skip: int, first: int, stop: int, cursors: np.ndarray, targets: np.ndarray
) -> None:
    """Picks `k` sources for each target from `first` to `stop`. Without `repeats`, that is Floyd's algorithm.

    Each pick writes its target at `cursors[source]`, and advances that. If `targets` is empty, it only counts.
    """
    pool = len(cursors) - skip
    picked_for = np.full(pool, -1, np.int32)
    for target in range(first, stop):
        key = _stream(seed, target)
        for last in range(pool - k, pool):
            source = int(uniform(key, last) * (pool if repeats else last + 1))
            if picked_for[source] == target and not repeats:
                source = last
            picked_for[source] = target
            source += skip * (source >= target)
            if len(targets):
                targets[cursors[source]] = target
            cursors[source] += 1


@jit
def count_uniform_sources(seed: int, first: int, stop: int, counts: np.ndarray) -> None:
    """Draws a source for each connection from `first` to `stop`, and adds one to that source's count."""
    key = _stream(seed, -1)
    for connection in range(first, stop):
        counts[np.uint64(uniform(key, connection) * len(counts))] += 1


@jit
def uniform_rows(
    seed: int, cells: int, skip: int, first: int, stop: int, starts: np.ndarray, targets: np.ndarray
) -> None:
    """Fills each row with uniform targets, drawn with replacement.

    They need no sorting: the running sums of n + 1 exponential gaps, divided by the last, are distributed as n sorted
    uniform numbers.
    """
    longest = 0
    for source in range(first, stop):
        longest = max(longest, starts[source + 1] - starts[source])
    sums = np.empty(longest + 1)
    for source in range(first, stop):
        row, key = targets[starts[source] : starts[source + 1]], _stream(seed, source)
        low, high = np.uint32(key), np.uint32(key >> np.uint64(32))
        for i in range(len(row) + 1):
            sums[i] = -log(fraction(word(low, high, i)))
        total = 2.0**-60  # never zero
        for i in range(len(row) + 1):
            total += sums[i]
            sums[i] = total
        scale = (cells - skip) / total
        for i in range(len(row)):
            target = min(int(sums[i] * scale), cells - skip - 1)
            row[i] = target + skip * (target >= source)
