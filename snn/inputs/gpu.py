"""Encodes and augments a batch on the GPU. The spikes are those of `draws.py` and `sample_events.py`, bit for bit."""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.inputs import draws
from snn.inputs.sample_events import SampleEvents, channel_bits
from snn.inputs.transfer import send
from snn.kernels.gpu.launch import Kernel

_BLOCK = tl.constexpr(draws.BLOCK)
_CHANNELS, _EVENTS = 128, 1024  # of one program at a time


@triton.jit
def _child(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`hashing.child`."""
    z = key.to(tl.uint64) + tl.full((), 0x9E3779B97F4A7C15, tl.uint64) * (index + 1).to(tl.uint64)
    z = (z ^ z >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return z ^ z >> 31


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ x >> 13) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """`hashing.log`. Triton's own `/` is not exactly rounded, and `div_rn` is."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    s = tl.div_rn(mantissa - 1, mantissa + 1)
    z = s * s
    return exponent.to(tl.float32) * 0.6931471805599453 + s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7))))


@triton.jit
def _is_kept(row: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Whether channel dropout spares a channel. `row` points at a sample's key, and at the least draw that is kept."""
    return (_child(tl.load(row), channel) >> 11).to(tl.int64) >= tl.load(row + 1)


@triton.jit
def _poisson(
    out: tl.tensor,
    chance: tl.tensor,
    table: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """A program draws one block of steps for some channels of one sample, from each spike to the next.

    A row of `table` goes on with the key of the sample's spikes, and the step at which the window starts.
    """
    across = (width + CHANNELS - 1) // CHANNELS
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    sample, block = (tl.program_id(0) // across % batch).to(tl.int64), tl.program_id(0) // across // batch
    row = table + 4 * sample
    start = tl.load(row + 3)
    first = (start // _BLOCK + block) * _BLOCK
    p = tl.load(chance + sample * width + channel, channel < width, 0)
    q, one = 1 - p, tl.full((CHANNELS,), 1, tl.float32)
    scale = tl.where(q <= 0, 0, tl.where(q == 1, tl.div_rn(-one, p), tl.div_rn(1 - q, p * _log(q))))
    bits = _child(_child(tl.load(row + 2), first), channel)
    low, high = bits.to(tl.uint32), (bits >> 32).to(tl.uint32)
    before = (first - start).to(tl.int32) - 1
    end = tl.minimum(before + 1 + _BLOCK, steps)
    step = tl.where((p > 1e-30) & _is_kept(row, channel), before, end)
    while tl.min(step) < end:
        word = _mix32(_mix32(low) ^ high)
        u = ((word >> 1).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31
        step = tl.where(step < end, step + tl.minimum(_log(u) * scale, _BLOCK).to(tl.int32) + 1, end)
        tl.store(out + (step.to(tl.int64) * batch + sample) * width + channel, 1, (step >= 0) & (step < end))
        low += tl.full((), 0x9E3779B9, tl.uint32)


@triton.jit
def _scatter(
    out: tl.tensor,
    events: tl.tensor,
    table: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    bits: tl.tensor,
    COUNTS: tl.constexpr,
    EVENTS: tl.constexpr,
) -> None:
    """A program places some events of one sample. A row of `table` goes on with their span and their steps' offset."""
    sample = (tl.program_id(0) % batch).to(tl.int64)
    row = table + 5 * sample
    index = tl.load(row + 2) + (tl.program_id(0) // batch).to(tl.int64) * EVENTS + tl.arange(0, EVENTS)
    present = index < tl.load(row + 3)
    event = tl.load(events + index, present, 0)
    stored_step = event >> bits
    step, channel = stored_step + tl.load(row + 4), event - (stored_step << bits)
    at = out + (step * batch + sample) * width + channel
    placed = present & (step >= 0) & (step < steps) & _is_kept(row, channel)
    if COUNTS:  # The sums are whole numbers, so their order changes nothing.
        tl.atomic_add(at, 1, placed, sem="relaxed")
    else:
        tl.store(at, 1, placed)


_POISSON = Kernel(_poisson, {"CHANNELS": _CHANNELS}, num_warps=4)
_SCATTER = {counts: Kernel(_scatter, {"COUNTS": counts, "EVENTS": _EVENTS}, num_warps=4) for counts in (False, True)}


def _table(dropout_keys: np.ndarray, dropout: float, *columns: Any) -> np.ndarray:
    """A row of int64 for each sample. `hashing.uniform` is a 53-bit draw over 2 ** 53, so draws can be compared."""
    return np.stack(np.broadcast_arrays(dropout_keys.view(np.int64), math.ceil(dropout * 2**53), *columns), 1)


def draw_poisson(
    chance: Tensor, keys: np.ndarray, dropout_keys: np.ndarray, dropout: float, start: int, stop: int
) -> Tensor:
    """The (stop - start, batch, width) spikes for a contiguous (batch, width) `chance`, on its device."""
    (batch, width), steps = chance.shape, int(stop - start)
    out = chance.new_zeros((steps, batch, width), dtype=torch.uint8)
    table = send(_table(dropout_keys, dropout, keys.view(np.int64), start), chance.device)
    blocks = (stop - 1) // draws.BLOCK - start // draws.BLOCK + 1
    with torch.cuda.device_of(out):
        _POISSON(blocks * batch * math.ceil(width / _CHANNELS), out, chance, table, steps, batch, width)
    return out.view(torch.bool)


def scatter_events(batch: SampleEvents, start: int, stop: int, device: torch.device) -> Tensor:
    """`SampleEvents.read`."""
    batch, counts = batch.compact(), batch.dtype != torch.bool
    steps, samples, width = int(stop - start), batch.shape[1], math.prod(batch.shape[2:])
    out = torch.zeros((steps, *batch.shape[1:]), dtype=torch.int32 if counts else torch.uint8, device=device)
    if parts := math.ceil(np.diff(batch.spans).max() / _EVENTS):
        table = _table(batch.dropout_keys, batch.dropout[1], *batch.spans.T, batch.offsets - start)
        given = send(batch.events, device), send(table, device), steps, samples, width, channel_bits(width)
        with torch.cuda.device_of(out):
            _SCATTER[counts](parts * samples, out, *given)
    return out.to(batch.dtype) if counts else out.view(torch.bool)
