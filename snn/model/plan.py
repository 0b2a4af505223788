"""Lowers a graph to a kernel program, keeping only what a kind of call asks for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snn.dynamics import Surrogate
from snn.dynamics.probe import probe
from snn.dynamics.surrogates import default_surrogate
from snn.errors import SnnError
from snn.graph.elements import Graph, Population, Projection
from snn.kernels import Group, Identity, Link, Program
from snn.kernels.links.poisson import KEY_BYTES
from snn.kernels.program import Name, Tensors
from snn.model.fingerprint import Fingerprint, fingerprint
from snn.model.names import CLOCK, COUNT_MASK, DT, KEYS, Internal, Purpose
from snn.model.sizes import RunSize
from snn.model.steps import Cells, GroupStep, Part, Relay, Tally
from snn.model.synapses import SynapseUse, synapse_uses


@dataclass(frozen=True)
class Results:
    """What operations are computed from, once the scan is done."""

    steps: int
    sequences: Mapping[str, Tensor]
    """Recorded signals and inputs."""
    tallies: Mapping[Internal, Tensor]
    weights: Mapping[str, Tensor]
    valid_steps: Mapping[str, Tensor]
    """(batch, 1), by mask."""
    computed: dict[str, Tensor] = field(default_factory=dict)


Formula = Callable[[Results], Tensor]


@dataclass(frozen=True, eq=False)
class Plan:
    """A program, and how to read a run's outputs, recordings and counts from its result."""

    graph: Graph
    program: Program
    steps: Mapping[str, GroupStep]
    owners: Mapping[Name, Any]
    """The projection or operation of each weighted link."""
    outputs: Mapping[str, Formula]
    recordings: Mapping[str, Formula]
    counts: Mapping[str, Formula]
    returned_inputs: tuple[str, ...]
    """Inputs that are needed whole."""
    noisy: tuple[str, ...]
    """The populations that read noise."""
    size_limit: RunSize
    starts: dict[tuple[str, torch.device, torch.dtype], Tensor] = field(default_factory=dict)
    constants: dict[tuple[str, torch.device, torch.dtype], Tensors] = field(default_factory=dict)

    def weights(self, parameters: Tensors) -> Tensors:
        """By link."""
        return {link: parameters[owner.weight] for link, owner in self.owners.items()}

    def fingerprints(self, *, backward: bool) -> list[Fingerprint]:
        """What the steps that a user wrote do at present. A plan must be made again once this changes."""
        groups, links = self.program.groups, self.program.drives
        return [
            fingerprint(g, self.steps[name], links[name], backward=backward)
            for name, g in groups.items()
            if g.numbers_vary
        ]

    @cached_property
    def _parameter_bytes(self) -> int:
        return 4 * sum(math.prod(parameter.shape) for parameter in self.graph.parameters.values())

    def size(self, steps: int, batch: int) -> int:
        """About how many bytes a call works on."""
        return steps * batch * self.program.step_bytes + self._parameter_bytes

    def start(self, name: Any, learned: Tensors, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A group's starting state, shaped (states, 1, size). It is made once, unless it may change."""
        key, group = (name, device, dtype), self.program.groups[name]
        if key in self.starts:
            return self.starts[key]
        like = torch.empty((), device=device, dtype=dtype)
        if key not in self.constants:
            with torch.inference_mode(False), torch.enable_grad():
                fixed = {k: value.to(like) for k, value in group.fixed.items()}
                marked = {k: like.new_ones(group.size).requires_grad_() for k in group.learned}
                start = self._stack(name, fixed | marked, like)
            if not start.requires_grad and not group.numbers_vary:
                return self.starts.setdefault(key, start)
            self.constants[key] = fixed
        return self._stack(name, self.constants[key] | learned, like)

    def _stack(self, name: str, constants: Tensors, like: Tensor) -> Tensor:
        group, values = self.program.groups[name], self.steps[name].body.initial(constants)
        zero = like.new_zeros(1, group.size)
        return torch.stack([zero + values.get(k, 0.0) for k in group.states]) if group.states else zero[None][:0]


class _Formulas:
    """Builds the formula for a signal, noting what the scan must record or tally for it."""

    def __init__(self, graph: Graph, stopped: frozenset[str]) -> None:
        self.graph, self.stopped = graph, stopped
        self.recorded: dict[str, None] = {}
        self.tallies: dict[Tally, None] = {}

    def value(self, signal: str) -> Formula:
        if self.graph.is_stepwise(signal):
            self.recorded[signal] = None
            return lambda run: run.sequences[signal]
        formula = self._stop(signal, self._operation(signal))

        def once(run: Results) -> Tensor:
            if signal not in run.computed:
                run.computed[signal] = formula(run)
            return run.computed[signal]

        return once

    def _stop(self, signal: str, formula: Formula) -> Formula:
        return (lambda run: formula(run).detach()) if signal in self.stopped else formula

    def _operation(self, signal: str) -> Formula:
        op, dt_s = self.graph.operations[self.graph.origin(signal)], self.graph.dt_ms / 1000
        if op.kind in ("reduce_sum", "reduce_mean", "select_final"):
            inner = self.tally(Tally(op.source, op.mask, last=op.kind == "select_final"))
        else:
            inner = self.value(op.source)

        def steps(run: Results) -> Tensor | int:
            return run.valid_steps[op.mask] if op.mask else run.steps

        formulas: dict[str, Formula] = {
            "linear": lambda run: inner(run) @ run.weights[str(op.weight)],
            "reduce_mean": lambda run: inner(run) / steps(run),
            "duration_normalise": lambda run: inner(run) / (steps(run) * dt_s),
            "cumulative_sum": lambda run: inner(run).cumsum(0),
        }
        return formulas.get(op.kind, inner)

    def tally(self, tally: Tally) -> Formula:
        op = self.graph.operations.get(self.graph.origin(tally.signal))
        if op is None:
            rounds = not tally.last and self.graph.signals[tally.signal].signal_type != "spikes"
            self.tallies[replace(tally, compensated=rounds)] = None
            name = tally.name
            return lambda run: run.tallies[name]
        if op.kind == "linear":  # sum first, and project once
            inner = self.tally(Tally(op.source, tally.mask, tally.last))
            return self._stop(tally.signal, lambda run: inner(run) @ run.weights[str(op.weight)])
        whole = self.value(tally.signal)
        if tally.last:
            return lambda run: whole(run)[-1]
        if isinstance(mask := tally.mask, str):
            self.recorded[mask] = None
            return lambda run: (whole(run) * run.sequences[mask][..., None]).sum(0)
        return lambda run: whole(run).sum(0)


def _cells(
    graph: Graph,
    population: Population,
    uses: list[SynapseUse],
    surrogate: Surrogate | None,
    edits: tuple[tuple[str, bool], ...],
) -> Cells:
    incoming = [use for use in uses if use.first.target == population.id]
    incoming.sort(key=lambda use: use.first.port)  # excitation first, so that inhibition is subtracted, never negated
    return Cells(
        population,
        Part.of(population.id, population.neuron),
        tuple((use, Part.of(use.name, use.first.synapse)) for use in incoming),
        surrogate or default_surrogate(population.neuron, graph.dt_ms),
        Internal(Purpose.NOISE, population.id) if "noise" in probe(population.neuron).reads else None,
        tuple((Internal(Purpose.SPIKE_EDIT, i), add) for i, (name, add) in enumerate(edits) if name == population.id),
    )


def _link(graph: Graph, projection: Projection, drive: str) -> Link:
    return Link(projection.source or KEYS, projection.target, *graph.link(projection.id), drive)


def _constants(cells: Cells, dt_ms: float) -> tuple[Tensors, tuple[str, ...]]:
    """A group's fixed constants, and the names of its learned ones."""
    fixed: Tensors = {DT: torch.tensor(dt_ms, dtype=torch.float64)}
    fixed |= {Internal(Purpose.SURROGATE, name): value for name, value in cells.surrogate.tensors(dt_ms).items()}
    fixed |= cells.neuron.named(cells.population.neuron.tensors(dt_ms))
    learned = cells.population.parameter_ids
    for use, part in cells.synapses:
        fixed |= part.named(use.first.synapse.tensors(dt_ms))
        learned += use.first.parameter_ids[1:]
    return {name: value for name, value in fixed.items() if name not in learned}, learned


def make_plan(
    graph: Graph,
    surrogate: Surrogate | None,
    stopped: frozenset[str],
    record: Mapping[str, str],
    count: tuple[str, ...],
    masked_count: bool,
    edits: tuple[tuple[str, bool], ...],
    no_grad: bool,
    spike_times: tuple[str, ...],
) -> Plan:
    """The plan for calls that record these signals by name, count these populations and edit spikes in this order.

    Groups have the id of their population, operation or input, and links that of their projection or operation.
    """
    formulas = _Formulas(graph, stopped)
    outputs = {name: formulas.value(signal.id) for name, signal in graph.outputs.items()}
    recordings = {name: formulas.value(signal) for name, signal in record.items()}
    counts = {name: formulas.tally(Tally(f"{name}.spikes", COUNT_MASK if masked_count else None)) for name in count}
    recorded = [signal for signal in formulas.recorded if graph.origin(signal) not in graph.inputs]

    uses = synapse_uses(graph, stopped, recorded)
    bodies: dict[str, Cells | Relay] = {
        p.id: _cells(graph, p, uses, surrogate, edits) for p in graph.populations.values()
    }
    sizes = {p.id: p.size for p in graph.populations.values()}
    links: dict[Any, Link] = {name: _link(graph, k, use.name) for use in uses for name, k in use.links.items()}
    widths: dict[Name, int] = {COUNT_MASK: 1, KEYS: KEY_BYTES}
    widths |= {x.signal.id: x.signal.width for x in graph.inputs.values()}
    listed = tuple(f"{name}.spikes" for name in spike_times)
    emitted = {*recorded, *listed, *(link.source for link in links.values())}
    for op in reversed(list(graph.operations.values())):  # each is declared after its source
        if op.signal.id in emitted:
            bodies[op.id], sizes[op.id] = Relay(op.signal.id, op.id), op.signal.width
            links[op.id] = Link(op.source, op.id)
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
        fixed, learned, states = Tensors(), tuple[str, ...](), tuple[Name, ...]()
        if isinstance(body, Cells):
            fixed, learned = _constants(body, graph.dt_ms)
            parts = (body.neuron, *(part for _, part in body.synapses))
            states = tuple(f"{part.owner}.{state}" for part in parts for state in part.states)
            for source in filter(None, (body.noise, *(link for link, _ in body.edits))):
                widths[source], links[source] = sizes[name], Link(source, name, kind=Identity())
        states += tuple(state for tally in tallies for state in tally.states)
        steps[name] = GroupStep(name, body, states, signals, tallies, stopped, no_grad)
        groups[name] = Group(
            sizes[name], steps[name], states, signals, fixed, learned, isinstance(body, Cells) and body.custom
        )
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
    )
