"""Random draws as a function of (seed, epoch, sample, channel), so that batching and order cannot change them.

Only exactly rounded arithmetic is used, which makes the spikes the same on every machine.
"""

import numpy as np

from snn.inputs.hashing import child, fraction, helper, log, uniform, word
from snn.kernels.cache import jit

# A channel's gaps start afresh at each multiple of BLOCK steps, so a window can be drawn without its past.
# Longer blocks waste draws before a window's start; shorter ones waste the draw that runs past each block's end.
BLOCK = 128

# Each use of a seed has its own stream.
SPIKES, RATE_CHOICE, TIME_SHIFT, DROPOUT = range(4)


@helper
def _sample_key(seed: int, epoch: int, purpose: int, sample: int) -> np.uint64:
    return child(child(child(child(np.uint64(0), seed), epoch), purpose), sample)


@helper
def _gap_scale(p: np.float32) -> np.float32:
    """1 / log(1 - p), corrected for the rounding of 1 - p. Times log(u), its floor is a geometric gap."""
    q = np.float32(1) - p
    scale = (np.float32(1) - q) / (p * log(q))
    return np.float32(0) if q <= 0 else np.float32(-1) / p if q == 1 else scale


@jit
def sample_keys(seed: int, epoch: int, purpose: int, samples: np.ndarray) -> np.ndarray:
    """The key of each sample's stream of draws."""
    keys = np.empty(len(samples), np.uint64)
    for row in range(len(samples)):
        keys[row] = _sample_key(seed, epoch, purpose, samples[row])
    return keys


@jit
def uniforms(seed: int, epoch: int, purpose: int, samples: np.ndarray, width: int) -> np.ndarray:
    """(samples, width) numbers in [0, 1)."""
    out = np.empty((len(samples), width))
    for row in range(len(samples)):
        key = _sample_key(seed, epoch, purpose, samples[row])
        for column in range(np.uint64(width)):
            out[row, column] = uniform(key, column)
    return out


@helper
def _advance(
    step: np.ndarray, low: np.ndarray, high: np.ndarray, scale: np.ndarray, live: np.uint64, draw: int
) -> None:
    """Move each live channel to its next spike."""
    for i in range(live):
        u = fraction(word(low[i], high[i], draw))
        step[i] += np.int32(min(log(u) * scale[i], np.float32(BLOCK))) + 1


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
                total += np.uint64(uniform(dropout_key, active[i]) >= dropout[1])
        for i in range(total):
            scales[i] = _gap_scale(scales[i])
        for first in range(start - start % BLOCK, stop, BLOCK):
            block_key, live, draw = child(key, first), total, 0
            for i in range(total):
                bits = child(block_key, active[i])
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


@jit
def bernoulli_spikes(
    out: np.ndarray,
    chance: np.ndarray,
    samples: np.ndarray,
    rows: tuple[int, int],
    seed: int,
    epoch: int,
    dropout: tuple[int, float],
    start: int,
) -> None:
    """The same events, as these rows of `out`. Each is cleared just before it is filled, so that it is in the cache."""
    flat, room = out.reshape(-1), 0
    for row in range(rows[0], rows[1]):
        events = bernoulli_events(chance, samples, (row, row + 1), seed, epoch, dropout, start, start + len(out), room)
        room = max(room, len(events) * 3 // 2)
        for step in range(len(out)):
            out[step, row] = False
        for event in events:
            flat[np.uint64(event)] = True
