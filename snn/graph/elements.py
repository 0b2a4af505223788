"""The parts of a network, as frozen data. They refer to each other by id."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from snn.dynamics import Neuron, Synapse
from snn.errors import SnnError
from snn.graph.codec import NOT_STORED, Stored, digest, encode
from snn.graph.connectivity import Connectivity, from_parameter_entries
from snn.graph.convolution import Convolution, Pooling
from snn.graph.delays import Delays, steps_around
from snn.graph.shapes import CellShape
from snn.graph.sparse import Background, Sparse
from snn.graph.weights import Bounds, Initializer
from snn.kernels import Interpolated, LinkKind
from snn.storage import check_size

Shape = tuple[str | int, ...]
"""("time", "batch", *cells), ("batch", *cells), or ("time", "batch") for a mask."""

SYNAPSE_UNITS = {"current": "nA", "conductance": "uS", "jump": "mV"}
LEARNED_DELAY_BYTES = 12
"""For each connection: the parameter, and a call's copy of it beside the weight."""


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

    @property
    def id(self) -> str:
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

    @property
    def constant_ids(self) -> tuple[str, ...]:
        """Its synapse's learnable constants, and its bias."""
        return *(f"{self.id}.{name}" for name in self.synapse.learnable), *([self.bias] if self.bias else [])

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        """Its weight, then its `constant_ids`. A learned delay is left out, since it needs a learning rate in ms."""
        return self.weight, *self.constant_ids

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


@dataclass(frozen=True)
class Operation(Element, stored_as="Operation"):
    """A map of a signal: linear, pool, reduce_sum, reduce_mean, select_final, cumulative_sum or duration_normalise."""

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

    @property
    def signal(self) -> Signal:
        return Signal(self.id, "value", self.shape, self.unit, self.signal_type, network=self.network)

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        return (self.weight,) if self.weight else ()

    def describe(self) -> str:
        """Its kind, with the window of a pool."""
        return self.pooling.describe() if self.pooling else self.kind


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


@dataclass(frozen=True, eq=False)
class Connections:
    """A projection's connections, in the order of its weight. For a matrix, those that exist, row by row."""

    sources: Tensor
    targets: Tensor
    delays_ms: Tensor
    """As they run: in whole steps, unless they are learned."""

    def __len__(self) -> int:
        return len(self.sources)


@dataclass(frozen=True, eq=False)
class Graph(Stored, stored_as="Graph"):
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
        return operation is None or (operation.kind in ("linear", "pool") and self.is_stepwise(operation.source))

    def connectivity(self, weight: str) -> Connectivity:
        """The connections of the weight that has this parameter id."""
        connectivity = self.parameters[weight].connectivity
        if connectivity is None:
            raise SnnError(f"{weight!r} is a constant, not a weight")
        return connectivity

    def link(self, projection_id: str) -> tuple[int, LinkKind]:
        """A projection's shortest delay in steps, and its kind of link. The first call draws them, for all models."""
        if projection_id not in self._links:
            projection = self.projections[projection_id]
            connectivity, steps = self.connectivity(projection.weight), projection.delay_steps
            kind: LinkKind | None = None
            if projection.delays:
                rows = connectivity.rows()
                steps, beyond = projection.delays.steps(rows, self.dt_ms)
                kind = None if beyond is None else connectivity.sparse_kind(rows, beyond)
            elif projection.learned_delay:
                spread = self.delay_limits(projection)[1] - steps
                kind = Interpolated(connectivity.sparse_kind(connectivity.rows(), None), spread)
            self._links.setdefault(projection_id, (steps, kind or connectivity.link_kind()))
        return self._links[projection_id]

    @cached_property
    def _links(self) -> dict[str, tuple[int, LinkKind]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle makes its links again."""
        return {name: value for name, value in vars(self).items() if name != "_links"}

    def projection_from_cells(self, projection_id: str | Projection) -> Projection:
        """The projection that a user named, which must not be a Poisson background."""
        name = getattr(projection_id, "id", projection_id)
        if not isinstance(name, str) or name not in self.projections:
            raise SnnError(f"expected one of the projections {list(self.projections)}, got {name!r}")
        if self.projections[name].source is None:
            raise SnnError(f"{name!r} is a Poisson background, which has no cells as its sources")
        return self.projections[name]

    def connections(self, projection_id: str | Projection, learned_ms: np.ndarray | None = None) -> Connections:
        """Lists a projection's connections, as new tensors on the CPU. `learned_ms` is its parameter of delays."""
        projection = self.projection_from_cells(projection_id)
        name, connectivity = projection.id, self.connectivity(projection.weight)
        check_size(f"a list of the connections of projection {name!r}", 24 * connectivity.count)
        if projection.learned_delay:
            if learned_ms is None:
                raise SnnError(f"the delays of {name!r} are learned, so only a model has them; use Model.connections")
            ends = connectivity.ends()
            if learned_ms.ndim == 2:
                learned_ms = np.broadcast_to(learned_ms, (connectivity.sources, connectivity.targets))[ends]
            return Connections(*map(torch.from_numpy, (*ends, learned_ms.astype(np.float64))))
        steps = np.full(connectivity.count, float(projection.delay_steps))
        if projection.delays:
            rows = connectivity.rows()
            steps[:], beyond = projection.delays.steps(rows, self.dt_ms)
            if beyond is not None:  # a matrix is in the order of its rows already
                is_reordered = rows.places is not None and len(connectivity.weight_shape) == 1
                steps[rows.places if is_reordered else slice(None)] += beyond
        steps *= self.dt_ms
        return Connections(*map(torch.from_numpy, (*connectivity.ends(), steps)))

    def delay_limits(self, projection: Projection) -> tuple[int, int]:
        """The range of steps that a projection's delays lie in. This draws nothing."""
        if projection.learned_delay:
            return steps_around(*self.delay_bounds(projection.learned_delay), self.dt_ms)
        return projection.delays.limits(self.dt_ms) if projection.delays else (projection.delay_steps,) * 2

    def delay_bounds(self, parameter_id: str) -> tuple[float, float]:
        """The range, in ms, that a learned delay stays in."""
        return (self.parameters[parameter_id].constraint or Bounds()).limits

    @cached_property
    def learned_delays(self) -> tuple[str, ...]:
        """The ids of the parameters that are delays."""
        return tuple(k.learned_delay for k in self.projections.values() if k.learned_delay)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        graph = super().from_record(record)
        weighted: list[Projection | Operation] = [*graph.projections.values(), *graph.operations.values()]
        for element in weighted:
            if element.weight:
                joined = graph.connectivity(element.weight)
                sources = graph.signals[element.source].width if element.source else joined.sources
                widths = sources, element.signal.width
                if (joined.sources, joined.targets) != widths:
                    raise SnnError(f"{element.id!r} joins the widths {widths}, which {element.weight!r} does not")
        for k in graph.projections.values():
            if (k.source is None) != isinstance(graph.connectivity(k.weight), Background):
                raise SnnError(f"projection {k.id!r} must have either a source or a Poisson background")
            if k.delays:
                k.delays.check(graph.connectivity(k.weight), graph.dt_ms, f"the delay of projection {k.id!r}")
        graph._check_shapes()
        # A few bytes of a file can ask for any number of connections that are drawn from a rule.
        if any(isinstance(w.connectivity, Sparse) for w in graph.parameters.values()):
            size = weights_size(graph.parameters, graph.projections, graph.dt_ms)
            check_size(f"the connections of network {graph.name!r}", size)
        return graph

    def _check_shapes(self) -> None:
        """Refuses a stored graph whose shapes, windows or learned delays contradict each other."""

        def require(holds: bool, name: str) -> None:
            if not holds:
                raise SnnError(f"the shapes or bounds that are stored for {name!r} do not fit together")

        for population in self.populations.values():
            require(
                math.prod(population.cell_shape) == population.size and min(population.cell_shape) > 0, population.id
            )
        for op in self.operations.values():
            require((op.kind == "pool") == bool(op.pooling), op.id)
            if op.pooling:
                pooling = Pooling.checked(op.pooling.operation, op.pooling.size, op.pooling.stride, repr(op.id))
                source = self.signals[op.source].cell_shape
                require(pooling.out_shape(source, repr(op.id)) == op.signal.cell_shape, op.id)
        for k in self.projections.values():
            joined, cells = self.connectivity(k.weight), self.populations[k.target].cell_shape
            require(k.signal.cell_shape == cells, k.id)
            require(not k.bias or self.parameters[k.bias].shape in (cells, cells[:1]), k.id)
            if k.learned_delay:
                low, high = self.delay_bounds(k.learned_delay)
                require(0 <= low < high < math.inf and k.delay_steps == self.delay_limits(k)[0], k.id)
                require(self.parameters[k.learned_delay].shape in (joined.weight_shape, (joined.sources, 1)), k.id)
                require(not isinstance(joined, Convolution | Background), k.id)

    @cached_property
    def digest(self) -> str:
        """Identifies the graph and its arrays, as "sha256:...". A graph that was loaded has the digest of its file."""
        return digest(encode(self)[0])

    @cached_property
    def fresh_digest(self) -> str:
        """The digest that compiling this network now would give.

        It differs from `digest` only if a user's model has gained a keyword since the graph was stored.
        """
        return digest(encode(self, fresh=True)[0])

    def has_digest(self, recorded: str) -> bool:
        """Whether this is the graph for which a run recorded that digest."""
        return recorded == self.digest or recorded == self.fresh_digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self.digest == other.digest or self.fresh_digest == other.fresh_digest)

    def __hash__(self) -> int:
        return hash((self.name, *self.parameters))


def weights_size(parameters: Mapping[str, Parameter], projections: Mapping[str, Projection], dt_ms: float) -> int:
    """About how many bytes a network's weights, connections and delays take, once they are drawn."""
    delays = {k.weight: k.delays.itemsize(dt_ms) for k in projections.values() if k.delays}
    delays |= {k.weight: LEARNED_DELAY_BYTES for k in projections.values() if k.learned_delay}
    return sum(w.connectivity.size(delays.get(w.id, 0)) for w in parameters.values() if w.connectivity)
