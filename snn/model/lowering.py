"""Lowers a graph to a kernel program, keeping only what a kind of call asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from snn.dynamics import Surrogate
from snn.dynamics.base import is_built_in
from snn.dynamics.probe import probe
from snn.dynamics.surrogates import default_surrogate
from snn.errors import SnnError
from snn.graph.elements import Population, Projection
from snn.graph.graph import Graph
from snn.graph.links import counts_ahead
from snn.graph.shapes import as_row
from snn.kernels import Dense, Group, Identity, Link, Program
from snn.kernels.links import Scatter
from snn.kernels.links.poisson import KEY_BYTES
from snn.kernels.program import Name, Tensors
from snn.model.delays import DelayedWeight, smoothing_states
from snn.model.dropout import Dropout, dropouts
from snn.model.formulas import Formulas
from snn.model.names import CLOCK, COUNT_MASK, DT, KEYS, SLOPE, SMOOTHING, Internal, Purpose
from snn.model.plan import Plan
from snn.model.plasticity import Terminals
from snn.model.shapes import ResultShapes
from snn.model.sizes import RunSize
from snn.model.steps import Cells, GroupStep, Part, Relay, Tally
from snn.model.stimuli import Current, currents
from snn.model.synapses import SynapseUse, synapse_uses


class Edit(NamedTuple):
    """What a program must know of an intervention on spikes."""

    population: str
    adds: bool
    cells: tuple[int, ...] | None


def _cells(
    graph: Graph,
    population: Population,
    uses: list[SynapseUse],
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


def _constants(cells: Cells, dt_ms: float, annealed_slope: bool) -> tuple[Tensors, tuple[Name, ...]]:
    """A group's fixed constants, and the names of its learned ones."""
    fixed: Tensors = {DT: torch.tensor(dt_ms, dtype=torch.float64)}
    fixed |= {Internal(Purpose.SURROGATE, name): value for name, value in cells.surrogate.tensors(dt_ms).items()}
    fixed |= cells.neuron.named(cells.population.neuron.tensors(dt_ms))
    learned: tuple[Name, ...] = cells.population.parameter_ids
    for use, part in cells.synapses:
        fixed |= part.named(use.first.synapse.tensors(dt_ms))
        learned += use.first.constant_ids
    if any(use.first.learned_delay for use, _ in cells.synapses):
        learned += (SMOOTHING,)
    if annealed_slope and cells.population.spiking:
        learned += (SLOPE,)
    return {
        name: as_row(x, cells.population.cell_shape, name) for name, x in fixed.items() if name not in learned
    }, learned


def make_plan(
    graph: Graph,
    surrogate: Surrogate | None,
    stopped: frozenset[str],
    record: Mapping[str, str],
    count: tuple[str, ...],
    masked_count: bool,
    edits: tuple[Edit, ...],
    no_grad: bool,
    spike_times: tuple[str, ...],
    dropout: bool,
    annealed_slope: bool,
    frozen: tuple[str, ...],
) -> Plan:
    """The plan for calls that record these signals by name, count these populations and edit spikes in this order.

    Groups have the id of their population, operation or input, and links that of their projection or operation.
    """
    formulas = Formulas(graph, stopped)
    outputs = {name: formulas.value(signal.id) for name, signal in graph.outputs.items()}
    recordings = {name: formulas.value(signal) for name, signal in record.items()}
    counts = {name: formulas.tally(Tally(f"{name}.spikes", COUNT_MASK if masked_count else None)) for name in count}
    recorded = [signal for signal in formulas.recorded if graph.origin(signal) not in graph.inputs]

    uses, injected = synapse_uses(graph, stopped, recorded), currents(graph)
    bodies: dict[str, Cells | Relay] = {
        p.id: _cells(graph, p, uses, surrogate, edits, injected) for p in graph.populations.values()
    }
    sizes = {p.id: p.size for p in graph.populations.values()}
    copies = dropouts(graph, dropout)
    links: dict[Any, Link] = {
        name: _link(graph, k, use.name, copies.get(k.id)) for use in uses for name, k in use.links.items()
    }
    widths: dict[Name, int] = {COUNT_MASK: 1, KEYS: KEY_BYTES}
    widths |= {x.signal.id: x.signal.width for x in graph.inputs.values()}
    counted = {k.id: graph.connectivity(k.weight) for k in graph.projections.values() if counts_ahead(graph, k)}
    widths |= {Internal(Purpose.COUNTS, name): background.targets for name, background in counted.items()}
    for current in injected:
        widths[current.name], links[current.name] = current.width, current.link
    plasticity = Terminals(graph, copies, frozen)
    links |= plasticity.links(links)
    for name, (signal, link, width) in plasticity.relays.items():
        bodies[name], sizes[name] = Relay(signal, link), width
    listed = tuple(f"{name}.spikes" for name in spike_times)
    emitted = {*recorded, *listed, *(link.source for link in links.values()), *(c.source for c in copies.values())}
    emitted |= plasticity.followed
    for copy in copies.values():
        if copy.source in widths:
            widths[copy.signal] = widths[copy.source]
        elif copy.mask:
            widths[copy.mask] = graph.signals[copy.source].width
            links[copy.mask] = Link(copy.mask, graph.origin(copy.source), kind=Identity())
    for op in reversed(list(graph.operations.values())):  # each is declared after its source
        if op.signal.id in emitted or any(tally.signal == op.signal.id for tally in formulas.tallies):
            bodies[op.id], sizes[op.id] = Relay(op.signal.id, op.id), op.signal.width
            kind = op.link_kind(graph.signals[op.source]) or Dense()
            links[op.id] = Link(op.source, op.id, kind=kind)
            emitted.add(op.source)
    for tally in formulas.tallies:
        owner = graph.origin(tally.signal)
        if owner in graph.inputs:
            bodies[owner], sizes[owner] = Relay(tally.signal, owner), widths[tally.signal]
            links[owner] = Link(tally.signal, owner, kind=Identity())
        if tally.mask:
            links[Internal(Purpose.MASK, (tally.mask, owner))] = Link(tally.mask, owner, kind=Identity())

    groups, steps = {}, {}
    for name, body in bodies.items():
        tallies = tuple(tally for tally in formulas.tallies if graph.origin(tally.signal) == name)
        signals = tuple(s for s in graph.signals if s in emitted and s not in widths and graph.origin(s) == name)
        sent = tuple(copy for copy in copies.values() if copy.source in signals)
        signals += tuple(copy.signal for copy in sent)
        terminals = tuple(plasticity.of_group.get(name, ()))
        signals += tuple(signal for terminal in terminals for signal in terminal.signals)
        signals += (plasticity.relays[name].signal,) if name in plasticity.relays else ()
        fixed, learned = Tensors(), tuple[Name, ...]()
        states: tuple[Name, ...] = tuple(state for terminal in terminals for state in terminal.states)
        if isinstance(body, Cells):
            fixed, learned = _constants(body, graph.dt_ms, annealed_slope)
            parts = (body.neuron, *(part for _, part in body.synapses))
            states = (*(f"{part.owner}.{state}" for part in parts for state in part.states), *states)
            states += tuple(state for use, _ in body.synapses for state in smoothing_states(use.first))
            states += tuple(body.held)
            for source in filter(None, (body.noise, *(link for link, _ in body.edits))):
                widths[source], links[source] = sizes[name], Link(source, name, kind=Identity())
        states += tuple(state for tally in tallies for state in tally.states)
        for terminal in terminals:
            fixed |= {DT: torch.tensor(graph.dt_ms, dtype=torch.float64)} | terminal.fixed
            learned += terminal.learned
        custom = (isinstance(body, Cells) and body.custom) or not all(is_built_in(type(t.model)) for t in terminals)
        steps[name] = GroupStep(name, body, states, signals, tallies, stopped, no_grad, sent, terminals)
        groups[name] = Group(sizes[name], steps[name], states, signals, fixed, learned, custom)
    for index, edit in enumerate(edits):
        if edit.cells:
            source, scatter = Internal(Purpose.SPIKE_EDIT, index), Scatter(np.array(edit.cells), sizes[edit.population])
            widths[source], links[source] = len(edit.cells), Link(source, edit.population, kind=scatter)
    if len({state for group in groups.values() for state in group.states}) < sum(
        len(g.states) for g in groups.values()
    ):
        raise SnnError(f"network {graph.name!r}: two state variables have one id; rename an element that has a '.'")

    linked = {link.source for link in links.values()}
    inputs = {name: width for name, width in widths.items() if name in linked} or {CLOCK: 1}
    program = Program(inputs, groups, links, tuple(recorded), listed)
    owners: dict[Any, Any] = {**graph.operations, **{name: k for use in uses for name, k in use.links.items()}}
    return Plan(
        graph,
        program,
        steps,
        {name: owners[name] for name in program.weight_shapes},
        outputs,
        recordings,
        counts,
        tuple(signal for signal in formulas.recorded if signal not in recorded),
        tuple(name for name, body in bodies.items() if isinstance(body, Cells) and body.noise),
        RunSize(graph, record),
        {name: DelayedWeight(graph, k) for use in uses for name, k in use.links.items() if k.learned_delay},
        ResultShapes.of(graph, program, record, {copy.signal: copy.source for copy in copies.values()}),
        copies,
        tuple(injected),
        tuple(counted),
    )
