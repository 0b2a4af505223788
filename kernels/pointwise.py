"""Splits a traced step into a forward and a backward update, with the least tape between them."""

from dataclasses import dataclass

import networkx as nx

from snn.kernels.expression import Node, ancestors
from snn.kernels.trace import Trace


@dataclass(frozen=True, eq=False)
class Pointwise:
    """One step of one group, in either direction: `carry, feeds, rows -> next_carry, emits`."""

    carry: tuple[Node, ...]
    feeds: tuple[Node, ...]
    rows: tuple[Node, ...]
    next_carry: tuple[Node, ...]
    emits: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Rules:
    """The updates of one group."""

    forward: Pointwise
    """Carries the state, is fed the drives, and emits the signals."""
    taping: Pointwise
    """The same, emitting the tape after the signals."""
    backward: Pointwise
    """Carries the state's cotangent, then running gradients of the first rows. Is fed the signals' cotangents,
    then the tape. Emits each distinct drive cotangent."""
    pushes: tuple[int, ...]
    """Which emit of `backward` is each drive's cotangent."""

    @property
    def tape(self) -> int:
        return len(self.taping.emits) - len(self.forward.emits)


def derive(trace: Trace) -> Rules:
    def leaves(kind: str, count: int) -> tuple[Node, ...]:
        return tuple(trace.pool.leaf(kind, i) for i in range(count))

    state, drives = leaves("state", len(trace.states)), leaves("drive", len(trace.d_drives))
    totals = leaves("d_row", len(trace.d_rows))
    summed = tuple(total + gradient for total, gradient in zip(totals, trace.d_rows.values(), strict=True))
    pushed = tuple(dict.fromkeys(trace.d_drives))
    adjoint = (*trace.d_states, *summed, *pushed)
    tape = _tape(adjoint)
    used = (node for node in ancestors((*trace.states, *trace.signals, *adjoint)) if node.op == "row")
    rows = tuple(dict.fromkeys((*trace.d_rows, *used)))
    return Rules(
        Pointwise(state, drives, rows, trace.states, trace.signals),
        Pointwise(state, drives, rows, trace.states, (*trace.signals, *(node.as_float() for node in tape))),
        Pointwise(
            (*leaves("d_state", len(state)), *totals),
            (*leaves("d_signal", len(trace.signals)), *tape),
            rows,
            (*trace.d_states, *summed),
            pushed,
        ),
        tuple(pushed.index(node) for node in trace.d_drives),
    )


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
