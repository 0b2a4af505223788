"""Finds the cells whose backward update does not depend on a signal's gradient at all.

A spike's gradient is only ever multiplied by the surrogate derivative. If that is exactly zero away from the threshold,
the gradient need not be computed there. A gate is the condition, on the tape alone, under which it is needed. It is
read from the traced expressions, so it serves any surrogate, however it is written.
"""

from collections.abc import Container, Sequence
from functools import reduce
from operator import or_

from snn.kernels.tracing.expression import Node, ancestors

_Need = Node | bool
"""Where a value depends on the signal's gradient: everywhere, nowhere, or where a condition holds."""

_KEEP_ZERO = frozenset({"neg", "abs", "sqrt", "sin", "expm1", "div"})  # they are zero where their first argument is


def gate(adjoint: Sequence[Node], d_signal: Node, forward: Container[Node]) -> Node | None:
    """A condition outside which any finite `d_signal` gives the same `adjoint`, or None if there is no useful one.

    It follows `d_signal` through the adjoint's operations. A product does not depend on it where the other factor is
    zero, and a `where` does not if it takes its other branch. Only factors that are often zero are used as conditions.
    The `forward` step's own conditions, such as a refractory period or a floor, spare too few cells to repay a gate.
    """
    # Nodes that depend on any gradient, and forward values that can be zero over a whole range of voltages.
    gradients, vanishing = set[Node](), set[Node]()
    needs: dict[Node, _Need] = {}
    for node in ancestors(adjoint):
        # Whether this is a `where` whose condition the surrogate derivative computed, from the tape alone.
        chooses = node.op == "where" and node.args[0] not in forward and node.args[0] not in gradients
        if node.op.startswith("d_") or gradients.intersection(node.args):
            gradients.add(node)
        elif _may_vanish(node, vanishing, chooses):
            vanishing.add(node)
        need = node is d_signal or _either(*(needs[arg] for arg in node.args))
        if node.op == "mul":
            for factor in vanishing.intersection(node.args):
                need = _both(need, factor.as_bool())
        elif chooses:
            condition, yes, no = node.args
            if needs[yes] is False or needs[no] is False:
                need = _both(need, condition if needs[no] is False else ~condition)
        needs[node] = need
    need = _either(*(needs[node] for node in adjoint))
    return need if isinstance(need, Node) else None


def _may_vanish(node: Node, vanishing: Container[Node], chooses: bool) -> bool:
    """Whether a forward value can be exactly zero over a whole range of voltages, as `relu` can and `1 / x` cannot."""
    found = [arg in vanishing for arg in node.args]
    if node.op == "literal":
        return node.label == 0
    if node.op == "mul" or chooses:
        return any(found[-2:])
    if node.op in ("add", "sub"):  # the second case is `1 - mask`
        return all(found) or (node.binary and found[1])
    return node.op in _KEEP_ZERO and found[0]


def _both(need: _Need, condition: Node) -> _Need:
    """Narrows a need to where the condition holds."""
    return need & condition if isinstance(need, Node) else need and condition


def _either(*needs: _Need) -> _Need:
    """Where any of the needs holds."""
    if any(need is True for need in needs):
        return True
    conditions = [need for need in dict.fromkeys(needs) if isinstance(need, Node)]
    return reduce(or_, conditions) if conditions else False
