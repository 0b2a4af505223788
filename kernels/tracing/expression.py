"""Elementwise expressions, and the one table that spells their operations for Triton and for Numba."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

SPELLINGS: dict[str, tuple[str, str]] = {
    # operation: (Triton, Numba)
    "add": ("{0} + {1}", "simd.add({0}, {1})"),
    "sub": ("{0} - {1}", "simd.sub({0}, {1})"),
    "mul": ("{0} * {1}", "simd.mul({0}, {1})"),
    "div": ("{0} / {1}", "simd.div({0}, {1})"),
    "neg": ("-{0}", "simd.neg({0})"),
    "abs": ("tl.abs({0})", "simd.fabs({0})"),
    "exp": ("tl.exp({0})", "simd.exp({0})"),
    "expm1": ("functions.expm1({0})", "simd.expm1({0})"),
    "log": ("tl.log({0})", "simd.log({0})"),
    "sqrt": ("tl.sqrt_rn({0})", "simd.sqrt({0})"),
    "sin": ("tl.sin({0})", "simd.sin({0})"),
    "cos": ("tl.cos({0})", "simd.cos({0})"),
    "floor": ("tl.floor({0})", "simd.floor({0})"),
    "lt": ("{0} < {1}", "simd.lt({0}, {1})"),
    "le": ("{0} <= {1}", "simd.le({0}, {1})"),
    "eq": ("{0} == {1}", "simd.eq({0}, {1})"),
    "and": ("{0} & {1}", "simd.both({0}, {1})"),
    "or": ("{0} | {1}", "simd.either({0}, {1})"),
    "not": ("~{0}", "simd.invert({0})"),
    "where": ("tl.where({0}, {1}, {2})", "simd.where({0}, {1}, {2})"),
    "literal": ("tl.full((1, 1), {0}, tl.float32)", "simd.splat({0})"),
}
_BOOLEAN = frozenset({"lt", "le", "eq", "and", "or", "not"})


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda self, other: self.pool.apply(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Node:
    """A float32 or boolean value for every cell. A leaf has no arguments, and a label: its number or its name."""

    pool: Pool
    index: int
    op: str
    args: tuple[Node, ...] = ()
    label: Any = None

    @property
    def boolean(self) -> bool:
        return self.op in _BOOLEAN

    @cached_property
    def binary(self) -> bool:
        """Whether the operations prove that the value is 0 or 1, whatever the leaves hold."""
        if self.op == "literal":
            return self.label in (0, 1)
        if self.op == "where":
            return self.args[1].binary and self.args[2].binary
        if self.op == "sub":
            return self.args[0] is self.pool.wrap(1.0) and self.args[1].binary
        return self.boolean or (self.op in ("mul", "abs") and all(arg.binary for arg in self.args))

    def as_float(self) -> Node:
        return self.where(1.0, 0.0) if self.boolean else self

    def as_bool(self) -> Node:
        return self if self.boolean else ~self.equals(0.0)

    def where(self, yes: Node | float, no: Node | float) -> Node:
        return self.pool.apply("where", self, yes, no)

    def call(self, op: str) -> Node:
        return self.pool.apply(op, self)

    def __neg__(self) -> Node:
        return self.call("neg")

    def __invert__(self) -> Node:
        return self.call("not")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, equals = _operator("and"), _operator("or"), _operator("eq")


class Pool:
    """Makes nodes, each distinct one once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def _node(self, op: str, args: tuple[Node, ...] = (), label: Any = None) -> Node:
        return self._nodes.setdefault((op, args, label), Node(self, len(self._nodes), op, args, label))

    def leaf(self, kind: str, name: Any) -> Node:
        return self._node(kind, label=name)

    def wrap(self, value: Node | float) -> Node:
        return value if isinstance(value, Node) else self._node("literal", label=float(value))

    def apply(self, op: str, *operands: Node | float) -> Node:
        logical = len(operands) if op in ("and", "or", "not") else int(op == "where")
        args = tuple(x.as_bool() if i < logical else x.as_float() for i, x in enumerate(map(self.wrap, operands)))
        neutral = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}.get(op)
        if neutral is not None and args[1] is self.wrap(neutral):
            return args[0]
        if neutral is not None and op in ("add", "mul") and args[0] is self.wrap(neutral):
            return args[1]
        if op in ("not", "neg") and args[0].op == op:
            return args[0].args[0]
        return self._node(op, args)


def ancestors(results: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """Every node that `results` need, looking no further back than `known`, in an order that can be computed."""
    stop, seen, pending = set(known), set(), list(results)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(() if node in stop else node.args)
    return sorted(seen, key=lambda node: node.index)


def spell(
    results: Iterable[Node], known: Mapping[Node, str], language: Literal["triton", "numba"]
) -> tuple[list[str], dict[Node, str]]:
    """Lines of source that compute `results`, and the variable that holds each node.

    `known` gives float-valued source for the nodes to start from. Names from a graph never reach the text.
    """
    column = ("triton", "numba").index(language)
    lines: list[str] = []
    names: dict[Node, str] = {}
    for node in ancestors(results, known):
        if node in known and node.boolean:
            text = SPELLINGS["lt"][column].format(SPELLINGS["literal"][column].format(0.0), known[node])
        elif node in known:
            text = known[node]
        elif node.op == "literal":
            number = repr(node.label) if math.isfinite(node.label) else f"float('{node.label}')"
            text = SPELLINGS["literal"][column].format(number)
        else:
            text = SPELLINGS[node.op][column].format(*(names[arg] for arg in node.args))
        names[node] = f"v{len(names)}"
        lines.append(f"{names[node]} = {text}")
    return lines, names
