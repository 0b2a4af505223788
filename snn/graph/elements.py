"""The parts of a network, as frozen data. They refer to each other by id."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from snn.dynamics import Neuron, Synapse
from snn.errors import SnnError
from snn.graph.weights import Bounds, Initializer

if TYPE_CHECKING:
    from snn.graph.network import Network

Shape = tuple[str | int, ...]
"""("time", "batch", width), ("batch", width), or ("time", "batch") for a mask."""

SYNAPSE_UNITS = {"current": "nA", "conductance": "uS", "jump": "mV"}


@dataclass(frozen=True, eq=False)
class Element:
    """Something that belongs to one network. A compiled graph's elements belong to none."""

    network: "Network | None" = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Signal(Element):
    """A value that an input, population, projection or operation produces."""

    owner: str
    port: str
    shape: Shape
    unit: str
    signal_type: str
    """"spikes", "voltage", "continuous" or "mask"."""

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.port}"

    @property
    def signal(self) -> "Signal":
        return self

    @property
    def width(self) -> int:
        return 1 if self.signal_type == "mask" else int(self.shape[-1])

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


@dataclass(frozen=True)
class Input(Element):
    """Data that each run supplies."""

    id: str
    shape: Shape
    signal_type: str
    unit: str

    @property
    def signal(self) -> Signal:
        return Signal(self.id, "value", self.shape, self.unit, self.signal_type, network=self.network)


@dataclass(frozen=True)
class Population(Element):
    """Cells of one model. Whatever its step returns is a signal: `.spikes`, `.voltage`, `.recovery` and so on."""

    id: str
    size: int
    neuron: Neuron
    ports: tuple[str, ...]
    """The names of its signals."""

    def __getattr__(self, port: str) -> Signal:
        if port not in vars(self).get("ports", ()):
            raise AttributeError(f"population {vars(self).get('id')!r} has no {port!r}")
        return self._signal(port)

    def _signal(self, port: str) -> Signal:
        if port not in self.ports:
            raise SnnError(f"population {self.id!r} has no {port}; its signals are {', '.join(self.ports)}")
        unit, signal_type = self.neuron.units.get(port, "1"), "continuous"
        if port == "spikes":
            unit, signal_type = "spike", "spikes"
        elif port.endswith("voltage"):
            unit, signal_type = "mV", "voltage"
        return Signal(self.id, port, ("time", "batch", self.size), unit, signal_type, network=self.network)

    @property
    def signals(self) -> tuple[Signal, ...]:
        return tuple(map(self._signal, self.ports))

    @property
    def spiking(self) -> bool:
        return "spikes" in self.ports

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


@dataclass(frozen=True)
class Projection(Element):
    """Weighted, delayed connections from a signal, through a synapse, to a port."""

    id: str
    source: str
    """A signal id."""
    target: str
    """A population id."""
    port: str
    size: int
    """The target's."""
    synapse: Synapse
    weight: str
    """A parameter id."""
    delay_ms: float | None = None
    """As declared."""
    enabled: bool = True
    connection: str | None = None
    """"recurrent" on a cycle, otherwise "feedforward". The compiler sets it."""
    delay_steps: int = 0
    """As run. The compiler sets it."""

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        """Its weight, then its synapse's learnable constants."""
        return self.weight, *(f"{self.id}.{name}" for name in self.synapse.learnable)

    @property
    def signal(self) -> Signal:
        """The synapse's output."""
        port = self.synapse.output
        shape = ("time", "batch", self.size)
        return Signal(self.id, port, shape, SYNAPSE_UNITS[port], "continuous", network=self.network)

    def __getattr__(self, port: str) -> Signal:
        if port not in SYNAPSE_UNITS or port != self.synapse.output:
            raise AttributeError(f"projection {vars(self).get('id')!r} has no {port!r}")
        return self.signal


@dataclass(frozen=True)
class Operation(Element):
    """A map of one signal: linear, reduce_sum, reduce_mean, select_final, cumulative_sum or duration_normalise."""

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

    @property
    def signal(self) -> Signal:
        return Signal(self.id, "value", self.shape, self.unit, "continuous", network=self.network)

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        return (self.weight,) if self.weight else ()


@dataclass(frozen=True, eq=False)
class Parameter(Element):
    """A weight matrix, as [source, target], or a learnable constant with one value per neuron."""

    id: str
    shape: tuple[int, ...]
    unit: str
    initializer: Initializer | None
    """None asks the compiler for a default."""
    constraint: Bounds | None = None
    mask: np.ndarray | None = None
    """Which connections exist."""
    trainable: bool = True
    is_constant: bool = False
    """A neuron's or synapse's constant, which weight decay should spare."""
    logarithmic: bool = False
    """Stored as its logarithm, so that it stays positive. The initialiser and constraint describe what is stored."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A compiled network. Each mapping is by id, in the order of declaration."""

    name: str
    dt_ms: float
    inputs: Mapping[str, Input]
    populations: Mapping[str, Population]
    projections: Mapping[str, Projection]
    operations: Mapping[str, Operation]
    parameters: Mapping[str, Parameter]
    outputs: Mapping[str, Signal]
    observables: Mapping[str, Signal]

    @cached_property
    def signals(self) -> dict[str, Signal]:
        """Every signal, by id."""
        single: list[Any] = [*self.inputs.values(), *self.projections.values(), *self.operations.values()]
        found = [signal for population in self.populations.values() for signal in population.signals]
        return {signal.id: signal for signal in (*found, *(element.signal for element in single))}

    def origin(self, signal: str) -> str:
        """The input, population or operation that computes a signal. A synapse is part of its target."""
        owner = self.signals[signal].owner
        return self.projections[owner].target if owner in self.projections else owner

    def is_stepwise(self, signal: str) -> bool:
        """Whether a signal exists at each step, inside the time loop, and so can feed a projection."""
        operation = self.operations.get(self.signals[signal].owner)
        return operation is None or (operation.kind == "linear" and self.is_stepwise(operation.source))

    @cached_property
    def digest(self) -> str:
        """Identifies the graph, its given arrays included, as "sha256:..."."""
        from snn.graph.codec import digest, encode

        return digest(encode(self)[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)
