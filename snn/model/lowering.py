"""Lowers a graph to a kernel program, keeping only what a kind of call asks for."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from snn.dynamics import Surrogate
from snn.dynamics.base import is_built_in
from snn.errors import SnnError
from snn.graph.graph import Graph
from snn.graph.shapes import as_row
from snn.kernels import Group, Program
from snn.kernels.program import Name, Tensors
from snn.model.delays import DelayedWeight, smoothing_states
from snn.model.formulas import Formulas
from snn.model.layout import Layout
from snn.model.names import COUNT_MASK, DT, SLOPE, SMOOTHING, Internal, Purpose
from snn.model.plan import Plan
from snn.model.shapes import ResultShapes
from snn.model.sizes import RunSize
from snn.model.steps import Cells, GroupStep, Tally
from snn.model.synapses import synapse_uses
from snn.model.wishes import Wishes


def make_plan(
    graph: Graph, surrogate: Surrogate | None, stopped: frozenset[str], record: Mapping[str, str], wishes: Wishes
) -> Plan:
    """The plan for calls with these wishes. `record` gives the signal behind each name of a recording."""
    formulas, mask = Formulas(graph, stopped), COUNT_MASK if wishes.masked_count else None
    outputs = {name: formulas.value(signal.id) for name, signal in graph.outputs.items()}
    recordings = {name: formulas.value(signal) for name, signal in record.items()}
    read_out = set(formulas.tallies)
    counts = {name: formulas.tally(Tally(f"{name}.spikes", mask)) for name in wishes.count}
    counters = set() if mask else formulas.tallies.keys() - read_out  # a mask does go on the tape
    recorded = tuple(signal for signal in formulas.recorded if graph.origin(signal) not in graph.inputs)
    listed = tuple(f"{name}.spikes" for name in wishes.spike_times)

    uses = synapse_uses(graph, stopped, recorded)
    layout = Layout(graph, surrogate, uses, (*recorded, *listed), tuple(formulas.tallies), wishes)
    steps = {name: _step(layout, name, formulas.tallies, stopped, wishes.no_grad) for name in layout.bodies}
    states = [state for step in steps.values() for state in step.states]
    if len(set(states)) < len(states):
        raise SnnError(f"network {graph.name!r}: two state variables have one id; rename an element that has a '.'")
    groups = {name: _group(step, layout.sizes[name], graph.dt_ms, wishes, counters) for name, step in steps.items()}
    program = Program(layout.inputs, groups, layout.links, recorded, listed)

    projections = {name: k for use in uses for name, k in use.links.items()}
    owners: dict[Any, Any] = {**graph.operations, **projections}
    return Plan(
        graph=graph,
        program=program,
        steps=steps,
        owners={name: owners[name] for name in program.weight_shapes},
        outputs=outputs,
        recordings=recordings,
        counts=counts,
        returned_inputs=tuple(signal for signal in formulas.recorded if signal not in recorded),
        noisy=tuple(name for name, body in layout.bodies.items() if isinstance(body, Cells) and body.noise),
        size_limit=RunSize(graph, record),
        delayed_weights={name: DelayedWeight(graph, k) for name, k in projections.items() if k.learned_delay},
        shapes=ResultShapes.of(graph, program, record, {copy.signal: copy.source for copy in layout.copies.values()}),
        dropouts=layout.copies,
        currents=tuple(layout.currents),
        counted=layout.counted,
    )


def _step(layout: Layout, name: str, tallies: Iterable[Tally], stopped: frozenset[str], no_grad: bool) -> GroupStep:
    """The step of one group, with the signals that it emits and the states that it keeps."""
    graph, body, plasticity = layout.graph, layout.bodies[name], layout.plasticity
    tallies = tuple(tally for tally in tallies if graph.origin(tally.signal) == name)
    terminals = tuple(plasticity.of_group.get(name, ()))

    computed = (signal for signal in graph.signals if signal not in layout.widths and graph.origin(signal) == name)
    signals = tuple(signal for signal in computed if signal in layout.emitted)
    sent = tuple(copy for copy in layout.copies.values() if copy.source in signals)
    signals += tuple(copy.signal for copy in sent)
    signals += tuple(signal for terminal in terminals for signal in terminal.signals)
    signals += (plasticity.relays[name].signal,) if name in plasticity.relays else ()

    # The internal states come last, since a run that continues takes the others from its state and starts these again.
    states: tuple[Name, ...] = tuple(state for terminal in terminals for state in terminal.states)
    if isinstance(body, Cells):
        parts = (body.neuron, *(part for _, part in body.synapses))
        states = (*(f"{part.owner}.{state}" for part in parts for state in part.states), *states)
        states += tuple(state for use, _ in body.synapses for state in smoothing_states(use.first))
        states += tuple(body.held)
    states += tuple(state for tally in tallies for state in tally.states)
    return GroupStep(name, body, states, signals, tallies, stopped, no_grad, sent, terminals)


def _group(step: GroupStep, size: int, dt_ms: float, wishes: Wishes, counters: set[Tally]) -> Group:
    """A step with its constants. `counters` are the program's tallies that only `count=` asks for."""
    fixed, learned, custom = Tensors(), tuple[Name, ...](), False
    if isinstance(step.body, Cells):
        fixed, learned = _constants(step.body, dt_ms, wishes.annealed_slope)
        custom = step.body.custom
    for terminal in step.terminals:
        fixed |= {DT: torch.tensor(dt_ms, dtype=torch.float64)} | terminal.fixed
        learned += terminal.learned
        custom |= not is_built_in(type(terminal.model))
    return Group(
        size, step, step.states, step.signals, fixed, learned, custom, len(counters.intersection(step.tallies))
    )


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
