"""The layout of a kernel program: its inputs, the body of each group, and the links between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snn.dynamics import Surrogate
from snn.dynamics.probe import probe
from snn.dynamics.surrogates import default_surrogate
from snn.graph.elements import Population, Projection
from snn.graph.graph import Graph
from snn.graph.links import counts_ahead
from snn.kernels import Dense, Identity, Link
from snn.kernels.links import Scatter
from snn.kernels.links.poisson import KEY_BYTES
from snn.kernels.program import Name
from snn.model.dropout import Dropout, dropouts
from snn.model.names import CLOCK, COUNT_MASK, KEYS, Internal, Purpose
from snn.model.plasticity import Terminals
from snn.model.steps import Cells, Part, Relay, Tally
from snn.model.stimuli import Current, currents
from snn.model.synapses import SynapseUse
from snn.model.wishes import Edit, Wishes


class Layout:
    """Groups have the id of their population, operation or input, and links that of their projection or operation.

    The order in which links are added is that in which a group sums them, so it decides the last bits of a result.
    """

    def __init__(
        self,
        graph: Graph,
        surrogate: Surrogate | None,
        uses: Sequence[SynapseUse],
        returned: Sequence[str],
        tallies: Sequence[Tally],
        wishes: Wishes,
    ) -> None:
        """`returned` names the signals that the call wants at every step, as recordings or as spike times."""
        self.graph, self.currents, self.copies = graph, currents(graph), dropouts(graph, wishes.dropout)
        self.plasticity = Terminals(graph, self.copies, wishes.frozen)
        self.counted = tuple(k.id for k in graph.projections.values() if counts_ahead(graph, k))
        """The backgrounds whose counts are inputs."""
        cells = {
            p.id: _cells(graph, p, uses, surrogate, wishes.edits, self.currents) for p in graph.populations.values()
        }
        self.bodies: dict[str, Cells | Relay] = dict(cells)
        self.sizes = {p.id: p.size for p in graph.populations.values()}
        self.widths: dict[Name, int] = {COUNT_MASK: 1, KEYS: KEY_BYTES}
        """Of everything that a call can give the program as an input."""
        self.widths |= {x.signal.id: x.signal.width for x in graph.inputs.values()}
        self.links: dict[Any, Link] = {}
        self._add_projections(uses)
        self.emitted: set[Name] = {*returned, *self.plasticity.followed}
        """The signals that are read outside the step that computes them."""
        self.emitted |= {reader.source for reader in self.links.values()} | {c.source for c in self.copies.values()}
        self._add_dropout()
        self._add_operations(tallies)
        self._add_tallies(tallies)
        self._add_draws(cells, wishes.edits)

    @property
    def inputs(self) -> dict[Name, int]:
        """The width of each input that a link reads. A program without any gets one that only counts its steps."""
        linked = {link.source for link in self.links.values()}
        return {name: width for name, width in self.widths.items() if name in linked} or {CLOCK: 1}

    def _add_relay(self, group: str, signal: str, link: Name, size: int) -> None:
        self.bodies[group], self.sizes[group] = Relay(signal, link), size

    def _add_projections(self, uses: Sequence[SynapseUse]) -> None:
        """With the backgrounds, the injected currents and what plasticity needs."""
        graph = self.graph
        for use in uses:
            self.links |= {name: _link(graph, k, use.name, self.copies.get(k.id)) for name, k in use.links.items()}
        for name in self.counted:
            self.widths[Internal(Purpose.COUNTS, name)] = graph.connectivity(graph.projections[name].weight).targets
        for current in self.currents:
            self.widths[current.name], self.links[current.name] = current.width, current.link
        self.links |= self.plasticity.links(self.links)
        for name, relayed in self.plasticity.relays.items():
            self._add_relay(name, *relayed)

    def _add_dropout(self) -> None:
        """The copy of an input is an input too. A group copies its own signal, and gets the mask for that."""
        for copy in self.copies.values():
            if copy.source in self.widths:
                self.widths[copy.signal] = self.widths[copy.source]
            elif copy.mask:
                self.widths[copy.mask] = self.graph.signals[copy.source].width
                self.links[copy.mask] = Link(copy.mask, self.graph.origin(copy.source), kind=Identity())

    def _add_operations(self, tallies: Sequence[Tally]) -> None:
        """Those that something reads at each step."""
        for op in reversed(list(self.graph.operations.values())):  # each is declared after its source
            if op.signal.id in self.emitted or any(tally.signal == op.signal.id for tally in tallies):
                self._add_relay(op.id, op.signal.id, op.id, op.signal.width)
                self.links[op.id] = Link(op.source, op.id, kind=op.link_kind(self.graph.signals[op.source]) or Dense())
                self.emitted.add(op.source)

    def _add_tallies(self, tallies: Sequence[Tally]) -> None:
        """A group for each input that is summed over time, and a link for each mask."""
        for tally in tallies:
            owner = self.graph.origin(tally.signal)
            if owner in self.graph.inputs:
                self._add_relay(owner, tally.signal, owner, self.widths[tally.signal])
                self.links[owner] = Link(tally.signal, owner, kind=Identity())
            if tally.mask:
                self.links[Internal(Purpose.MASK, (tally.mask, owner))] = Link(tally.mask, owner, kind=Identity())

    def _add_draws(self, cells: Mapping[str, Cells], edits: Sequence[Edit]) -> None:
        """The inputs that bring membrane noise, and the spikes to add or drop."""
        for name, body in cells.items():
            for source in filter(None, (body.noise, *(link for link, _ in body.edits))):
                self.widths[source], self.links[source] = self.sizes[name], Link(source, name, kind=Identity())
        for index, edit in enumerate(edits):
            if edit.cells:
                source = Internal(Purpose.SPIKE_EDIT, index)
                scatter = Scatter(np.array(edit.cells), self.sizes[edit.population])
                self.widths[source], self.links[source] = len(edit.cells), Link(source, edit.population, kind=scatter)


def _cells(
    graph: Graph,
    population: Population,
    uses: Sequence[SynapseUse],
    surrogate: Surrogate | None,
    edits: tuple[Edit, ...],
    injected: list[Current],
) -> Cells:
    incoming = [use for use in uses if use.first.target == population.id]
    incoming.sort(key=lambda use: use.first.port)  # excitation first, so that inhibition is subtracted, never negated
    return Cells(
        population,
        Part.of(population.id, population.neuron),
        tuple((use, Part.of(use.name, use.first.synapse)) for use in incoming),
        surrogate or default_surrogate(population.neuron, graph.dt_ms),
        Internal(Purpose.NOISE, population.id) if "noise" in probe(population.neuron).reads else None,
        tuple((Internal(Purpose.SPIKE_EDIT, i), e.adds) for i, e in enumerate(edits) if e.population == population.id),
        tuple(current for current in injected if current.injection.target == population.id),
    )


def _link(graph: Graph, projection: Projection, drive: str, copy: Dropout | None) -> Link:
    drawn = Internal(Purpose.COUNTS, projection.id) if counts_ahead(graph, projection) else KEYS
    source = copy.signal if copy else projection.source or drawn
    return Link(source, projection.target, *graph.link(projection.id), drive)
