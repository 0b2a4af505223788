"""The constants of the simulated circuits, which every peer's script reads. Units: ms, mV, pA, nS, pF and Hz."""

import math
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from typing import ClassVar

import numpy as np
import scipy.sparse

DT_MS = 0.1


def steps_in(duration_ms: float) -> int:
    return round(duration_ms / DT_MS)


@dataclass(frozen=True, kw_only=True)
class TwoPopulations:
    """Four excitatory cells for each inhibitory one, and four excitatory inputs for each inhibitory one."""

    cells: int
    indegree: int
    seed: int = 0

    tolerance: ClassVar[float]
    """How far the mean rates of two systems may differ. Each draws its own network and its own noise."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"E": self.cells * 4 // 5, "I": self.cells // 5}

    @property
    def indegrees(self) -> dict[str, int]:
        return {"E": self.indegree * 4 // 5, "I": self.indegree // 5}

    def connections(self, source: str) -> scipy.sparse.csr_array:
        """Which cells each cell of `source` reaches, for a peer that is given its connections.

        They are ordered by source, so that a spike reads adjacent memory. As in NEST, a pair may repeat.
        """
        rng = np.random.default_rng([self.seed, ord(source)])
        indegree, size = self.indegrees[source], self.sizes[source]
        sources = rng.integers(size, size=self.cells * indegree, dtype=np.int32)
        starts = np.arange(self.cells + 1, dtype=np.int32) * indegree
        return scipy.sparse.csc_array((np.ones(len(sources), bool), sources, starts), (size, self.cells)).tocsr()


@dataclass(frozen=True, kw_only=True)
class Brunel(TwoPopulations):
    """Model A of Brunel (2000). The defaults are its asynchronous irregular regime."""

    cells: int = 12_500
    indegree: int = 1250
    g: float = 5.0
    eta: float = 2.0

    tolerance = 0.05
    tau_mem = 20.0
    threshold = 20.0
    reset = 10.0
    refractory = 2.0
    jump = 0.1
    delay = 1.5
    background_sources = 1000

    @property
    def background_hz(self) -> float:
        """The rate of each background source. At eta = 1 their mean alone brings a cell to threshold."""
        return 10 * self.eta

    @property
    def background_bounds(self) -> list[float]:
        """The cumulative distribution of a step's background spikes: a uniform number passes that many of these."""
        mean = self.background_sources * self.background_hz * DT_MS / 1000
        cumulative = accumulate(math.exp(-mean) * mean**k / math.factorial(k) for k in count())
        return list(takewhile(lambda bound: bound < 1 - 1e-7, cumulative))

    @property
    def jumps(self) -> dict[str, float]:
        return {"E": self.jump, "I": -self.g * self.jump}

    def describe(self) -> str:
        return f"Brunel, {self.cells:,} cells of {self.indegree:,} inputs, g {self.g:g}, eta {self.eta:g}"


@dataclass(frozen=True, kw_only=True)
class VogelsAbbott(TwoPopulations):
    """The conductance network of Vogels and Abbott (2005), with delays of one step.

    A constant current keeps it active for any seed and size. Voltages start uniform between rest and threshold.
    """

    cells: int = 4000
    indegree: int = 80

    tolerance = 0.1
    capacitance = 200.0
    leak = 10.0
    rest = -60.0
    threshold = -50.0
    refractory = 5.0
    current = 200.0
    weights: ClassVar = {"E": 6.0, "I": 67.0}
    taus: ClassVar = {"E": 5.0, "I": 10.0}
    reversals: ClassVar = {"E": 0.0, "I": -80.0}

    def starting_voltages(self) -> np.ndarray:
        return np.random.default_rng(self.seed).uniform(self.rest, self.threshold, self.cells).astype(np.float32)

    def describe(self) -> str:
        return f"Vogels-Abbott, {self.cells:,} conductance cells of {self.indegree} inputs, {self.current:g} pA drive"


@dataclass(frozen=True)
class Layer:
    """One population of the microcircuit."""

    cells: int
    background_sources: int
    voltage_mean: float
    voltage_sd: float
    published_hz: float
    probabilities: tuple[float, ...]
    """Of a connection from each population, in their order."""


@dataclass(frozen=True, kw_only=True)
class Microcircuit:
    """The cortical microcircuit of Potjans and Diesmann (2014), with Poisson background."""

    scale: float = 1.0
    """The share of cells and of connections that is kept. A smaller circuit fires at other rates."""
    seed: int = 0

    tolerance = 0.1
    capacitance = 250.0
    tau_mem = 10.0
    tau_syn = 0.5
    rest = -65.0
    threshold = -50.0
    refractory = 2.0
    unit_weight = 87.81
    background_hz = 8.0
    layers: ClassVar = {
        "L23E": Layer(20683, 1600, -68.28, 5.36, 0.903, (0.1009, 0.1689, 0.0437, 0.0818, 0.0323, 0, 0.0076, 0)),
        "L23I": Layer(5834, 1500, -63.16, 4.57, 2.965, (0.1346, 0.1371, 0.0316, 0.0515, 0.0755, 0, 0.0042, 0)),
        "L4E": Layer(21915, 2100, -63.33, 4.74, 4.414, (0.0077, 0.0059, 0.0497, 0.1350, 0.0067, 0.0003, 0.0453, 0)),
        "L4I": Layer(5479, 1900, -63.45, 4.94, 5.876, (0.0691, 0.0029, 0.0794, 0.1597, 0.0033, 0, 0.1057, 0)),
        "L5E": Layer(4850, 2000, -63.11, 4.94, 7.569, (0.1004, 0.0622, 0.0505, 0.0057, 0.0831, 0.3726, 0.0204, 0)),
        "L5I": Layer(1065, 1900, -61.66, 4.55, 8.633, (0.0548, 0.0269, 0.0257, 0.0022, 0.06, 0.3158, 0.0086, 0)),
        "L6E": Layer(
            14395, 2900, -66.72, 5.46, 1.105, (0.0156, 0.0066, 0.0211, 0.0166, 0.0572, 0.0197, 0.0396, 0.2252)
        ),
        "L6I": Layer(2948, 2100, -61.43, 4.48, 7.829, (0.0364, 0.001, 0.0034, 0.0005, 0.0277, 0.008, 0.0658, 0.1443)),
    }

    @property
    def sizes(self) -> dict[str, int]:
        return {name: round(layer.cells * self.scale) for name, layer in self.layers.items()}

    @property
    def totals(self) -> dict[tuple[str, str], int]:
        """The number of connections of each projection, by source and target. Both ends are drawn uniformly."""
        sizes = {name: layer.cells for name, layer in self.layers.items()}
        return {
            (source, target): round(self.scale * math.log1p(-p) / math.log1p(-1 / (sizes[source] * sizes[target])))
            for target, layer in self.layers.items()
            for source, p in zip(self.layers, layer.probabilities, strict=True)
            if p
        }

    def weight(self, source: str, target: str) -> float:
        """The mean. The standard deviation is a tenth of it, and a weight keeps its sign."""
        return self.unit_weight * (-4 if source.endswith("I") else 2 if (source, target) == ("L4E", "L23E") else 1)

    def delay(self, source: str) -> float:
        """The mean. The standard deviation is half of it, and a delay is at least one step."""
        return 0.75 if source.endswith("I") else 1.5

    def describe(self) -> str:
        cells, connections = sum(self.sizes.values()), sum(self.totals.values())
        return f"Cortical microcircuit, {cells:,} cells, {connections / 1e6:.1f} million connections, Poisson drive"


Circuit = Brunel | VogelsAbbott | Microcircuit
