"""Networks with learned delays, and convolutional ones. All have the cells of `Lif`.

Each layer's weights are scaled on a few samples of its real input, so that every layer fires at `activity`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads import Array, Workload, fire, gain_for, on_grid


def _unit_weights(rng: np.random.Generator, fan_in: int, size: int, density: float) -> Array:
    """[source, target] weights with a small positive mean, the same for each target, so that none is silent."""
    draw = rng.standard_normal((fan_in, size))
    return (draw - draw.mean(0) + 0.1 / math.sqrt(fan_in * density)).astype(np.float32)


def _rounded(weights: NDArray) -> Array:
    """On the grid, and with the 11 significant bits that a GPU's TF32 convolutions keep."""
    return on_grid(weights, 14).astype(np.float16).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Delayed(Workload):
    """Dense layers with a learned delay on every connection. The last layer's spike counts are the logits.

    Layer i has the weights `in{i}` and the delays `delay{i}`, in steps. Both are [source, target].
    A delay of k + f delivers (1 - f) x[t - k] + f x[t - k - 1].
    """

    hidden: tuple[int, ...]
    longest: int
    activity: float = 0.03

    dt_ms = 1.0
    modes = ("train",)

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.hidden, self.classes

    @property
    def taps(self) -> int:
        """The length of a temporal kernel that holds every delay."""
        return self.longest + 1

    @property
    def shape(self) -> str:
        return " -> ".join(map(str, (self.inputs, *self.sizes))) + f", learned delays of up to {self.longest} steps"

    @cached_property
    def weights(self) -> dict[str, Array]:
        rng, weights, spikes = self.rng(2), {}, self.x[:, :4]
        for i, size in enumerate(self.sizes):
            unit = _unit_weights(rng, spikes.shape[2], size, spikes.mean())
            # No delay is a whole number of steps, where its gradient has two sides and systems may take either.
            delays = ((rng.integers(8 * self.longest, size=unit.shape) + 0.5) / 8).astype(np.float32)
            drive = _deliver(spikes, unit, delays)
            gain = gain_for(drive, self.activity)
            weights |= {f"in{i}": _rounded(unit * gain), f"delay{i}": delays}
            spikes = fire(drive * gain)
        return weights


def _deliver(spikes: NDArray[np.bool_], weights: Array, delays: Array) -> Array:
    """The drive (time, batch, target) that delayed connections give."""
    (steps, batch, _), size = spikes.shape, weights.shape[1]
    times, samples, sources = spikes.nonzero()
    late, whole = np.modf(delays[sources])
    places = ((times[:, None] + whole.astype(int)) * batch + samples[:, None]) * size + np.arange(size)
    length = steps * batch * size
    taps = (places, 1 - late), (places + batch * size, late)
    drive = sum(np.bincount(at.ravel(), (weights[sources] * share).ravel(), length)[:length] for at, share in taps)
    return drive.reshape(steps, batch, size).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Convolutional(Workload):
    """Blocks of a convolution, cells and a 2 x 2 max pool, under a linear readout of the last pool's spike counts.

    `inputs` counts the channels of a square frame. Block i has the kernel `conv{i}`, [out, in, height, width], and the
    readout's weights are `out`, [source, class].
    """

    side: int
    channels: tuple[int, ...]
    kernel_size: int
    padding: int = 0
    activity: float = 0.05

    dt_ms = 1.0
    modes = ("train",)
    threshold: ClassVar[float] = 1.00002
    """Off the weights' grid, because a cell that lands on it fires in SpikingJelly and not in snnTorch."""

    @property
    def shape(self) -> str:
        """In the literature's notation: 12C5 has 12 channels and 5 x 5 kernels, and MP2 is a 2 x 2 max pool."""
        blocks = [f"{channels}C{self.kernel_size}-MP2" for channels in self.channels]
        return " -> ".join([f"{self.inputs}x{self.side}x{self.side}", *blocks, str(self.classes)])

    @property
    def maps(self) -> list[tuple[int, int, int]]:
        """The (channels, height, width) of each block's cells."""
        maps, side = [], self.side
        for channels in self.channels:
            side += 2 * self.padding - self.kernel_size + 1
            maps.append((channels, side, side))
            side //= 2
        return maps

    @cached_property
    def x(self) -> NDArray[np.bool_]:
        """(steps, batch, channels, height, width)"""
        return self.rng(0).random((self.steps, self.batch, self.inputs, self.side, self.side)) < self.density

    @cached_property
    def weights(self) -> dict[str, Array]:
        rng, weights, k = self.rng(2), {}, self.kernel_size
        spikes = self.x[:, 0].transpose(0, 2, 3, 1)  # one sample, as (time, height, width, channels)
        for i, (channels, side, _) in enumerate(self.maps):
            unit = _unit_weights(rng, k * k * spikes.shape[3], channels, spikes.mean()).reshape(k, k, -1, channels)
            padded = np.pad(spikes.astype(np.float32), [(0, 0), *[(self.padding, self.padding)] * 2, (0, 0)])
            drive = sum(padded[:, y : y + side, x : x + side] @ unit[y, x] for y, x in np.ndindex(k, k))
            gain = gain_for(drive[:, :16, :16], self.activity)
            weights[f"conv{i}"] = np.ascontiguousarray(_rounded(unit * gain).transpose(3, 2, 0, 1))
            half = side // 2
            spikes = fire(drive * gain)[:, : 2 * half, : 2 * half].reshape(-1, half, 2, half, 2, channels).any((2, 4))
        counts = spikes.sum(0)
        weights["out"] = (rng.standard_normal((counts.size, self.classes)) / np.linalg.norm(counts)).astype(np.float32)
        return weights


_SPEECH = {"inputs": 140, "hidden": (256, 256), "classes": 20, "density": 0.04}
_FRAMES = {"inputs": 2, "classes": 10, "density": 0.05}

WORKLOADS: dict[str, Delayed | Convolutional] = {
    workload.name: workload
    for workload in (
        Delayed(name="delays", longest=25, steps=100, batch=256, **_SPEECH),
        Delayed(name="long-25", longest=25, steps=1000, batch=32, **_SPEECH),
        Delayed(name="long-250", longest=250, steps=1000, batch=32, **_SPEECH),
        Convolutional(name="nmnist", side=34, channels=(12, 32), kernel_size=5, steps=20, batch=16, **_FRAMES),
        Convolutional(name="deep", side=64, channels=(64,) * 5, kernel_size=3, padding=1, steps=16, batch=4, **_FRAMES),
    )
}

SHORT_DELAYS, LONG_DELAYS = "long-25", "long-250"
"""Only snnfuse runs these two, which show how its time depends on the longest delay."""
