"""The step function of one kernel group: synapses, then the neuron, then the sums over time."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from snn.dynamics import Drive, Neuron, Surrogate, Synapse
from snn.dynamics.base import Values, is_built_in
from snn.dynamics.probe import probe
from snn.graph.elements import Population
from snn.kernels.program import Name, Tensors
from snn.model.delays import smoothed
from snn.model.dropout import Dropout
from snn.model.names import DT, SLOPE, SMOOTHING, Internal, Purpose
from snn.model.plasticity import Terminal
from snn.model.stimuli import Current
from snn.model.synapses import SynapseUse


@dataclass(frozen=True)
class Tally:
    """A state that follows a signal: its sum or its maximum over time, perhaps under a mask, or its last value."""

    signal: str
    mask: Name | None = None
    operation: Literal["sum", "max", "last"] = "sum"
    compensated: bool = False
    """Carry each addition's rounding error into the next (Kahan). A long sum of like terms would otherwise drift."""

    @cached_property
    def name(self) -> Internal:
        return Internal(Purpose.TALLY, (self.signal, self.mask, self.operation))

    @property
    def states(self) -> tuple[Internal, ...]:
        return (self.name, Internal(Purpose.ROUNDING_ERROR, self.name)) if self.compensated else (self.name,)

    def advance(self, state: Tensors, value: Tensor, valid: Tensor | None) -> Tensors:
        if self.operation == "max":  # of equal values the first gets the gradient, and a NaN stays for good
            higher = (value > state[self.name]) | value.isnan()
            return {self.name: torch.where(higher if valid is None else higher & (valid > 0), value, state[self.name])}
        value = value if valid is None else value * valid
        if not self.compensated:
            return {self.name: value if self.operation == "last" else state[self.name] + value}
        name, error = self.states
        value = value + state[error].detach()
        total = state[name] + value
        return {name: total, error: (value - (total - state[name])).detach()}


@dataclass(frozen=True)
class Part:
    """A neuron or synapse, with the names that its state and constants have in the program."""

    owner: str
    states: tuple[str, ...]
    constants: tuple[str, ...]

    @classmethod
    def of(cls, owner: str, model: Neuron | Synapse) -> "Part":
        return cls(owner, probe(model).states, tuple(model.rules))

    def read_state(self, state: Mapping[str, Tensor]) -> Values:
        return Values(**{name: state[f"{self.owner}.{name}"] for name in self.states})

    def read_constants(self, constants: Tensors) -> Values:
        return Values(dt=constants[DT], **{name: constants[f"{self.owner}.{name}"] for name in self.constants})

    def named(self, values: Mapping[str, Tensor]) -> Tensors:
        return {f"{self.owner}.{name}": value for name, value in values.items()}


@dataclass(frozen=True)
class Cells:
    """A population with its incoming projections."""

    population: Population
    neuron: Part
    synapses: tuple[tuple[SynapseUse, Part], ...]
    surrogate: Surrogate
    noise: Internal | None
    """The link that brings it."""
    edits: tuple[tuple[Internal, bool], ...]
    """Links that bring spikes to add (true) or to drop (false), in order."""
    currents: tuple[Current, ...]

    @property
    def held(self) -> Tensors:
        """The states that keep an injected current's amplitude, with their values."""
        return {current.name: current.held for current in self.currents if current.held is not None}

    @property
    def custom(self) -> bool:
        """Whether a user wrote any of its models. Such a step may read a Python variable that later changes."""
        models = (self.population.neuron, self.surrogate, *(use.first.synapse for use, _ in self.synapses))
        return not all(is_built_in(type(model)) for model in models)

    def initial(self, constants: Tensors) -> Tensors:
        """The starting value of every state variable."""
        models: list[tuple[Neuron | Synapse, Part]] = [(self.population.neuron, self.neuron)]
        found: Tensors = {}
        for model, part in models + [(use.first.synapse, part) for use, part in self.synapses]:
            found |= part.named(model.initial(part.read_constants(constants)))  # type: ignore[arg-type]
        return found | {name: x.to(constants[DT].device, constants[DT].dtype) for name, x in self.held.items()}

    def advance(
        self, state: Tensors, drives: Tensors, constants: Tensors, stopped: frozenset[str]
    ) -> tuple[Tensors, Tensors]:
        """The next state and the signals."""
        before = self.neuron.read_state(state)
        zero = torch.zeros_like(before.voltage)
        new: Tensors = {}
        parts: Tensors = {"noise": drives[self.noise]} if self.noise else {}
        for use, part in self.synapses:
            projection = use.first
            arrived = drives[use.name] if projection.enabled else zero
            if projection.learned_delay:
                arrived, filters = smoothed(projection, arrived, state, constants[SMOOTHING])
                new |= filters
            if projection.bias and projection.enabled:
                arrived = arrived + constants[projection.bias]
            result = projection.synapse.step(
                part.read_state(state), arrived, before.voltage, part.read_constants(constants)
            )
            new |= part.named(result)
            if use.only_recorded:
                continue
            kind = projection.synapse.output
            value = result[kind].detach() if projection.signal.id in stopped else result[kind]
            if kind == "conductance":
                kind = projection.port
            if kind != projection.port and projection.port == "inhibitory":
                parts[kind] = parts[kind] - value if kind in parts else -value
            else:
                parts[kind] = parts[kind] + value if kind in parts else value
        for drive in dict.fromkeys(current.link.drive for current in self.currents):
            value = drives[drive]
            if drive in state:
                new[drive] = state[drive].detach()
                value = value * new[drive]
            parts["current"] = parts["current"] + value if "current" in parts else value
        shape = Values(**{name: constants[Internal(Purpose.SURROGATE, name)] for name in self.surrogate.rules})
        if SLOPE in constants:
            shape.slope = shape.slope * constants[SLOPE].detach()

        def spike(u: Tensor) -> Tensor:
            return self.surrogate.spike(u, shape) if self.population.spiking else torch.zeros_like(u)

        result = self.population.neuron.step(before, Drive(parts, zero), self.neuron.read_constants(constants), spike)
        # A threshold, a reset or a refractory period would turn NaN into an ordinary number. Zero times NaN or
        # infinity is NaN, so this term changes no finite voltage, and keeps a fault in the state for good.
        fault = sum((drives[use.name] for use, _ in self.synapses if use.links), before.voltage).detach() * 0
        new |= self.neuron.named({**result, "voltage": result["voltage"] + fault})
        signals = dict(new)
        for link, add in self.edits:
            name = self.population.spikes.id
            chosen = drives[link] > 0
            if add:  # a cell that fires several spikes in a step keeps them
                chosen = chosen & (signals[name] <= 1)
            signals[name] = signals[name].masked_fill(chosen, float(add))
        return new, signals


@dataclass(frozen=True)
class Relay:
    """Emits its one drive: a linear map, a pool or a slice of a signal, or an input that is summed over time."""

    signal: str
    link: Name

    def initial(self, constants: Tensors) -> Tensors:
        return {}

    def advance(
        self, state: Tensors, drives: Tensors, constants: Tensors, stopped: frozenset[str]
    ) -> tuple[Tensors, Tensors]:
        return {}, {self.signal: drives[self.link]}


@dataclass(frozen=True)
class GroupStep:
    """A `kernels.Step`."""

    name: str
    body: Cells | Relay
    states: tuple[Name, ...]
    signals: tuple[str, ...]
    tallies: tuple[Tally, ...]
    stopped: frozenset[str]
    no_grad: bool
    """Run the body under `torch.no_grad`, even while it is traced, since a user's step may ask which mode it is in."""
    dropouts: tuple[Dropout, ...] = ()
    """The copies of its signals that projections with dropout read."""
    terminals: tuple[Terminal, ...] = ()
    """The plasticity of the projections that start or end here."""

    def initial(self, constants: Tensors) -> dict[Name, Tensor | float]:
        """The starting value of each state. One that is left out starts at zero."""
        lowest: dict[Name, float] = {tally.name: -math.inf for tally in self.tallies if tally.operation == "max"}
        return {**self.body.initial(constants), **lowest}

    def __call__(self, state: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        with torch.no_grad() if self.no_grad else nullcontext():
            new, signals = self.body.advance(state, drives, constants, self.stopped)
        signals = {name: value.detach() if name in self.stopped else value for name, value in signals.items()}
        for tally in self.tallies:
            valid = drives[Internal(Purpose.MASK, (tally.mask, self.name))] if tally.mask else None
            new |= tally.advance(state, signals[tally.signal], valid)
        for copy in self.dropouts:
            value = signals[copy.source]
            signals[copy.signal] = torch.where(drives[copy.mask] > 0, value, 0.0) if copy.mask else value
        for terminal in self.terminals:
            own, emitted = terminal.advance(state, signals, drives, constants)
            new, signals = new | own, signals | emitted
        return {name: new[name] for name in self.states}, {name: signals[name] for name in self.signals}
