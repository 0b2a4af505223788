"""Changes to one run. Spikes are altered after the cell's update, so its voltage is untouched."""

from dataclasses import dataclass
from typing import Any

from snn.errors import SnnError
from snn.graph.elements import Population, PopulationSlice
from snn.graph.graph import Graph
from snn.graph.slices import choose
from snn.settings import checked_seed
from snn.units import as_regular, scalar


def _set_subject(change: "DropSpikes | AddPoissonSpikes") -> None:
    """Turns a population or a slice, given in place of an id, into the id and the cells."""
    subject: Any = change.population_id
    cells: Any = change.cells
    what = f"the cells of {type(change).__name__}({getattr(subject, 'id', subject)!r})"
    if isinstance(subject, PopulationSlice):
        if cells is not None:
            raise SnnError(f"{what}: give a slice or cells=, not both")
        subject, cells = subject.population, subject.cells.indices
    if cells is not None:
        cells = as_regular(cells, what)
        if cells.ndim != 1 or not cells.size or cells.dtype.kind not in "iu" or cells.min() < 0:
            raise SnnError(f"{what}: expected a row of one or more non-negative indices, got {change.cells!r}")
        object.__setattr__(change, "cells", tuple(cells.tolist()))
    object.__setattr__(change, "population_id", subject.id if isinstance(subject, Population) else subject)


@dataclass(frozen=True)
class DropSpikes:
    """Removes each spike of a population, or of a slice, with this probability."""

    population_id: str
    probability: float
    seed: int | None = None
    """By default it follows the membrane noise: a model draws afresh in each call, and `simulate` takes 0."""
    cells: tuple[int, ...] | None = None
    """The cells that it acts on; by default all. A slice in place of `population_id` sets both."""

    def __post_init__(self) -> None:
        _set_subject(self)
        what = f"the probability of DropSpikes({self.population_id!r})"
        object.__setattr__(self, "probability", scalar(self.probability, "1", what))
        if not 0 <= self.probability <= 1:
            raise SnnError(f"{what}: expected a value from 0 to 1, got {self.probability:g}")

    def chance(self, dt_ms: float) -> float:
        """Of acting on one cell in one step."""
        return self.probability


@dataclass(frozen=True)
class AddPoissonSpikes:
    """Adds spikes to each cell of a population, or of a slice, at this rate."""

    population_id: str
    rate_hz: float
    seed: int | None = None
    """By default it follows the membrane noise: a model draws afresh in each call, and `simulate` takes 0."""
    cells: tuple[int, ...] | None = None
    """The cells that it acts on; by default all. A slice in place of `population_id` sets both."""

    def __post_init__(self) -> None:
        _set_subject(self)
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


@dataclass(frozen=True)
class FreezeWeights:
    """Keeps a plastic projection's weights as they are. Its traces still follow the spikes."""

    projection_id: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "projection_id", getattr(self.projection_id, "id", self.projection_id))


SpikeEdit = DropSpikes | AddPoissonSpikes
Intervention = SpikeEdit | ScaleProjection | FreezeWeights


def check_spiking(graph: Graph, population: str, what: str) -> None:
    """Refuses anything but the id of a spiking population."""
    if (
        not isinstance(population, str)
        or population not in graph.populations
        or not graph.populations[population].spiking
    ):
        known = [name for name, cells in graph.populations.items() if cells.spiking]
        hint = "; for a slice's spikes, use net.expose or SpikeTimes.select" if str(population).endswith("]") else ""
        raise SnnError(f"{what}: expected one of the spiking populations {known}, got {population!r}{hint}")


def check_intervention(graph: Graph, change: Intervention) -> None:
    """Refuses an intervention that does not fit the graph."""
    if isinstance(change, ScaleProjection):
        if change.projection_id not in graph.projections:
            known = list(graph.projections)
            raise SnnError(f"ScaleProjection: expected one of the projections {known}, got {change.projection_id!r}")
        if change.projection_id in graph.plastic:
            raise SnnError(
                f"ScaleProjection: {change.projection_id!r} is plastic, so its weights are state; scale those instead"
            )
    elif isinstance(change, FreezeWeights):
        if change.projection_id not in list(graph.plastic):
            known = list(graph.plastic)
            raise SnnError(
                f"FreezeWeights: expected one of the plastic projections {known}, got {change.projection_id!r}"
            )
    elif isinstance(change, DropSpikes | AddPoissonSpikes):
        check_spiking(graph, change.population_id, type(change).__name__)
        if change.cells is not None:
            choose(list(change.cells), (graph.populations[change.population_id].size,), None, change.population_id)
        if change.seed is not None:
            checked_seed(change.seed, f"the seed of {change}")
        if change.chance(graph.dt_ms) > 1:
            raise SnnError(f"{change}: more than one spike a step; at most {1000 / graph.dt_ms:g} Hz fits this dt")
    else:
        raise SnnError(f"expected a DropSpikes, AddPoissonSpikes, ScaleProjection or FreezeWeights, got {change!r}")
