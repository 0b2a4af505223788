"""Random draws as a function of (seed, epoch, sample, channel), so that batching and order cannot change them.

Only exactly rounded arithmetic is used, which makes the spikes the same on every machine.
"""

import numpy as np
from numba.extending import register_jitable

from snn.kernels.cache import jit

# A channel's gaps start afresh at each multiple of BLOCK steps, so a window can be drawn without its past.
# Longer blocks waste draws before a window's start; shorter ones waste the draw that runs past each block's end.
BLOCK = 128

# Each use of a seed has its own stream.
SPIKES, RATE_CHOICE, TIME_SHIFT, DROPOUT = range(4)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_helper = register_jitable(error_model="numpy")  # a check for division by zero would stop loops from vectorising


@_helper
def _child(key: np.uint64, index: int) -> np.uint64:
    """Output `index` of SplitMix64 (Steele, Lea and Flood 2014), seeded with `key`."""
    z = key + _GOLDEN * np.uint64(index) + _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@_helper
def _sample_key(seed: int, epoch: int, purpose: int, sample: int) -> np.uint64:
    return _child(_child(_child(_child(np.uint64(0), seed), epoch), purpose), sample)


@_helper
def _mix32(x: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser. Unlike a 64-bit hash, it vectorises on every CPU."""
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    x = np.uint32((x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ (x >> np.uint32(16)))


@_helper
def _log(x: np.float32) -> np.float32:
    """The logarithm to float32 accuracy, by the series of 2 atanh(s). Unlike the library's, it vectorises."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # leaves a mantissa in [sqrt(1/2), sqrt(2))
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    z = s * s
    series = np.float32(2) + z * (np.float32(2 / 3) + z * (np.float32(2 / 5) + z * np.float32(2 / 7)))
    return np.float32(exponent) * np.float32(0.6931471805599453) + s * series


@_helper
def _gap_scale(p: np.float32) -> np.float32:
    """1 / log(1 - p), corrected for the rounding of 1 - p. Times log(u), its floor is a geometric gap."""
    q = np.float32(1) - p
    scale = (np.float32(1) - q) / (p * _log(q))
    return np.float32(0) if q <= 0 else np.float32(-1) / p if q == 1 else scale


@_helper
def _uniform(key: np.uint64, column: int) -> float:
    return np.int64(_child(key, column) >> np.uint64(11)) * 2.0**-53


@jit
def uniforms(seed: int, epoch: int, purpose: int, samples: np.ndarray, width: int) -> np.ndarray:
    """(samples, width) numbers in [0, 1)."""
    out = np.empty((len(samples), width))
    for row in range(len(samples)):
        key = _sample_key(seed, epoch, purpose, samples[row])
        for column in range(np.uint64(width)):
            out[row, column] = _uniform(key, column)
    return out


@_helper
def _advance(
    step: np.ndarray, low: np.ndarray, high: np.ndarray, scale: np.ndarray, live: np.uint64, draw: int
) -> None:
    """Move each live channel to its next spike."""
    counter = np.uint32(draw * 0x9E3779B9)
    for i in range(live):
        bits = _mix32(np.uint32(_mix32(np.uint32(low[i] + counter)) ^ high[i]))
        u = (np.float32(np.int32(bits >> np.uint32(1))) + np.float32(0.5)) * np.float32(2.0**-31)
        step[i] += np.int32(min(_log(u) * scale[i], np.float32(BLOCK))) + 1


@jit
def bernoulli_events(
    chance: np.ndarray,
    samples: np.ndarray,
    rows: tuple[int, int],
    seed: int,
    epoch: int,
    dropout: tuple[int, float],
    start: int,
    stop: int,
    room: int,
) -> np.ndarray:
    """Flat indices into a (stop - start, batch, channels) window whose cells fire with float32 `chance[b, c]`.

    The cost follows the spikes, not the cells: each round draws one gap for every channel still inside the block.
    It draws the samples in the range `rows`. `room` is a guess at the number of events; it affects only speed.
    `dropout` is a seed, and the chance that a channel stays silent.
    """
    batch, width = chance.shape
    events, count = np.empty(room + width, np.int64), np.uint64(0)
    active, channel, step = np.empty(width, np.uint32), np.empty(width, np.uint32), np.empty(width, np.int32)
    low, high = np.empty(width, np.uint32), np.empty(width, np.uint32)
    scales, scale = np.empty(width, np.float32), np.empty(width, np.float32)
    for b in range(rows[0], rows[1]):
        key, total = _sample_key(seed, epoch, SPIKES, samples[b]), np.uint64(0)
        for c in range(width):
            active[total], scales[total] = c, chance[b, c]
            total += np.uint64(chance[b, c] > 1e-30)
        if dropout[1]:
            dropout_key, lit, total = _sample_key(dropout[0], epoch, DROPOUT, samples[b]), total, np.uint64(0)
            for i in range(lit):
                active[total], scales[total] = active[i], scales[i]
                total += np.uint64(_uniform(dropout_key, active[i]) >= dropout[1])
        for i in range(total):
            scales[i] = _gap_scale(scales[i])
        for first in range(start - start % BLOCK, stop, BLOCK):
            block_key, live, draw = _child(key, first), total, 0
            for i in range(total):
                bits = _child(block_key, active[i])
                low[i], high[i] = np.uint32(bits), np.uint32(bits >> np.uint64(32))
                channel[i], scale[i], step[i] = active[i], scales[i], first - start - 1
            end = min(first + BLOCK, stop) - start
            while live:
                if count + live > len(events):
                    events = np.concatenate((events, np.empty_like(events)))
                _advance(step, low, high, scale, live, draw)
                kept = np.uint64(0)
                for i in range(live):  # without branches, which would be mispredicted
                    t, c = step[i], channel[i]
                    events[count] = (t * batch + b) * width + c
                    step[kept], channel[kept], low[kept], high[kept], scale[kept] = t, c, low[i], high[i], scale[i]
                    count += np.uint64((t >= 0) & (t < end))
                    kept += np.uint64(t < end)
                live, draw = kept, draw + 1
    return events[:count]
