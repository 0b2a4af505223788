"""What a scan computes: groups of cells, each with an elementwise step function, joined by delayed links."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import networkx as nx
import torch
from torch import Tensor

from snn.kernels.cycles import components, find_cycle
from snn.kernels.fused.padding import padded
from snn.kernels.links import Dense, LinkKind, Plastic

Name = Hashable
"""What a program calls an input, group, link, signal, state or constant. Names are compared, and never parsed."""
Tensors = dict[Any, Tensor]
"""By name."""
Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""`step(state, drives, constants) -> (new state, signals)`, elementwise. Drives are keyed by `Program.drive_of`."""


class KernelError(ValueError):
    """A step function, program or backend that cannot run."""


class Role(StrEnum):
    """What a tensor is to a scan."""

    INPUT = auto()
    WEIGHT = auto()
    LEARNED = auto()
    STATE = auto()
    HISTORY = auto()
    RECORDED = auto()


Key = tuple[Role, Any]
"""Identifies an argument or a result of a scan. A state goes in by group, and comes out by (group, index)."""


class Stream(Protocol):
    """A (time, batch, width) input that is made a piece at a time. The same steps always read the same."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Steps `[start, stop)`, as bool, uint8 or floats."""


def read_stream(name: Name, stream: Stream, start: int, stop: int, device: torch.device) -> Tensor:
    x = stream.read(start, stop, device)
    if x.shape != (stop - start, *stream.shape[1:]) or x.device != device:
        raise ValueError(f"stream {name!r} gave shape {tuple(x.shape)} on {x.device} for steps {start} to {stop}")
    return x


@dataclass(frozen=True, eq=False)
class Group:
    """`size` cells that share a step function. A sum over time is a state that the step adds to."""

    size: int
    step: Step
    states: tuple[Name, ...]
    signals: tuple[Name, ...] = ()
    """The results of `step` that links and recordings may use. Names are unique in a program."""
    fixed: Mapping[Any, Tensor] = field(default_factory=dict)
    """Constants that never change, shaped () or (size,). They are data: new values compile nothing."""
    learned: tuple[Name, ...] = ()
    """Constants that each call supplies, shaped () or (size,), and that get gradients."""
    numbers_vary: bool = False
    """Whether the step may be traced again with other Python numbers. They are then data too, but for 0 and 1."""
    counters: int = 0
    """How many of the states only count spikes for a report. They add nothing to the tape."""


@dataclass(frozen=True, eq=False)
class Link:
    """Gives group `target` the drive `kind.product(source[t - delay], weight)`. The source is an input or a signal."""

    source: Name
    target: Name
    delay: int = 0
    kind: LinkKind = field(default_factory=Dense)
    drive: Name | None = None
    """Links into one group that name the same drive are summed. By default a link has a drive of its own name."""

    @property
    def longest_delay(self) -> int:
        return self.delay + self.kind.spread

    @property
    def delayed_signals(self) -> tuple[Name, ...]:
        """What it reads through its delay: its source, and for a plastic link what its rules read of that group."""
        return (self.source, *self.kind.source_signals) if isinstance(self.kind, Plastic) else (self.source,)


def fitted(link: Name, method: str, result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """What a kind's method returned, checked. One source can be broadcast to all cells, so its gradient is a sum."""
    if method == "transpose" and shape[1] == 1:
        result = result.sum(-1, keepdim=True)
    if result.shape != shape and (method != "product" or result.shape != (shape[0], 1)):
        raise KernelError(f"the {method} of link {link!r} must have shape {tuple(shape)}; got {tuple(result.shape)}")
    return result


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs (by width), groups, the links between them, and the signals to return at every step."""

    inputs: Mapping[Any, int]
    groups: Mapping[Any, Group]
    links: Mapping[Any, Link]
    recorded: tuple[Name, ...] = ()
    listed: tuple[Name, ...] = ()
    """The signals to return as lists of events."""

    @cached_property
    def owners(self) -> dict[Name, Name]:
        """The group that emits each signal that is linked, recorded or listed."""
        used = self.linked | {*self.recorded, *self.listed}
        return {signal: name for name, group in self.groups.items() for signal in group.signals if signal in used}

    @cached_property
    def linked(self) -> frozenset[Name]:
        """The inputs and signals that links read."""
        of_targets = (signal for kind in self.plastic.values() for signal in (kind.fired, *kind.target_signals))
        return frozenset((*(s for link in self.links.values() for s in link.delayed_signals), *of_targets))

    @cached_property
    def plastic(self) -> dict[Name, Plastic]:
        """The kinds of the links whose weights change during a run."""
        kinds = {name: link.kind for name, link in self.links.items() if isinstance(link.kind, Plastic)}
        for name, kind in kinds.items():
            self._check_rule_signals(name, kind)
        return kinds

    def _check_rule_signals(self, name: Name, kind: Plastic) -> None:
        """Compiled code indexes these by the link's sources and cells, so another group's could be too short."""
        link = self.links[name]
        of_source = next((group.signals for group in self.groups.values() if link.source in group.signals), ())
        sides = (
            ("source", kind.source_signals, of_source),
            ("target", (kind.fired, *kind.target_signals), self.groups[link.target].signals),
        )
        for side, read, emitted in sides:
            for signal in read:
                if signal not in emitted:
                    raise KernelError(f"the plastic link {name!r} reads {signal!r}, which its {side} does not emit")

    @cached_property
    def widths(self) -> dict[Name, int]:
        """The width of every input and used signal."""
        return {**self.inputs, **{signal: self.groups[name].size for signal, name in self.owners.items()}}

    @cached_property
    def lags(self) -> dict[Name, int]:
        """How many past steps of each input and used signal the links reach."""
        lags = dict.fromkeys(self.widths, 0)
        for link in self.links.values():
            lags |= {s: max(lags[s], link.longest_delay) for s in link.delayed_signals if s in lags}
        return lags

    @cached_property
    def spread(self) -> int:
        """The widest of any link."""
        return max((link.kind.spread for link in self.links.values()), default=0)

    @cached_property
    def delayed(self) -> tuple[Name, ...]:
        """The inputs and signals that have a history."""
        return tuple(signal for signal, lag in self.lags.items() if lag)

    @cached_property
    def weight_shapes(self) -> dict[Name, tuple[int, ...]]:
        """By link, for those that have a weight. For a plastic link, it is that of one sample's weights."""
        shapes = {
            name: link.kind.weight_shape(self.widths[link.source], self.groups[link.target].size)
            for name, link in self.links.items()
        }
        return {name: tuple(shape) for name, shape in shapes.items() if shape is not None}

    @cached_property
    def capturable(self) -> bool:
        """Whether a call can be captured: every kind of link allows it, and no result's size depends on values."""
        return not self.listed and all(link.kind.capturable for link in self.links.values())

    @cached_property
    def step_bytes(self) -> int:
        """An estimate of the memory that one step of one sample keeps, from which the length of a chunk is set.

        Recordings and counters play no part in it, so that asking for them cannot change the order of any sum.
        """
        floats = sum(padded(group.size) * (len(group.states) - group.counters + 1) for group in self.groups.values())
        return 4 * floats + sum(self.inputs.values())

    @cached_property
    def incoming(self) -> dict[Name, tuple[Name, ...]]:
        """The links into each group."""
        return {name: tuple(k for k, link in self.links.items() if link.target == name) for name in self.groups}

    def drive_of(self, link: Name) -> Name:
        """The name of the drive that a link adds to."""
        return link if (drive := self.links[link].drive) is None else drive

    @cached_property
    def drives(self) -> dict[Name, tuple[Name, ...]]:
        """The drives of each group."""
        drives = {name: tuple(dict.fromkeys(map(self.drive_of, links))) for name, links in self.incoming.items()}
        if len({drive for names in drives.values() for drive in names}) < sum(map(len, drives.values())):
            raise KernelError("links into different groups cannot share a drive")
        if any(self.drive_of(k) == self.drive_of(name) for name in self.plastic for k in self.links if k != name):
            raise KernelError("a plastic link cannot share a drive")
        return drives

    @cached_property
    def stages(self) -> tuple[tuple[Name, ...], ...]:
        """The strongly connected components, sources first. Within one, a group follows its undelayed sources."""
        names = list(self.groups)
        inner = [link for link in self.links.values() if link.source in self.owners]
        edges = [(self.owners[link.source], link.target) for link in inner]
        undelayed = [edge for edge, link in zip(edges, inner, strict=True) if link.delay == 0]
        if cycle := find_cycle(undelayed):
            raise KernelError(f"a cycle has no delay: {' -> '.join(map(str, cycle))}")
        same_step = nx.DiGraph(undelayed)
        same_step.add_nodes_from(names)
        order = list(nx.lexicographical_topological_sort(same_step, names.index))
        return tuple(tuple(sorted(part, key=order.index)) for part in components(names, edges))

    @cached_property
    def recurrent(self) -> frozenset[Name]:
        """The links that start and end in one stage, and the plastic ones, whose weights depend on their targets."""
        stage = {name: i for i, names in enumerate(self.stages) for name in names}
        inner = {k: link for k, link in self.links.items() if link.source in self.owners}
        looped = (k for k, link in inner.items() if stage[self.owners[link.source]] == stage[link.target])
        return frozenset((*looped, *self.plastic))

    def groups_reached(self, arguments: Iterable[Key]) -> frozenset[Name]:
        """The groups whose values depend on any of these arguments of a scan."""
        names: dict[Role, set[Name]] = {role: set() for role in Role}
        for role, name in arguments:
            names[role].add(name)
        sources = names[Role.INPUT] | names[Role.HISTORY]
        groups = names[Role.STATE] | {k for k, g in self.groups.items() if names[Role.LEARNED] & {*g.learned}}
        for name, link in self.links.items():
            if name in names[Role.WEIGHT] or not sources.isdisjoint(link.delayed_signals):
                groups.add(link.target)
        edges = [(self.owners.get(link.source), link.target) for link in self.links.values()]
        while later := {target for source, target in edges if source in groups} - groups:
            groups |= later
        return frozenset(groups)


class Result(NamedTuple):
    """What a scan returns. `state`, stacked, `history` and `weights` continue it."""

    recorded: Tensors
    """(time, batch, width) floats, by signal."""
    state: dict[Name, tuple[Tensor, ...]]
    """Each group's states, as (batch, size)."""
    history: Tensors
    """(lag, batch, width) floats, oldest first, for each input and signal that a delayed link reads."""
    events: Tensors
    """For each listed signal, the result of `kernels.events.events_in` over the whole run."""
    weights: Tensors = {}  # noqa: RUF012
    """(batch, connections) for each plastic link, as the run left them."""
    sampled_weights: Tensors = {}  # noqa: RUF012
    """(times, batch, connections) for each plastic link, if the scan was given `sample_after`."""
