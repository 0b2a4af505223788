"""A pass is one sweep over time, forward or backward, written as products and updates on buffers. Engines execute it.

A name that starts with `d_` is the gradient of the loss with respect to that value: its cotangent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from snn.kernels.program import Link, Name
from snn.kernels.tracing.expression import Node
from snn.kernels.tracing.pointwise import Pointwise

_ANY_STEPS = 1 << 20
"""Stands for "no limit" as a stage's shortest delay. A plastic link is inside the time loop even if it has no delay."""


class Holds(StrEnum):
    """What a buffer holds. The scan supplies the first seven to an engine, and the engine makes the rest."""

    SIGNAL = auto()
    """An input or a signal, after its history: (lag + time, batch, width)."""
    TAPE = auto()
    """The forward values that a group's backward update needs: (planes, time, batch, width)."""
    CARRY = auto()
    """What a group carries from step to step, which is its state or that state's gradient: (planes, batch, width)."""
    TABLE = auto()
    """A group's constants: (planes, width). Those of a plastic link's rule have a width of 16."""
    PLASTIC = auto()
    """The weights of a plastic link, which a pass changes in place: (batch, connections)."""
    D_RESULT = auto()
    """The gradient that a signal gets from outside the scan, as a recording or a history: (time, batch, width)."""
    D_INPUT = auto()
    """The gradient of an input: (time, batch, width)."""
    DRIVE = auto()
    """A link's product, or the sum of those of the links that share a drive."""
    D_SIGNAL = auto()
    """The whole gradient of a signal."""
    D_DRIVE = auto()
    """The gradient of a drive. Through a delay, earlier steps read it, so its first rows outlive a chunk."""


class Buffer(NamedTuple):
    """Identifies a piece of memory. An engine has its own enum of what its private buffers hold."""

    holds: StrEnum
    name: Name
    number: int = 0
    """Which of a group's distinct drive gradients it is. For a table, 1 and 2 are those of a link's rules."""


class View(NamedTuple):
    """What an operation reads or writes at step `t`: row `t + shift` of one plane of a buffer."""

    buffer: Buffer
    shift: int = 0
    plane: int = 0


class Product(NamedTuple):
    """Sets `target[t]` to a link's product with `source[t]`, or to its transpose in a backward pass."""

    name: Name
    link: Link
    source: View
    target: Buffer
    add: bool = False
    """Add to the target instead."""
    at: View | None = None
    """For the transpose of a link that is not linear, the signal that its product read. For a gated one, its gate."""


class WeightGradient(NamedTuple):
    """Adds to the gradient of a link's weight, from the link's source and the gradient of its drive."""

    name: Name
    link: Link
    source: View
    d_drive: Buffer


LinkOperation = Product | WeightGradient


class WeightUpdate(NamedTuple):
    """Applies a rule to a plastic link's connections: those at which a spike arrives, or those whose target fires.

    A connection reads the source's side, in `spikes` or a signal, as many more steps back as its own delay says.
    """

    name: Name
    link: Link
    on_source: bool
    rule: Pointwise
    """It carries the weight, and is fed `spikes`, `own` and `other`."""
    spikes: View
    own: tuple[View, ...]
    """Signals of the cell that fired. These and the `other` ones are always floats."""
    other: tuple[View, ...]
    table: Buffer


class Update(NamedTuple):
    """One group's step, after the `products` of its links within the stage. A feed of None is zero."""

    group: Name
    products: tuple[Product, ...]
    rule: Pointwise
    feeds: tuple[View | None, ...]
    emits: tuple[View, ...]
    weight_updates: tuple[WeightUpdate, ...] = ()
    """They follow the step, in this order, and come before the products of the next."""

    @property
    def gates(self) -> dict[Buffer, Node]:
        """For the signals' gradients that a backward update uses only under a condition, that condition."""
        return {view.buffer: gate for view, gate in zip(self.feeds, self.rule.gates, strict=False) if view and gate}


class Stage(NamedTuple):
    """Products over many steps at once, then updates step by step, then weight gradients over many steps."""

    before: tuple[Product, ...] = ()
    updates: tuple[Update, ...] = ()
    after: tuple[WeightGradient, ...] = ()

    @property
    def recurrent(self) -> list[Product]:
        """The products inside the time loop."""
        return [product for update in self.updates for product in update.products]

    @property
    def link_operations(self) -> list[LinkOperation]:
        return [*self.before, *self.recurrent, *self.after]

    @property
    def shortest_delay(self) -> int:
        """Among the delayed links inside the loop. So many steps can run without reading each other's results."""
        return min((product.link.delay for product in self.recurrent if product.link.delay), default=_ANY_STEPS)

    def buffers(self) -> Iterator[Buffer]:
        """Those that the stage reads or writes, in order, with repeats."""
        for product in (*self.before, *self.recurrent):
            yield from (product.source.buffer, product.target)
            yield from [product.at.buffer] if product.at else []
        for update in self.updates:
            yield from (view.buffer for view in (*update.feeds, *update.emits) if view)
            yield from (Buffer(Holds.CARRY, update.group), Buffer(Holds.TABLE, update.group))
        for gradient in self.after:
            yield from (gradient.source.buffer, gradient.d_drive)


@dataclass(frozen=True, eq=False)
class Pass:
    stages: tuple[Stage, ...]
    backward: bool
    widths: dict[Buffer, int]
    scratch: dict[Buffer, int]
    """The buffers that the engine makes, each with its lead: how many later steps of it are read."""
    binary: frozenset[Buffer]
    """The signals that are always 0 or 1."""

    @cached_property
    def link_operations(self) -> tuple[LinkOperation, ...]:
        return tuple(op for stage in self.stages for op in stage.link_operations)

    @cached_property
    def emitted(self) -> frozenset[Buffer]:
        """The buffers that the updates write."""
        return frozenset(view.buffer for stage in self.stages for update in stage.updates for view in update.emits)

    @cached_property
    def gated(self) -> frozenset[Buffer]:
        """The signals' gradients that have a gate. Where it is shut, any finite value will do."""
        return frozenset(buffer for stage in self.stages for update in stage.updates for buffer in update.gates)

    @cached_property
    def shortest_delay(self) -> int | None:
        """That of all the stages, or None if none is recurrent."""
        return min((stage.shortest_delay for stage in self.stages if stage.recurrent), default=None)


def windows(steps: int, length: int, backward: bool) -> Iterator[tuple[int, int]]:
    """The rows `[start, stop)` of each window of `length` steps, in the order that a pass runs them."""
    for done in range(0, steps, length):
        end = min(done + length, steps)
        yield (steps - end, steps - done) if backward else (done, end)
