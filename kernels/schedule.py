"""Lays a program out as passes over time: lists of products and updates on named buffers, which engines execute.

| Buffer | Shape | Holds |
|---|---|---|
| `signal` | (lag + time, batch, width) | an input or signal, after its history |
| `tape` | (planes, time, batch, width) | what a group's adjoint needs |
| `carry`, `table` | (planes, batch, width), (planes, width) | a group's state or its cotangent; its constants |
| `given`, `d_input` | (time, batch, width) | the cotangent of a recording; that of an input |
| `drive`, `pull` | the engine's own | a link's drive; the cotangent of a signal |
| `push` | the engine's own | the cotangent of a drive. It outlives a chunk, as earlier steps read it |
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from snn.kernels.pointwise import Pointwise, Rules
from snn.kernels.program import Link, Program
from snn.kernels.tables import Table
from snn.kernels.trace import trace


class Buffer(NamedTuple):
    kind: str
    name: str
    slot: int = 0


class Port(NamedTuple):
    """Row `t + shift` of one plane of a buffer."""

    buffer: Buffer
    shift: int = 0
    plane: int = 0


class Product(NamedTuple):
    """`target[t] = source[t] @ weight`, or `+=` if `add`. Backward, the weight is transposed. No link means a copy."""

    target: Buffer
    source: Port
    link: str | None
    add: bool


class Outer(NamedTuple):
    """Adds `source[t].T @ push[t]`, summed over time, to the gradient of a link's weight."""

    link: str
    source: Port
    push: Buffer


class Update(NamedTuple):
    """One group's step, after the products that depend on the same stage. A feed of None is zero."""

    group: str
    products: tuple[Product, ...]
    rule: Pointwise
    feeds: tuple[Port | None, ...]
    emits: tuple[Port, ...]


class Stage(NamedTuple):
    """Products over many steps at once, then updates step by step, then more work over many steps."""

    before: tuple[Product, ...]
    updates: tuple[Update, ...]
    after: tuple[Outer, ...] = ()


@dataclass(frozen=True, eq=False)
class Pass:
    stages: tuple[Stage, ...]
    backward: bool
    widths: dict[Buffer, int]
    scratch: dict[Buffer, int]
    """The engine's own buffers, with how many later steps of each are read."""
    binary: frozenset[Buffer]
    """The signals of groups that are always 0 or 1."""
    links: Mapping[str, Link]


class Needs(NamedTuple):
    """What gradients are wanted for."""

    groups: frozenset[str] = frozenset()
    links: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()


class Schedule:
    """A program's traced rules and its passes. It holds no reference to the program, whose life it shares."""

    def __init__(self, program: Program) -> None:
        self.program = program = Program(program.inputs, program.groups, program.links, program.recorded)
        self.signals = {name: tuple(s for s, g in program.owners.items() if g == name) for name in program.groups}
        self.rules: dict[str, Rules] = {
            name: Rules(trace(name, group, program.incoming[name], self.signals[name]))
            for name, group in program.groups.items()
        }
        self.binary = frozenset(
            signal
            for name, rules in self.rules.items()
            for signal, node in zip(self.signals[name], rules.forward.emits, strict=True)
            if node.binary
        )
        """The signals that the traced steps prove to be 0 or 1. Engines store and multiply these more cheaply."""
        self.pushes = {
            link: Buffer("push", name, slot)
            for name, rules in self.rules.items()
            for link, slot in zip(program.incoming[name], rules.pushes, strict=True)
        }
        self.tables = {name: Table(group, self.rules[name]) for name, group in program.groups.items()}
        self.spare: dict[Buffer, Tensor] = {}
        """The tape of the last backward pass, for the next call to take."""
        self._needs: dict[tuple[tuple[str, str], ...], Needs] = {}
        self._passes: dict[tuple[Needs, frozenset[str] | None], Pass] = {}

    def needs(self, wanted: tuple[tuple[str, str], ...]) -> Needs:
        """What it takes to get the gradients of these (role, name) pairs."""
        if wanted not in self._needs:
            program = self.program
            links, inputs = ({name for role, name in wanted if role == kind} for kind in ("weight", "input"))
            sources = inputs | {name for role, name in wanted if role == "history"}
            groups = {name for role, name in wanted if role == "state"}
            groups |= {name for name, g in program.groups.items() if any(("learned", k) in wanted for k in g.learned)}
            groups |= {link.target for name, link in program.links.items() if name in links or link.source in sources}
            edges = [(program.owners.get(link.source), link.target) for link in program.links.values()]
            while later := {target for source, target in edges if source in groups} - groups:
                groups |= later
            self._needs[wanted] = Needs(frozenset(groups), frozenset(links), frozenset(inputs))
        return self._needs[wanted]

    def forward(self, needs: Needs) -> Pass:
        """The forward pass, keeping the tape that `needs` calls for."""
        if (needs, None) not in self._passes:
            stages = tuple(self._forward_stage(names, needs) for names in self.program.stages)
            self._passes[needs, None] = self._pass(stages, False)
        return self._passes[needs, None]

    def backward(self, needs: Needs, given: frozenset[str]) -> Pass:
        """The backward pass, when the signals in `given` have cotangents from outside."""
        if (needs, given) not in self._passes:
            wanted = (names for names in reversed(self.program.stages) if names[0] in needs.groups)
            stages = [self._backward_stage(names, needs, given) for names in wanted]
            for name in (name for name in self.program.inputs if name in needs.inputs):
                stages.append(Stage(self._pulls(Buffer("d_input", name), given)[0], ()))
            self._passes[needs, given] = self._pass(tuple(stages), True)
        return self._passes[needs, given]

    def _source(self, link: str) -> Port:
        source, delay = self.program.links[link].source, self.program.links[link].delay
        return Port(Buffer("signal", source), self.program.lags[source] - delay)

    def _tape(self, name: str) -> Iterator[Port]:
        return (Port(Buffer("tape", name), plane=i) for i in range(self.rules[name].tape))

    def _forward_stage(self, names: tuple[str, ...], needs: Needs) -> Stage:
        program, before, updates = self.program, [], []
        for name in names:
            links, rules, taping = program.incoming[name], self.rules[name], name in needs.groups
            products = {
                k: Product(Buffer("drive", k), self._source(k), k if program.links[k].weighted else None, False)
                for k in links
            }
            before += [product for k, product in products.items() if k not in program.recurrent]
            inner = tuple(product for k, product in products.items() if k in program.recurrent)
            feeds = tuple(Port(Buffer("drive", k)) for k in links)
            emits = [Port(Buffer("signal", s), program.lags[s]) for s in self.signals[name]]
            emits += self._tape(name) if taping else ()
            updates.append(Update(name, inner, rules.taping if taping else rules.forward, feeds, tuple(emits)))
        return Stage(tuple(before), tuple(updates))

    def _pulls(self, target: Buffer, given: frozenset[str]) -> tuple[tuple[Product, ...], tuple[Product, ...]]:
        """The products that sum a signal's cotangent: those from later stages, and those from its own."""
        program = self.program
        links = sorted(
            (k for k, v in program.links.items() if v.source == target.name), key=program.recurrent.__contains__
        )
        terms: list[tuple[Port, str | None]] = [(Port(Buffer("given", target.name)), None)] * (target.name in given)
        for k in links:
            terms.append((Port(self.pushes[k], program.links[k].delay), k if program.links[k].weighted else None))
        products = tuple(Product(target, port, link, i > 0) for i, (port, link) in enumerate(terms))
        outer = sum(product.link not in program.recurrent for product in products)
        return products[:outer], products[outer:]

    def _backward_stage(self, names: tuple[str, ...], needs: Needs, given: frozenset[str]) -> Stage:
        before: list[Product] = []
        updates, after = [], []
        for name in reversed(names):
            inner: list[Product] = []
            feeds: list[Port | None] = []
            for signal in self.signals[name]:
                early, late = self._pulls(Buffer("pull", signal), given)
                before += early
                inner += late
                feeds.append(Port(Buffer("pull", signal)) if early or late else None)
            rule = self.rules[name].backward
            emits = tuple(Port(Buffer("push", name, slot)) for slot in range(len(rule.emits)))
            updates.append(Update(name, tuple(inner), rule, (*feeds, *self._tape(name)), emits))
            after += [
                Outer(k, self._source(k), self.pushes[k]) for k in self.program.incoming[name] if k in needs.links
            ]
        return Stage(tuple(before), tuple(updates), tuple(after))

    def _pass(self, stages: tuple[Stage, ...], backward: bool) -> Pass:
        program = self.program
        ports: list[Port] = []
        for stage in stages:
            for product in (*stage.before, *(p for update in stage.updates for p in update.products)):
                ports += product.source, Port(product.target)
            for update in stage.updates:
                ports += filter(None, (*update.feeds, *update.emits))
                ports += Port(Buffer("carry", update.group)), Port(Buffer("table", update.group))
            ports += (outer.source for outer in stage.after)

        def width(buffer: Buffer) -> int:
            if buffer.kind in ("signal", "given", "d_input", "pull"):
                return program.widths[buffer.name]
            return program.groups[program.links[buffer.name].target if buffer.kind == "drive" else buffer.name].size

        scratch = {port.buffer: 0 for port in ports if port.buffer.kind in ("drive", "pull", "push")}
        for link, push in self.pushes.items():
            if push in scratch:
                scratch[push] = max(scratch[push], program.links[link].delay)
        binary = frozenset(Buffer("signal", s) for s in self.binary)
        return Pass(
            stages, backward, {port.buffer: width(port.buffer) for port in ports}, scratch, binary, program.links
        )
