"""What a scan computes: groups of cells, each with an elementwise step function, joined by delayed links."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import networkx as nx
import torch
from torch import Tensor

from snn.kernels.connectivity import Connectivity
from snn.kernels.padding import padded

Tensors = dict[str, Tensor]
Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""`step(state, drives, constants) -> (new state, signals)`, elementwise. Drives are keyed by link name."""


class KernelError(ValueError):
    """A step function, program or backend that cannot run."""


class Stream(Protocol):
    """A (time, batch, width) input that is made a piece at a time. The same steps always read the same."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Steps `[start, stop)`, as bool, uint8 or floats."""


def read_stream(name: str, stream: Stream, start: int, stop: int, device: torch.device) -> Tensor:
    x = stream.read(start, stop, device)
    if x.shape != (stop - start, *stream.shape[1:]) or x.device != device:
        raise ValueError(f"stream {name!r} gave shape {tuple(x.shape)} on {x.device} for steps {start} to {stop}")
    return x


@dataclass(frozen=True, eq=False)
class Group:
    """`size` cells that share a step function. A sum over time is a state that the step adds to."""

    size: int
    step: Step
    states: tuple[str, ...]
    signals: tuple[str, ...] = ()
    """The results of `step` that links and recordings may use. Names are unique in a program."""
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    """Constants that never change, shaped () or (size,). They are data: new values compile nothing."""
    learned: tuple[str, ...] = ()
    """Constants that each call supplies, shaped () or (size,), and that get gradients."""


@dataclass(frozen=True)
class Link:
    """Gives group `target` the drive `source[t - delay] @ weight`."""

    source: str
    target: str
    delay: int = 0
    weighted: bool = True
    """If false, the source is an input as wide as the target, or 1 wide, and is the drive itself."""
    connectivity: Connectivity | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs (by width), groups, the links between them, and the signals to return at every step."""

    inputs: Mapping[str, int]
    groups: Mapping[str, Group]
    links: Mapping[str, Link]
    recorded: tuple[str, ...] = ()

    @cached_property
    def owners(self) -> dict[str, str]:
        """The group that emits each signal that is linked or recorded."""
        used = {link.source for link in self.links.values()} | set(self.recorded)
        return {signal: name for name, group in self.groups.items() for signal in group.signals if signal in used}

    @cached_property
    def widths(self) -> dict[str, int]:
        """The width of every input and used signal."""
        return {**self.inputs, **{signal: self.groups[name].size for signal, name in self.owners.items()}}

    @cached_property
    def lags(self) -> dict[str, int]:
        """How many past steps of each input and used signal the links reach."""
        return {s: max((k.delay for k in self.links.values() if k.source == s), default=0) for s in self.widths}

    @cached_property
    def delayed(self) -> tuple[str, ...]:
        """The inputs and signals that have a history."""
        return tuple(signal for signal, lag in self.lags.items() if lag)

    @cached_property
    def step_bytes(self) -> int:
        """About what a step of one sample keeps. Recordings play no part, so they cannot change any order of sums."""
        floats = sum(padded(group.size) * (len(group.states) + 1) for group in self.groups.values())
        return 4 * floats + sum(self.inputs.values())

    @cached_property
    def connectivity(self) -> dict[str, Connectivity]:
        return {name: link.connectivity for name, link in self.links.items() if link.connectivity}

    @cached_property
    def incoming(self) -> dict[str, tuple[str, ...]]:
        """The links into each group."""
        return {name: tuple(k for k, link in self.links.items() if link.target == name) for name in self.groups}

    @cached_property
    def stages(self) -> tuple[tuple[str, ...], ...]:
        """The strongly connected components, sources first. Within one, groups are in update order."""
        index = {name: i for i, name in enumerate(self.groups)}
        names = list(index)
        wiring, instant = nx.empty_graph(len(names), nx.DiGraph), nx.empty_graph(len(names), nx.DiGraph)
        for link in self.links.values():
            if link.source in self.owners:
                edge = index[self.owners[link.source]], index[link.target]
                wiring.add_edge(*edge)
                if link.delay == 0:
                    instant.add_edge(*edge)
        if not nx.is_directed_acyclic_graph(instant):
            raise KernelError(f"a cycle has no delay: {' -> '.join(names[i] for i, _ in nx.find_cycle(instant))}")
        order = list(nx.lexicographical_topological_sort(instant))
        parts = nx.condensation(wiring)
        members = (parts.nodes[part]["members"] for part in nx.lexicographical_topological_sort(parts))
        return tuple(tuple(names[i] for i in order if i in part) for part in members)

    @cached_property
    def recurrent(self) -> frozenset[str]:
        """The links that start and end in one stage."""
        stage = {name: i for i, names in enumerate(self.stages) for name in names}
        inner = {k: link for k, link in self.links.items() if link.source in self.owners}
        return frozenset(k for k, link in inner.items() if stage[self.owners[link.source]] == stage[link.target])


class Result(NamedTuple):
    """What a scan returns. `state`, stacked, and `history` continue it."""

    recorded: Tensors
    """(time, batch, width) floats, by signal."""
    state: dict[str, tuple[Tensor, ...]]
    """Each group's states, as (batch, size)."""
    history: Tensors
    """(lag, batch, width) floats, oldest first, for each input and signal that a delayed link reads."""
