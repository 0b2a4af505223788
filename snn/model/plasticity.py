"""Lowers plasticity. Traces and short-term resources are state of the cells' own groups; a rule goes into the link."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from snn import kernels
from snn.dynamics import Plasticity, TsodyksMarkram
from snn.dynamics.base import Values, approach, is_built_in
from snn.dynamics.rule_probe import SIDES, RuleBehaviour, probe_rule, time_constants
from snn.graph.elements import Projection
from snn.graph.graph import Graph
from snn.graph.shapes import CellShape, as_row
from snn.kernels import Identity, Link
from snn.kernels.links.plastic import Rule
from snn.kernels.program import Name, Tensors
from snn.model.dropout import Dropout
from snn.model.names import DT, Internal, Purpose


@dataclass(frozen=True)
class Release:
    """The short-term plasticity of one projection, which runs in the group of its source."""

    owner: str
    model: TsodyksMarkram
    spikes: str
    """The signal that it follows."""
    dt_ms: float
    cells: CellShape

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(f"{self.owner}.short_term.{name}" for name in self.model.states)

    @property
    def signals(self) -> tuple[str]:
        """The projection reads this in place of the spikes."""
        return (f"{self.owner}.released",)

    @property
    def learned(self) -> tuple[str, ...]:
        return tuple(f"{self.owner}.{name}" for name in self.model.learnable)

    @property
    def fixed(self) -> Tensors:
        values = self.model.tensors(self.dt_ms).items()
        return {f"{self.owner}.{k}": as_row(x, self.cells, k) for k, x in values if k not in self.model.learnable}

    def advance(self, state: Tensors, signals: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        """Its next state, and its signals."""
        names = dict(zip(self.model.states, self.states, strict=True))
        c = Values(dt=constants[DT], **{name: constants[f"{self.owner}.{name}"] for name in self.model.rules})
        new, released = self.model.step(
            Values(**{k: state[name] for k, name in names.items()}), signals[self.spikes], c
        )
        return {names[k]: x for k, x in new.items()}, {self.signals[0]: released}


@dataclass(frozen=True)
class Traces:
    """What a plasticity rule needs of one side of its projection. It runs in the group of that side's cells."""

    projection: Projection
    model: Plasticity
    side: str
    spikes: str
    """The signal that the traces follow."""
    dt_ms: float
    learned = ()

    @cached_property
    def _behaviour(self) -> RuleBehaviour:
        return probe_rule(self.model)

    def _state(self, trace: str) -> str:
        return f"{self.projection.id}.{self.side}.{trace}"

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(map(self._state, self._behaviour.traces[self.side]))

    def read_when(self, fired: str) -> dict[str, str]:
        """The signal behind each value that the rule reads of this side, at a spike of the side that `fired`."""
        # Within a step the source's spike comes first, so only a target's spike finds a trace that has risen.
        moment = "after" if (fired, self.side) == ("target", "source") else "before"
        names = self._behaviour.reads[fired, self.side]
        if fired == self.side == "source" and self.projection.short_term:
            names += ("spikes",)  # the link's own events are then shares of the weight, and no longer counts
        return {name: f"{self._state(name)}.{moment}" for name in names}

    @property
    def signals(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(signal for fired in SIDES for signal in self.read_when(fired).values()))

    @property
    def fixed(self) -> Tensors:
        return {self._constant(name): x for name, x in self.model.tensors(self.dt_ms).items()}

    def _constant(self, name: str) -> Internal:
        return Internal(Purpose.RULE, (self.projection.id, name))

    @property
    def modulator(self) -> Internal:
        """The link that brings it to the target."""
        return Internal(Purpose.MODULATOR, self.projection.id)

    def advance(self, state: Tensors, signals: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        """Its next state, and its signals. No gradient passes through a trace."""
        c = Values(dt=constants[DT], **{name: constants[self._constant(name)] for name in self.model.rules})
        spikes, new = signals[self.spikes].detach(), {}
        before = {"spikes": spikes}
        if self.side == "target":
            before["voltage"] = signals[f"{self.projection.target}.voltage"].detach()
            before |= {"modulator": drives[self.modulator].detach()} if self.modulator in drives else {}
        for name, tau in time_constants(self.model, self.side, c).items():
            trace = state[self._state(name)].detach()
            before[name] = trace - trace * approach(c.dt / tau)
            new[self._state(name)] = self.model.after_spikes(name, before[name], spikes, c)
        emitted = {f"{self._state(name)}.before": x for name, x in before.items()}
        return new, emitted | {f"{name}.after": x for name, x in new.items()}


Terminal = Release | Traces
"""Work that a projection adds to the step of its source or its target."""


class Relayed(NamedTuple):
    """An input has no step of its own, so a group passes it on, and keeps its terminals."""

    signal: str
    link: Internal
    width: int


class Terminals:
    """What plasticity adds to a graph's program. `copies` are those of dropout, and `frozen` names projections."""

    def __init__(self, graph: Graph, copies: Mapping[str, Dropout], frozen: tuple[str, ...]) -> None:
        self.of_group: dict[str, list[Terminal]] = {}
        self.relays: dict[str, Relayed] = {}
        """By group."""
        self.followed: set[str] = set()
        """The graph's signals that terminals follow."""
        self._added: dict[Name, Link] = {}
        self._changes: dict[str, dict[str, Any]] = {}
        """The fields of each projection's link that differ from those of a static one."""
        for k in graph.projections.values():
            if k.source and k.enabled and (k.plasticity or k.short_term):
                self._add(graph, k, k.source, copies[k.id].signal if k.id in copies else k.source, k.id in frozen)

    def _add(self, graph: Graph, k: Projection, source: str, spikes: str, frozen: bool) -> None:
        group, cells = graph.origin(source), graph.signals[source].cell_shape
        if group in graph.inputs:
            group, link = f"{k.id} (its sources)", Internal(Purpose.RELAYED, k.id)
            self._added[link], spikes = Link(spikes, group, kind=Identity()), f"{k.id}.source.spikes"
            self.relays[group] = Relayed(spikes, link, math.prod(cells))
        of_source = self.of_group.setdefault(group, [])
        changes = self._changes[k.id] = {"source": spikes}
        self.followed.add(source)
        if k.short_term:
            of_source.append(Release(k.id, k.short_term, spikes, graph.dt_ms, cells))
            (changes["source"],) = of_source[-1].signals
        if k.plasticity:
            pre = Traces(k, k.plasticity, "source", spikes, graph.dt_ms)
            post = Traces(k, k.plasticity, "target", f"{k.target}.spikes", graph.dt_ms)
            of_source.append(pre)
            self.of_group.setdefault(k.target, []).append(post)
            self.followed.add(post.spikes)
            changes["kind"] = _plastic_kind(graph, cast(kernels.Sparse, graph.link(k.id)[1]), pre, post, frozen)
            if k.modulator:  # one from the network may depend on the target, so it comes a step late
                delay = int(not _is_from_an_input(graph, k.modulator))
                self._added[post.modulator] = Link(k.modulator, k.target, delay, Identity())

    def links(self, static: Mapping[Any, Link]) -> dict[Name, Link]:
        """The links to add to those of a program without plasticity, or to put in their place."""
        second = {name for name in static if isinstance(name, Internal) and name.purpose is Purpose.RECORDED_PART}
        owners = {name: name.of if name in second else name for name in static}
        changed = {name: self._changes[owner] for name, owner in owners.items() if owner in self._changes}
        return self._added | {name: replace(static[name], **fields) for name, fields in changed.items()}


def _is_from_an_input(graph: Graph, signal: str) -> bool:
    """Whether it is an input, or a slice, pool or linear map of one."""
    operation = graph.operations.get(graph.origin(signal))
    return _is_from_an_input(graph, operation.source) if operation else graph.origin(signal) in graph.inputs


def _plastic_kind(
    graph: Graph, connections: kernels.Sparse, source: Traces, target: Traces, frozen: bool
) -> kernels.Plastic:
    """The kind of link that applies a projection's rule. A frozen one reads the same signals, so states fit both."""
    model, constraint = source.model, graph.parameters[source.projection.weight].constraint
    low, high = constraint.limits if constraint else (-torch.inf, torch.inf)
    constants = {**model.tensors(graph.dt_ms), "dt": torch.tensor(graph.dt_ms, dtype=torch.float64)}

    def rule(fired: str) -> Rule | None:
        method, names = getattr(model, f"on_{fired}_spike"), (source.read_when(fired), target.read_when(fired))

        def apply(weight: Tensor, spikes: Tensor, of_source: Tensors, of_target: Tensors, c: Tensors) -> Tensor:
            sides: dict[str, Any] = {side: {"spikes": spikes} if side == fired else {} for side in SIDES}
            for side, read, signals in zip(sides.values(), names, (of_source, of_target), strict=True):
                side |= {name: signals[signal] for name, signal in read.items()}
            weight = method(weight, Values(**sides["source"]), Values(**sides["target"]), Values(**c))
            return weight.clamp(low, high) if constraint else weight

        return None if frozen else apply

    custom = not is_built_in(type(model))
    return kernels.Plastic(
        connections, target.spikes, rule("source"), rule("target"), source.signals, target.signals, constants, custom
    )
