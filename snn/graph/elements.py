"""The parts of a network, as frozen data. They refer to each other by id."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from snn.dynamics import Neuron, Plasticity, Synapse, TsodyksMarkram
from snn.errors import SnnError
from snn.graph.codec import NOT_STORED, Stored
from snn.graph.connectivity import Connectivity, from_parameter_entries
from snn.graph.convolution import Pooling
from snn.graph.delays import Delays
from snn.graph.shapes import CellShape
from snn.graph.slices import Slice, choose, label
from snn.graph.stimuli import Stimulus
from snn.graph.weights import Bounds, Initializer
from snn.kernels import LinkKind
from snn.units import scalar

Shape = tuple[str | int, ...]
"""("time", "batch", *cells), ("batch", *cells), or ("time", "batch") for a mask."""

SYNAPSE_UNITS = {"current": "nA", "conductance": "uS", "jump": "mV"}


@dataclass(frozen=True, eq=False)
class Element(Stored):
    """Something that belongs to one network. A compiled graph's elements belong to none."""

    network: object = field(default=None, compare=False, repr=False, kw_only=True, metadata=NOT_STORED)


@dataclass(frozen=True)
class Signal(Element, stored_as="Signal", keys={"variable": "port"}):
    """A value that an input, population, projection or operation produces."""

    owner: str
    variable: str
    """Which of its owner's values it is, such as "spikes" or "current". An input or an operation has one, "value"."""
    shape: Shape
    unit: str
    signal_type: str
    """"spikes", "voltage", "continuous" or "mask"."""
    cells: Slice | None = field(default=None, metadata=NOT_STORED)
    """The part of its owner's value that it is. A graph holds no such signal, but an operation that selects it."""

    __iter__ = None  # or Python would iterate over it by indexing

    def __getitem__(self, key: Any) -> "Signal":
        """Some of its cells or channels, chosen as in NumPy, as one row."""
        cells = choose(key, self.cell_shape, self.cells, self.id)
        axes = (axis for axis in self.shape if isinstance(axis, str))
        return replace(self, shape=(*axes, len(cells) if cells else self.width), cells=cells)

    @property
    def id(self) -> str:
        return f"{self.owner}{label(self.cells)}.{self.variable}"

    @property
    def whole_id(self) -> str:
        """The id of the signal that it is a slice of, or else its own."""
        return f"{self.owner}.{self.variable}"

    @property
    def signal(self) -> "Signal":
        return self

    @property
    def cell_shape(self) -> CellShape:
        """Its axes after time and batch."""
        return tuple(axis for axis in self.shape if not isinstance(axis, str))

    @property
    def width(self) -> int:
        """The number of values in one step of one sample."""
        return math.prod(self.cell_shape)

    @property
    def is_sequence(self) -> bool:
        return self.shape[0] == "time"


class SignalLike(Protocol):
    """A signal, or something that stands for one, such as a readout."""

    @property
    def signal(self) -> Signal: ...


@dataclass(frozen=True)
class Port(Element):
    """Where a projection ends: the "excitatory" or "inhibitory" side of a population."""

    population: str
    name: str
    cells: Slice | None = None


@dataclass(frozen=True)
class Input(Element, stored_as="Input"):
    """Data that each run supplies."""

    id: str
    shape: Shape
    signal_type: str
    unit: str

    @property
    def signal(self) -> Signal:
        return Signal(self.id, "value", self.shape, self.unit, self.signal_type, network=self.network)


@dataclass(frozen=True)
class Population(Element, stored_as="Population", keys={"signal_names": "ports"}):
    """Cells of one model. Whatever its step returns is a signal: `.spikes`, `.voltage`, `.recovery` and so on."""

    id: str
    size: int
    neuron: Neuron
    signal_names: tuple[str, ...]
    shape: CellShape | None = None
    """None if the cells form one row."""

    @property
    def cell_shape(self) -> CellShape:
        return self.shape or (self.size,)

    def __getattr__(self, name: str) -> Signal:
        if name not in vars(self).get("signal_names", ()):
            raise AttributeError(f"population {vars(self).get('id')!r} has no {name!r}")
        return self._signal(name)

    __iter__ = None  # or Python would iterate over it by indexing

    def __getitem__(self, key: Any) -> "Population | PopulationSlice":
        """Some of its cells, chosen as in NumPy."""
        cells = choose(key, self.cell_shape, None, self.id)
        return PopulationSlice(self, cells) if cells else self

    def _signal(self, name: str) -> Signal:
        if name not in self.signal_names:
            raise SnnError(f"population {self.id!r} has no {name}; its signals are {', '.join(self.signal_names)}")
        unit, signal_type = self.neuron.units.get(name, "1"), "continuous"
        if name == "spikes":
            unit, signal_type = "spike", "spikes"
        elif name.endswith("voltage"):
            unit, signal_type = "mV", "voltage"
        return Signal(self.id, name, ("time", "batch", *self.cell_shape), unit, signal_type, network=self.network)

    @property
    def signals(self) -> tuple[Signal, ...]:
        return tuple(map(self._signal, self.signal_names))

    @property
    def spiking(self) -> bool:
        return "spikes" in self.signal_names

    @property
    def spikes(self) -> Signal:
        return self._signal("spikes")

    @property
    def voltage(self) -> Signal:
        return self._signal("voltage")

    @property
    def excitatory(self) -> Port:
        return Port(self.id, "excitatory", network=self.network)

    @property
    def inhibitory(self) -> Port:
        return Port(self.id, "inhibitory", network=self.network)

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        """Its learnable constants."""
        return tuple(f"{self.id}.{name}" for name in self.neuron.learnable)


@dataclass(frozen=True, repr=False)
class PopulationSlice:
    """Some cells of a population, as one row. It has the population's signals and ports."""

    population: Population
    cells: Slice

    __iter__ = None

    def __repr__(self) -> str:
        return self.id

    def __getitem__(self, key: Any) -> "Population | PopulationSlice":
        cells = choose(key, (self.size,), self.cells, self.id)
        return PopulationSlice(self.population, cells) if cells else self.population

    def __getattr__(self, name: str) -> Any:
        whole = getattr(self.population, name) if "population" in vars(self) else None
        if isinstance(whole, Signal):
            return replace(whole, shape=("time", "batch", self.size), cells=self.cells)
        if isinstance(whole, Port):
            return replace(whole, cells=self.cells)
        raise AttributeError(f"a slice of a population has no {name!r}")

    @property
    def id(self) -> str:
        return self.population.id + self.cells.label

    @property
    def size(self) -> int:
        return len(self.cells)


@dataclass(frozen=True)
class Injection(Element, stored_as="Injection"):
    """A current that is injected into a population."""

    id: str
    target: str
    """A population id."""
    stimulus: Stimulus
    cells: Slice | None
    """None for all of the target's."""


@dataclass(frozen=True)
class Projection(Element, stored_as="Projection"):
    """Weighted, delayed connections from a signal, through a synapse, to a port."""

    id: str
    source: str | None
    """A signal id, or None for the Poisson background of `net.poisson`."""
    target: str
    """A population id."""
    port: str
    """The side of the target: "excitatory" or "inhibitory"."""
    size: int
    """The target's."""
    synapse: Synapse
    weight: str
    """A parameter id."""
    delay_ms: float | None = None
    """As declared, if one time was given for all connections."""
    enabled: bool = True
    connection: str | None = None
    """"recurrent" on a cycle, otherwise "feedforward". The compiler sets it."""
    delay_steps: int = 0
    """As run. With `delays`, no connection's is shorter. The compiler sets it."""
    delays: Delays | None = None
    """A time for each connection, in place of `delay_ms`."""
    shape: CellShape | None = None
    """The target's."""
    bias: str | None = None
    """A parameter id."""
    learned_delay: str | None = None
    """A parameter id, in place of `delay_ms`."""
    dropout: float = 0.0
    """The chance of dropping each source at each step, in training mode."""
    source_cells: Slice | None = None
    """The slice of the source that it starts from. Its weight and its connectivity number only the slices' cells."""
    cells: Slice | None = None
    """The slice of the target that it reaches. Its synapse, and so its signal, spans the whole target all the same."""
    plasticity: Plasticity | None = None
    modulator: str | None = None
    """The id of a signal that the plasticity rule reads."""
    short_term: TsodyksMarkram | None = None

    @property
    def is_sliced(self) -> bool:
        return self.source_cells is not None or self.cells is not None

    @property
    def constant_ids(self) -> tuple[str, ...]:
        """Its synapse's learnable constants, and its bias."""
        return *(f"{self.id}.{name}" for name in self.synapse.learnable), *([self.bias] if self.bias else [])

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        """Its weight, then its constants. A learned delay is left out, since it needs a learning rate in ms."""
        short_term = self.short_term.learnable if self.short_term else ()
        return self.weight, *self.constant_ids, *(f"{self.id}.{name}" for name in short_term)

    @property
    def signal(self) -> Signal:
        """The synapse's output."""
        output = self.synapse.output
        shape: Shape = ("time", "batch", *(self.shape or (self.size,)))
        return Signal(self.id, output, shape, SYNAPSE_UNITS[output], "continuous", network=self.network)

    def __getattr__(self, name: str) -> Signal:
        if name not in SYNAPSE_UNITS or name != self.synapse.output:
            raise AttributeError(f"projection {vars(self).get('id')!r} has no {name!r}")
        return self.signal


def checked_dropout(value: Any, what: str) -> float:
    """The `dropout` of the projection that `what` names."""
    chance = scalar(value, "1", f"the dropout of {what}")
    if not 0 <= chance < 1:
        raise SnnError(f"the dropout of {what}: expected a chance from 0 to below 1, got {chance:g}")
    return chance


@dataclass(frozen=True)
class Operation(Element, stored_as="Operation"):
    """A map of a signal. Its `kind` is one of `capabilities.OPERATIONS`."""

    id: str
    kind: str
    source: str
    """A signal id."""
    shape: Shape
    unit: str
    weight: str | None = None
    """A parameter id."""
    mask: str | None = None
    """The signal id of a valid-time mask."""
    duration_s: float | None = None
    pooling: Pooling | None = None
    signal_type: str = "continuous"
    """The maximum of spikes is "spikes" too."""
    cells: Slice | None = None
    """What a "select" keeps."""

    def link_kind(self, source: Signal) -> LinkKind | None:
        """That of a pool or a select, which have no weight."""
        return self.pooling.link_kind(source.cell_shape) if self.pooling else self.cells.select if self.cells else None

    @property
    def signal(self) -> Signal:
        return Signal(self.id, "value", self.shape, self.unit, self.signal_type, network=self.network)

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        return (self.weight,) if self.weight else ()

    def describe(self) -> str:
        """Its kind, with the window of a pool or the cells of a select."""
        return self.pooling.describe() if self.pooling else self.kind + label(self.cells)


@dataclass(frozen=True, eq=False)
class Parameter(Element, stored_as="Parameter"):
    """A weight, laid out as its connectivity says, or else a learnable constant, a bias or a learned delay."""

    id: str
    shape: tuple[int, ...]
    unit: str
    initializer: Initializer | None
    """None asks the compiler for a default."""
    constraint: Bounds | None = None
    connectivity: Connectivity | None = field(default=None, metadata=NOT_STORED)
    """The connections of a weight. A constant has none."""
    trainable: bool = True
    is_constant: bool = False
    """Anything but a weight. Weight decay should spare it."""
    logarithmic: bool = False
    """Stored as its logarithm, so that it stays positive. The initialiser and constraint describe what is stored."""

    @property
    def count(self) -> int:
        """The number of values that take part in a run."""
        return self.connectivity.count if self.connectivity else math.prod(self.shape)

    def to_record(self) -> dict[str, Any]:
        entries = self.connectivity.parameter_entries() if self.connectivity else {}
        return super().to_record() | {"mask": None} | entries

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        rest = dict(record)
        mask, stored = rest.pop("mask"), rest.pop("connectivity", None)
        parameter = super().from_record(rest)
        if parameter.is_constant:
            return parameter
        connectivity = from_parameter_entries(parameter.shape, mask, stored)
        connectivity.check(f"parameter {parameter.id!r}")
        if connectivity.weight_shape != parameter.shape:
            raise SnnError(f"{parameter.id!r} has shape {parameter.shape}, which does not fit its connections")
        return replace(parameter, connectivity=connectivity)
