"""Reduces a NIR graph to its inputs, cells and outputs, joined by delayed matrices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx
import nir
import numpy as np

from snn.errors import SnnError
from snn.kernels.cycles import find_cycle
from snn.nir.conventions import Clock
from snn.storage import check_size

CELLS = ("LIF", "CubaLIF", "LI", "CubaLI")
_MAPS = ("Linear", "Affine", "Scale", "Delay", "Flatten", "Identity")


class Route(NamedTuple):
    source: str | None
    """An input or a cell. None is the constant 1 that a bias multiplies."""
    delay: int


Terms = dict[Route, np.ndarray]
"""A sum of delayed sources, each times a [source, target] matrix or, if one-dimensional, that diagonal."""


@dataclass(frozen=True)
class Node:
    """A NIR node, named by its path through any subgraphs."""

    name: str
    kind: str
    content: Any

    def __str__(self) -> str:
        return f"NIR node {self.name!r} ({self.kind})"

    def array(self, key: str) -> np.ndarray:
        value = getattr(self.content, key)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
            raise SnnError(f"{self}: expected finite numbers in {key}")
        return array.astype(np.float64)

    def row(self, key: str, width: int) -> np.ndarray:
        """One value for each channel."""
        values = self.array(key).ravel()
        if values.size not in (1, width):
            raise SnnError(f"{self}: {key} has {values.size} values, but {width} channels arrive")
        return np.broadcast_to(values, width)


@dataclass(frozen=True)
class Wiring:
    nodes: dict[str, Node]
    """The inputs, cells and outputs."""
    widths: dict[str, int]
    terms: dict[str, Terms]
    """What each cell and output receives."""


def read_wiring(graph: nir.NIRGraph, clock: Clock) -> Wiring:
    nodes: dict[str, Node] = {}
    links = nx.DiGraph()
    _unnest(graph, "", nodes, links)
    unsupported = [str(node) for node in nodes.values() if node.kind not in ("Input", "Output", *CELLS, *_MAPS)]
    if unsupported:
        raise SnnError(f"cannot import {', '.join(unsupported)}; the supported nodes are {', '.join(CELLS + _MAPS)}")
    inputs = [name for name, node in nodes.items() if node.kind == "Input"]
    if not inputs or all(node.kind != "Output" for node in nodes.values()):
        raise SnnError("a NIR graph needs an Input node and an Output node")
    for name in inputs:
        if links.in_degree(name):
            raise SnnError(f"{nodes[name]} has an incoming edge")
    widths = _widths(nodes, links, inputs)

    cells = [name for name, node in nodes.items() if node.kind in CELLS]
    emitted: dict[str, Terms] = {name: {Route(name, 0): np.ones(widths[name])} for name in inputs + cells}
    stateless = links.subgraph(nodes.keys() - emitted.keys())
    if cycle := find_cycle(stateless.edges):
        raise SnnError(f"a NIR loop has no neuron in it: {' -> '.join(cycle[:-1])}")

    def arriving(name: str) -> Terms:
        return _summed(item for source in sorted(links.predecessors(name)) for item in emitted[source].items())

    for name in nx.topological_sort(stateless):
        emitted[name] = _summed(_mapped(nodes[name], arriving(name), widths[name], clock))
    kept = {name: node for name, node in nodes.items() if node.kind not in _MAPS}
    terms = {name: arriving(name) for name in kept if name not in inputs}
    _delay_loops(terms, inputs)
    return Wiring(kept, widths, terms)


def dense(matrix: np.ndarray) -> np.ndarray:
    if matrix.ndim == 2:
        return matrix
    check_size(f"a one-to-one connection of {len(matrix)} channels", 8 * len(matrix) ** 2)
    return np.diag(matrix)


def _unnest(graph: nir.NIRGraph, prefix: str, nodes: dict[str, Node], links: nx.DiGraph) -> None:
    """Adds a graph's nodes and edges. A subgraph's own Input and Output only pass values on."""
    for key, content in sorted(graph.nodes.items()):
        name, kind = prefix + key, type(content).__name__
        if kind == "NIRGraph":
            _unnest(content, f"{name}/", nodes, links)
        elif name in nodes:
            raise SnnError(f"two NIR nodes have the path {name!r}")
        else:
            nodes[name] = Node(name, "Identity" if prefix and kind in ("Input", "Output") else kind, content)
            links.add_node(name)

    def end(key: str, side: str) -> str:
        content, inner = graph.nodes.get(key), None
        if content is None:  # "subgraph.node"
            key, _, inner = key.rpartition(".")
            content = graph.nodes.get(key)
        if type(content).__name__ == "NIRGraph":
            inside = [k for k, node in content.nodes.items() if type(node).__name__ == side and inner in (None, k)]
            if len(inside) != 1:
                raise SnnError(f"an edge to or from the NIR subgraph {prefix + key!r} fits {len(inside)} {side} nodes")
            return f"{prefix}{key}/{inside[0]}"
        if content is None or inner is not None:
            raise SnnError(f"a NIR edge names {prefix + '.'.join(filter(None, (key, inner)))!r}, which is not a node")
        return prefix + key

    for source, target in graph.edges:
        edge = end(source, "Output"), end(target, "Input")
        if links.has_edge(*edge):
            raise SnnError(f"the NIR edge {edge[0]!r} -> {edge[1]!r} is listed twice")
        links.add_edge(*edge)


def _widths(nodes: dict[str, Node], links: nx.DiGraph, inputs: list[str]) -> dict[str, int]:
    """How many channels each node emits. Older exporters give cells one value for all, so widths follow the edges."""
    widths = {}
    for name in inputs:
        shape = nodes[name].content.input_type["input"]
        if shape is None or np.min(shape, initial=1) < 1:
            raise SnnError(f"{nodes[name]}: expected a shape of positive sizes, got {shape}")
        widths[name] = math.prod(int(size) for size in np.ravel(shape))
        check_size(str(nodes[name]), 8 * widths[name])
    expected = {}
    for source, target in nx.edge_bfs(links, inputs):
        node = nodes[target]
        if target not in widths:
            widths[target] = expected[target] = widths[source]
            if node.kind in ("Linear", "Affine"):
                shape = np.shape(node.content.weight)
                if len(shape) != 2:
                    raise SnnError(f"{node}: expected a two-dimensional weight, got shape {shape}")
                widths[target], expected[target] = shape
        if widths[source] != expected[target]:
            raise SnnError(f"{node} takes {expected[target]} channels, but {source!r} emits {widths[source]}")
    for name in nodes.keys() - widths.keys():
        raise SnnError(f"no input reaches {nodes[name]}")
    return widths


def _mapped(node: Node, terms: Terms, width: int, clock: Clock) -> Iterator[tuple[Route, np.ndarray]]:
    """What a stateless node emits."""
    if node.kind in ("Linear", "Affine"):
        weight = node.array("weight").T
        yield from ((route, m @ weight if m.ndim == 2 else m[:, None] * weight) for route, m in terms.items())
        if node.kind == "Affine" and (bias := node.row("bias", width)).any():
            yield Route(None, 0), bias[None]
    elif node.kind == "Scale":
        yield from ((route, m * node.row("scale", width)) for route, m in terms.items())
    elif node.kind == "Delay":
        steps = clock.steps(node.row("delay", width), str(node))
        distinct = np.unique(steps).tolist()
        size = sum(8 * width * len(m) for m in terms.values())
        check_size(f"{node}, with a matrix for each of its {len(distinct)} delays,", size * len(distinct))
        for delay in distinct:
            yield from ((Route(route.source, route.delay + delay), m * (steps == delay)) for route, m in terms.items())
    else:
        yield from terms.items()


def _summed(items: Iterator[tuple[Route, np.ndarray]]) -> Terms:
    terms: Terms = {}
    for route, matrix in items:
        if route in terms:
            matrix = terms[route] + matrix if terms[route].ndim == matrix.ndim else dense(terms[route]) + dense(matrix)
        terms[route] = matrix
    return terms


def _delay_loops(terms: dict[str, Terms], inputs: list[str]) -> None:
    """Gives one step to the edge that closes each undelayed loop, walking depth first from the inputs."""
    instant = nx.DiGraph()
    instant.add_nodes_from([*inputs, *terms])
    instant.add_edges_from((r.source, name) for name in terms for r in terms[name] if r.source and not r.delay)
    finished = {name: i for i, name in enumerate(nx.dfs_postorder_nodes(instant))}
    for source, target in instant.edges:
        if finished[source] <= finished[target]:
            late = Route(source, 0)
            terms[target] = _summed((Route(source, 1) if r == late else r, m) for r, m in terms[target].items())
