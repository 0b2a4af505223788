"""The networks, weights and inputs that every system runs, as NumPy arrays.

Weights lie on a binary grid, so a sum of them is exact in float32 whatever order a system adds them in. Systems then
differ only by the rounding of the neuron update, which seldom flips a spike.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

SLOPE = 1.0
"""The usual surrogate's derivative is k / (1 + k|u|)^2. At k = 1 SpikingJelly and snnTorch have it built in."""

DERIVATIVES = {
    "fast sigmoid": lambda u, k: k / (1 + k * abs(u)) ** 2,
    "boxcar": lambda u, k: k * (abs(u) < 0.5 / k),
    "triangle": lambda u, k: k * (1 - k * abs(u)).clip(min=0),
}
"""Each surrogate at a distance `u` above the threshold and a slope `k`, for the arrays of PyTorch and of JAX."""


def on_grid(values: NDArray, bits: int) -> Array:
    return (np.round(values * 2.0**bits) / 2.0**bits).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    inputs: int
    steps: int
    batch: int
    density: float | None
    """The share of inputs that spike in a step. None gives continuous input."""
    classes: int = 0
    seed: int = 0

    dt_ms: ClassVar[float]
    modes: ClassVar[tuple[str, ...]] = ("train", "infer")
    tolerance: ClassVar[float] = 0.01
    """How far the losses of two systems may differ. After one flipped spike, a sample's trajectories part."""

    @property
    def seconds(self) -> float:
        return self.steps * self.dt_ms / 1000

    @property
    def weights(self) -> dict[str, Array]:
        """[source, target] matrices by projection name."""
        raise NotImplementedError

    @property
    def shape(self) -> str:
        raise NotImplementedError

    def rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    @cached_property
    def x(self) -> NDArray:
        """(steps, batch, inputs): bool spikes, or float32 if continuous."""
        return _draw(self.rng(0), self.steps, self.batch, self.inputs, self.density)

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        return self.rng(1).integers(max(self.classes, 1), size=self.batch)

    def describe(self) -> str:
        drive = "continuous input" if self.density is None else f"{100 * self.density:.2g}% input"
        return f"{self.shape}, T {self.steps}, B {self.batch}, {drive}"


def _draw(rng: np.random.Generator, steps: int, batch: int, width: int, density: float | None) -> NDArray:
    if density is None:
        return on_grid(rng.standard_normal((steps, batch, width), np.float32), 4)
    return np.stack([rng.random((batch, width), np.float32) < density for _ in range(steps)])


@dataclass(frozen=True, kw_only=True)
class Lif(Workload):
    """Layers of `v = 0.9 v + x W + s R`, with threshold 1 and reset to 0, under a spike-rate readout.

    Layer i has the weights `in{i}` and, if recurrent, `rec{i}`. The readout's are `out`.
    """

    sizes: tuple[int, ...]
    recurrent: bool
    activity: float = 0.025
    """The share of cells meant to fire in a step; input weights are scaled to give about that."""
    surrogate: str = "fast sigmoid"
    """One of `DERIVATIVES`. Its slope is 1, which is also our default for each."""

    dt_ms = 1.0
    decay: ClassVar[float] = 0.9
    threshold: ClassVar[float] = 1.0

    @property
    def shape(self) -> str:
        layers = [f"{size} recurrent" if self.recurrent else str(size) for size in self.sizes]
        return " -> ".join([str(self.inputs), *layers, str(self.classes)]) + f", {self.surrogate}" * self.is_compact

    @property
    def modes(self) -> tuple[str, ...]:
        return ("train",) if self.is_compact else Workload.modes  # a surrogate plays no part in inference

    @property
    def is_compact(self) -> bool:
        """Whether the surrogate derivative is zero away from the threshold."""
        return self.surrogate != Lif.surrogate

    @cached_property
    def weights(self) -> dict[str, Array]:
        rng, weights = self.rng(2), {}
        width, density = self.inputs, self.density
        for i, size in enumerate(self.sizes):
            spread = math.sqrt(width * (density or 1))
            unit = on_grid(rng.standard_normal((width, size)) + (0.05 + 2 * self.activity) / spread, 8)
            drive = _draw(rng, min(self.steps, 250), 8, width, density).astype(np.float32) @ unit[:, :128]
            weights[f"in{i}"] = on_grid(unit * gain_for(drive, self.activity), 14)
            if self.recurrent:  # weak enough that gradients stay bounded over long runs
                weights[f"rec{i}"] = on_grid(rng.normal(0, 0.2 / math.sqrt(size), (size, size)), 14)
            width, density = size, self.activity
        rate_hz = 1000 * self.activity / self.dt_ms
        weights["out"] = (rng.standard_normal((width, self.classes)) / rate_hz / math.sqrt(width)).astype(np.float32)
        return weights


def fire(drive: Array) -> NDArray[np.bool_]:
    """The spikes of unconnected `Lif` cells under `drive`, whose first axis is time."""
    v, spikes = np.zeros_like(drive[0]), np.empty(drive.shape, bool)
    for t, step in enumerate(drive):
        v = Lif.decay * v + step
        spikes[t] = v >= 1
        v[spikes[t]] = 0
    return spikes


def gain_for(drive: Array, activity: float) -> float:
    """The factor on `drive` at which unconnected `Lif` cells fire at `activity`, by bisection."""
    low, high = 1e-4, 1e2
    for _ in range(12):
        gain = math.sqrt(low * high)
        low, high = (gain, high) if np.count_nonzero(fire(drive * gain)) < activity * drive.size else (low, gain)
    return gain


@dataclass(frozen=True, kw_only=True)
class Adaptive(Lif):
    """`Lif` layers whose threshold rises with each spike, with both time constants learned per cell."""

    tau_mem_ms: ClassVar[float] = 10.0
    tau_adapt_ms: ClassVar[float] = 100.0
    increment: ClassVar[float] = 0.0625

    @property
    def time_constants(self) -> dict[str, Array]:
        starts = {"tau_mem": self.tau_mem_ms, "tau_adapt": self.tau_adapt_ms}
        return {f"{k}{i}": np.full(n, tau, np.float32) for i, n in enumerate(self.sizes) for k, tau in starts.items()}

    @property
    def shape(self) -> str:
        return f"{super().shape}, adaptive"


@dataclass(frozen=True)
class Cell:
    """A conductance-based LIF cell, advanced by exponential Euler. Units: nF, uS, mV."""

    capacitance: float
    leak: float
    held_steps: int
    damping: float = 1.0

    rest: ClassVar[float] = -65.0
    threshold: ClassVar[float] = -50.0
    inhibitory_reversal: ClassVar[float] = -80.0
    floor: ClassVar[float] = -200.0


@dataclass(frozen=True, kw_only=True)
class Circuit(Workload):
    """Excitatory and inhibitory conductance cells. Weights `a_b` run from a to b; from cells, they take a step."""

    n_e: int
    n_i: int

    dt_ms = 0.1
    e_cell: ClassVar[Cell]
    i_cell: ClassVar[Cell]
    tau_ampa_ms: ClassVar[float]
    tau_gaba_ms: ClassVar[float]

    @property
    def shape(self) -> str:
        return f"{self.inputs} -> {self.n_e} E + {self.n_i} I" + (f" -> {self.classes}" if self.classes else "")

    @property
    def decays(self) -> tuple[float, float]:
        """What a step leaves of an excitatory and of an inhibitory conductance."""
        return math.exp(-self.dt_ms / self.tau_ampa_ms), math.exp(-self.dt_ms / self.tau_gaba_ms)


@dataclass(frozen=True, kw_only=True)
class Ping(Circuit):
    """The PING loop under a mean-voltage readout, whose integrator subtracts 1 on reaching 1."""

    e_cell = Cell(1.0, 0.05, held_steps=12, damping=80.0)
    i_cell = Cell(0.5, 0.1, held_steps=6, damping=80.0)
    tau_ampa_ms = 2.0
    tau_gaba_ms = 9.0
    tau_readout_ms: ClassVar[float] = 2.0
    readout_slope: ClassVar[float] = 5.0

    @cached_property
    def weights(self) -> dict[str, Array]:
        rng = self.rng(2)

        def draw(mean: float, std: float, sources: int, targets: int) -> Array:
            return on_grid(rng.normal(mean, std, (sources, targets)).clip(0) / sources, 19)

        spread = 8 * np.arange(1, self.classes + 1, dtype=np.float32)  # so that the loss depends on the firing rates
        return {
            "x_E": draw(0.6, 0.6, self.inputs, self.n_e),
            "E_I": draw(1.0, 0.1, self.n_e, self.n_i),
            "I_E": draw(1.0, 0.1, self.n_i, self.n_e),
            "out": draw(5.0, 4.0, self.n_e, self.classes) * spread,
        }


@dataclass(frozen=True, kw_only=True)
class Balanced(Circuit):
    """A sparse network after Vogels and Abbott (2005), driven by Poisson input. Its "loss" is its mean rate in Hz."""

    connectivity: float = 0.02

    modes = ("infer",)
    tolerance = 0.15  # it is chaotic: scaling the input weights by 1.0001 moves the rate by up to 5%
    e_cell = i_cell = Cell(0.2, 0.01, held_steps=50)
    tau_ampa_ms = 5.0
    tau_gaba_ms = 10.0
    excitation: ClassVar[float] = 6 / 1024
    inhibition: ClassVar[float] = 69 / 1024

    @property
    def size(self) -> int:
        return self.n_e + self.n_i

    @cached_property
    def sources(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The excitatory and the inhibitory sources of each cell, as (cells, fan-in) indices; E cells come first."""
        rng = self.rng(3)

        def draw(pool: NDArray) -> NDArray[np.int32]:
            fan_in = round(len(pool) * self.connectivity)
            rows = [rng.choice(pool[pool != cell], fan_in, replace=False) for cell in range(self.size)]
            return np.sort(rows).astype(np.int32)

        return draw(np.arange(self.n_e)), draw(np.arange(self.n_e, self.size))

    @cached_property
    def input_matrix(self) -> Array:
        return ((self.rng(2).random((self.inputs, self.size)) < 0.1) * self.excitation).astype(np.float32)

    @cached_property
    def matrix(self) -> Array:
        """The recurrent weights of all cells, [source, target]."""
        matrix = np.zeros((self.size, self.size), np.float32)
        for sources, weight in zip(self.sources, (self.excitation, self.inhibition), strict=True):
            matrix[sources, np.arange(self.size)[:, None]] = weight
        return matrix

    @cached_property
    def weights(self) -> dict[str, Array]:
        rows = {"x": self.input_matrix, "E": self.matrix[: self.n_e], "I": self.matrix[self.n_e :]}
        columns = {"E": slice(self.n_e), "I": slice(self.n_e, None)}
        return {f"{a}_{b}": rows[a][:, columns[b]].copy() for a in rows for b in columns}


WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Ping(name="ping", inputs=784, n_e=256, n_i=64, classes=10, steps=2000, batch=32, density=0.01),
        Lif(name="rlif", inputs=700, sizes=(256,), recurrent=True, classes=20, steps=250, batch=64, density=0.04),
        Lif(name="lif", inputs=700, sizes=(256,), recurrent=False, classes=20, steps=250, batch=64, density=0.04),
        Lif(name="wide", inputs=700, sizes=(1024,), recurrent=True, classes=20, steps=250, batch=64, density=0.04),
        Adaptive(
            name="adaptive", inputs=700, sizes=(128, 128), recurrent=True, classes=20, steps=250, batch=64, density=0.04
        ),
        Balanced(name="ei", inputs=200, n_e=3200, n_i=800, steps=2000, batch=1, density=0.002),
        Lif(name="tiny", inputs=16, sizes=(32,), recurrent=True, classes=4, steps=50, batch=4, density=0.1),
    )
}
WORKLOADS |= {
    f"{name}-{surrogate}": replace(WORKLOADS[name], name=f"{name}-{surrogate}", surrogate=surrogate)
    for surrogate in ("boxcar", "triangle")
    for name in ("rlif", "wide")
}
