"""Changes to one run. Spikes are altered after the cell's update, so its voltage is untouched."""

from dataclasses import dataclass

from snn.errors import SnnError
from snn.graph.graph import Graph
from snn.settings import checked_seed
from snn.units import scalar


@dataclass(frozen=True)
class DropSpikes:
    """Removes each spike of a population with this probability."""

    population_id: str
    probability: float
    seed: int | None = None
    """By default it follows the membrane noise: a model draws afresh in each call, and `simulate` takes 0."""

    def __post_init__(self) -> None:
        what = f"the probability of DropSpikes({self.population_id!r})"
        object.__setattr__(self, "probability", scalar(self.probability, "1", what))
        if not 0 <= self.probability <= 1:
            raise SnnError(f"{what}: expected a value from 0 to 1, got {self.probability:g}")

    def chance(self, dt_ms: float) -> float:
        """Of acting on one cell in one step."""
        return self.probability


@dataclass(frozen=True)
class AddPoissonSpikes:
    """Adds spikes to each cell of a population at this rate."""

    population_id: str
    rate_hz: float
    seed: int | None = None
    """By default it follows the membrane noise: a model draws afresh in each call, and `simulate` takes 0."""

    def __post_init__(self) -> None:
        what = f"the rate of AddPoissonSpikes({self.population_id!r})"
        object.__setattr__(self, "rate_hz", scalar(self.rate_hz, "Hz", what, bare=True))
        if self.rate_hz < 0:
            raise SnnError(f"{what}: expected a non-negative value, got {self.rate_hz:g}")

    def chance(self, dt_ms: float) -> float:
        """Of acting on one cell in one step."""
        return self.rate_hz * dt_ms / 1000


@dataclass(frozen=True)
class ScaleProjection:
    """Multiplies a projection's weights."""

    projection_id: str
    factor: float

    def __post_init__(self) -> None:
        what = f"the factor of ScaleProjection({self.projection_id!r})"
        object.__setattr__(self, "factor", scalar(self.factor, "1", what))
        if self.factor < 0:
            raise SnnError(f"{what}: expected a non-negative value, got {self.factor:g}")


Intervention = DropSpikes | AddPoissonSpikes | ScaleProjection


def check_spiking(graph: Graph, population: str, what: str) -> None:
    """Refuses anything but the id of a spiking population."""
    if (
        not isinstance(population, str)
        or population not in graph.populations
        or not graph.populations[population].spiking
    ):
        known = [name for name, cells in graph.populations.items() if cells.spiking]
        raise SnnError(f"{what}: expected one of the spiking populations {known}, got {population!r}")


def check_intervention(graph: Graph, change: Intervention) -> None:
    """Refuses an intervention that does not fit the graph."""
    if isinstance(change, ScaleProjection):
        if change.projection_id not in graph.projections:
            known = list(graph.projections)
            raise SnnError(f"ScaleProjection: expected one of the projections {known}, got {change.projection_id!r}")
    elif isinstance(change, DropSpikes | AddPoissonSpikes):
        check_spiking(graph, change.population_id, type(change).__name__)
        if change.seed is not None:
            checked_seed(change.seed, f"the seed of {change}")
        if change.chance(graph.dt_ms) > 1:
            raise SnnError(f"{change}: more than one spike a step; at most {1000 / graph.dt_ms:g} Hz fits this dt")
    else:
        raise SnnError(f"expected a DropSpikes, AddPoissonSpikes or ScaleProjection, got {change!r}")
