"""A compiled network as a whole: its elements by id, and what follows from them together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.codec import Stored, digest, encode
from snn.graph.connectivity import Connectivity
from snn.graph.convolution import Convolution, Pooling
from snn.graph.delays import steps_around
from snn.graph.elements import Injection, Input, Operation, Parameter, Population, Projection, Signal, checked_dropout
from snn.graph.links import make_link
from snn.graph.plasticity import PLASTIC_BYTES, check_plasticity
from snn.graph.sparse import Background, Sparse
from snn.graph.stimuli import Stimulus
from snn.graph.weights import Bounds
from snn.kernels import LinkKind
from snn.storage import check_size

LEARNED_DELAY_BYTES = 12
"""For each connection: the parameter, and a call's copy of it beside the weight."""


@dataclass(frozen=True, eq=False)
class Connections:
    """A projection's connections, in the order of its weight. For a matrix, those that exist, row by row.

    Cells have their numbers in the whole source and target, also in a projection between slices.
    """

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
    injections: Mapping[str, Injection] = field(default_factory=dict)

    @cached_property
    def stimuli(self) -> dict[str, tuple[Stimulus, str]]:
        """Each stimulus with its unit, by the id of its injection or background."""
        found = {name: (injection.stimulus, "nA") for name, injection in self.injections.items()}
        for k in self.projections.values():
            if isinstance(background := self.connectivity(k.weight), Background) and background.stimulus:
                found[k.id] = background.stimulus, "Hz"
        return found

    @cached_property
    def plastic(self) -> dict[str, Projection]:
        """The projections whose weights change during a run."""
        return {name: k for name, k in self.projections.items() if k.plasticity and k.enabled}

    @cached_property
    def samples(self) -> int | None:
        """The batch size of every run, if a stimulus has a value for each sample."""
        counts = {name: n for name, (x, unit) in self.stimuli.items() if (n := x.samples(self.dt_ms, unit)) > 1}
        if len(set(counts.values())) > 1:
            raise SnnError(f"the stimuli of network {self.name!r} are for different numbers of samples: {counts}")
        return next(iter(counts.values()), None)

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
        return operation is None or (
            operation.kind in ("linear", "pool", "select") and self.is_stepwise(operation.source)
        )

    def connectivity(self, weight: str) -> Connectivity:
        """The connections of the weight that has this parameter id."""
        connectivity = self.parameters[weight].connectivity
        if connectivity is None:
            raise SnnError(f"{weight!r} is a constant, not a weight")
        return connectivity

    def link(self, projection_id: str) -> tuple[int, LinkKind]:
        """A projection's shortest delay in steps, and its kind of link. The first call draws them, for all models."""
        if projection_id not in self._links:
            self._links.setdefault(projection_id, make_link(self, self.projections[projection_id]))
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
            return _numbered(projection, *ends, learned_ms.astype(np.float64))
        steps = np.full(connectivity.count, float(projection.delay_steps))
        if projection.delays:
            rows = connectivity.rows()
            steps[:], beyond = projection.delays.steps(rows, self.dt_ms)
            if beyond is not None:  # a matrix is in the order of its rows already
                is_reordered = rows.places is not None and len(connectivity.weight_shape) == 1
                steps[rows.places if is_reordered else slice(None)] += beyond
        steps *= self.dt_ms
        return _numbered(projection, *connectivity.ends(), steps)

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
        graph._check_slices_and_stimuli()
        weighted: list[Projection | Operation] = [*graph.projections.values(), *graph.operations.values()]
        for element in weighted:
            if element.weight:
                joined = graph.connectivity(element.weight)
                sources = graph.signals[element.source].width if element.source else joined.sources
                widths = sources, element.signal.width
                if isinstance(element, Projection):
                    widths = len(element.source_cells or ()) or sources, len(element.cells or ()) or element.size
                if (joined.sources, joined.targets) != widths:
                    raise SnnError(f"{element.id!r} joins the widths {widths}, which {element.weight!r} does not")
        for k in graph.projections.values():
            if (k.source is None) != isinstance(graph.connectivity(k.weight), Background):
                raise SnnError(f"projection {k.id!r} must have either a source or a Poisson background")
            checked_dropout(k.dropout, f"projection {k.id!r}")
            source, modulator = (graph.signals[name] if name else None for name in (k.source, k.modulator))
            check_plasticity(k, source, graph.populations[k.target], graph.connectivity(k.weight), modulator)
            if k.delays:
                k.delays.check(graph.connectivity(k.weight), graph.dt_ms, f"the delay of projection {k.id!r}")
        graph._check_shapes()
        # A few bytes of a file can ask for any number of connections that are drawn from a rule.
        if graph.plastic or any(isinstance(w.connectivity, Sparse) for w in graph.parameters.values()):
            size = weights_size(graph.parameters, graph.projections, graph.dt_ms)
            check_size(f"the connections of network {graph.name!r}", size)
        return graph

    def _check_slices_and_stimuli(self) -> None:
        """Refuses a stored graph whose slices or stimuli do not fit their cells."""
        slices = [(op.id, op.cells, self.signals[op.source].width) for op in self.operations.values()]
        for k in self.projections.values():
            slices += [(k.id, k.cells, k.size), (k.id, k.source_cells, self.signals[k.source].width if k.source else 0)]
        slices += [(x.id, x.cells, self.populations[x.target].size) for x in self.injections.values()]
        for name, cells, width in slices:
            if cells is not None:
                cells.check(width, repr(name))
        for x in self.injections.values():
            x.stimulus.check(len(x.cells or ()) or self.populations[x.target].size, self.dt_ms, "nA", repr(x.id))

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
            require((op.kind == "select") == bool(op.cells), op.id)
            require(not op.cells or op.signal.cell_shape == (len(op.cells),), op.id)
            if op.pooling:
                pooling = Pooling.checked(op.pooling.operation, op.pooling.size, op.pooling.stride, repr(op.id))
                source = self.signals[op.source].cell_shape
                require(pooling.out_shape(source, repr(op.id)) == op.signal.cell_shape, op.id)
        for k in self.projections.values():
            joined, cells = self.connectivity(k.weight), self.populations[k.target].cell_shape
            require(k.signal.cell_shape == cells, k.id)
            reached = (len(k.cells),) if k.cells else cells
            require(not k.bias or self.parameters[k.bias].shape in (reached, reached[:1]), k.id)
            require(not (k.is_sliced and isinstance(joined, Convolution)), k.id)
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


def _numbered(projection: Projection, sources: np.ndarray, targets: np.ndarray, delays_ms: np.ndarray) -> Connections:
    sides = (projection.source_cells, sources), (projection.cells, targets)
    ends = (cells.indices.astype(np.int64)[end] if cells else end for cells, end in sides)
    return Connections(*map(torch.from_numpy, (*ends, delays_ms)))


def weights_size(parameters: Mapping[str, Parameter], projections: Mapping[str, Projection], dt_ms: float) -> int:
    """About how many bytes a network's weights, connections and delays take, once they are drawn."""
    delays = {k.weight: k.delays.itemsize(dt_ms) for k in projections.values() if k.delays}
    delays |= {k.weight: LEARNED_DELAY_BYTES for k in projections.values() if k.learned_delay}
    delays |= {k.weight: PLASTIC_BYTES + delays.get(k.weight, 0) for k in projections.values() if k.plasticity}
    return sum(w.connectivity.size(delays.get(w.id, 0)) for w in parameters.values() if w.connectivity)
