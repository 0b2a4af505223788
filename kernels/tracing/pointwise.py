"""Splits a traced step into a forward and a backward update, with the least tape between them."""

from dataclasses import dataclass, replace
from functools import cached_property

import networkx as nx

from snn.kernels.tracing.expression import Node, ancestors
from snn.kernels.tracing.gates import gate
from snn.kernels.tracing.trace import Trace


@dataclass(frozen=True, eq=False)
class Pointwise:
    """One step of one group, in either direction: `carry, feeds, rows -> next_carry, emits`."""

    carry: tuple[Node, ...]
    feeds: tuple[Node, ...]
    rows: tuple[Node, ...]
    next_carry: tuple[Node, ...]
    emits: tuple[Node, ...]
    gates: tuple[Node | None, ...] = ()
    """In a backward update, for each signal: the condition on the tape under which its cotangent is used, if any."""


class Rules:
    """The updates of one group. Those for gradients are worked out when they are first wanted."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._totals = trace, _leaves(trace, "d_row", len(trace.d_rows))
        summed = (total + gradient for total, gradient in zip(self._totals, trace.d_rows.values(), strict=True))
        self._d_carry, self._d_drives = (*trace.d_states, *summed), tuple(dict.fromkeys(trace.d_drives))
        needed = ancestors((*trace.states, *trace.signals, *self._d_carry, *self._d_drives))
        rows = tuple(dict.fromkeys((*trace.d_rows, *(node for node in needed if node.op == "row"))))
        state, drives = _leaves(trace, "state", len(trace.states)), _leaves(trace, "drive", len(trace.d_drives))
        self.forward = Pointwise(state, drives, rows, trace.states, trace.signals)
        """Carries the state, is fed the drives, and emits the signals."""
        self.d_drive_indices = tuple(self._d_drives.index(node) for node in trace.d_drives)
        """Which emit of `backward` is each drive's cotangent."""

    @cached_property
    def taping(self) -> Pointwise:
        """`forward`, emitting the tape after the signals."""
        return replace(self.forward, emits=(*self.forward.emits, *(node.as_float() for node in self._kept)))

    @cached_property
    def backward(self) -> Pointwise:
        """Carries the state's cotangent, then running gradients of the first rows.

        It is fed the signals' cotangents, then the tape, and emits each distinct drive cotangent.
        """
        trace = self._trace
        carry = *_leaves(trace, "d_state", len(trace.states)), *self._totals
        d_signals = _leaves(trace, "d_signal", len(trace.signals))
        forward = set(ancestors((*trace.states, *trace.signals)))
        gates = tuple(gate((*self._d_carry, *self._d_drives), d_signal, forward) for d_signal in d_signals)
        return Pointwise(carry, (*d_signals, *self._kept), self.forward.rows, self._d_carry, self._d_drives, gates)

    @property
    def tape(self) -> int:
        return len(self._kept)

    @cached_property
    def _kept(self) -> tuple[Node, ...]:
        return _tape((*self._d_carry, *self._d_drives))


def _leaves(trace: Trace, kind: str, count: int) -> tuple[Node, ...]:
    return tuple(trace.pool.leaf(kind, i) for i in range(count))


def _tape(adjoint: tuple[Node, ...]) -> tuple[Node, ...]:
    """The fewest forward values from which the adjoint can recompute all it needs: a minimum vertex cut."""
    nodes = ancestors(adjoint)
    backward: set[Node] = set()
    flow = nx.DiGraph()
    flow.add_nodes_from((source := -1, sink := -2))
    for node in nodes:
        if node.op.startswith("d_") or backward.intersection(node.args):
            backward.add(node)
            flow.add_edges_from((2 * arg.index + 1, sink) for arg in node.args if arg not in backward)
            continue
        flow.add_edge(2 * node.index, 2 * node.index + 1, capacity=1)
        flow.add_edges_from((2 * arg.index + 1, 2 * node.index) for arg in node.args)
        if node.op in ("state", "drive"):
            flow.add_edge(source, 2 * node.index)
        if node in adjoint:
            flow.add_edge(2 * node.index + 1, sink)
    _, (before, after) = nx.minimum_cut(flow, source, sink)
    varying = nx.descendants(flow, source)
    return tuple(n for n in nodes if 2 * n.index in before and 2 * n.index + 1 in after and 2 * n.index in varying)
