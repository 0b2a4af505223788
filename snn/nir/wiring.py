"""Reduces a NIR graph to its inputs, cells, pooling and outputs, joined by delayed matrices and convolutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import nir
import numpy as np

from snn.errors import SnnError
from snn.kernels.cycles import components, find_cycle
from snn.nir.conventions import Clock
from snn.nir.nodes import CELLS, POOLS, WINDOWED, Node, Shape, Window, follow_shapes
from snn.storage import check_size

_MAPS = ("Linear", "Affine", "Scale", "Delay", "Flatten", "Identity", *WINDOWED)


class Route(NamedTuple):
    source: str | None
    """One of `Wiring.nodes`. None is the constant 1 that a bias multiplies."""
    delay: int | tuple[int, ...] = 0
    """In steps: one for all, or one for each element of the source."""
    window: Window | None = None
    """That of a convolution."""


BIAS = Route(None)

Terms = dict[Route, np.ndarray]
"""A sum of delayed sources, each with its weight.

That is a [source, target] matrix, the diagonal of one if it is one-dimensional, or the kernel of a route with a window.
"""


@dataclass(frozen=True)
class Wiring:
    nodes: dict[str, Node]
    """The inputs, cells, pooling and outputs, and a "Sum" wherever two maps in a row cannot be multiplied out."""
    taken: dict[str, Shape]
    emitted: dict[str, Shape]
    terms: dict[str, Terms]
    """What each of the nodes receives, unless it is an input."""

    def whole(self, name: str) -> Terms:
        """What a node emits, as terms."""
        return {Route(name): np.ones(math.prod(self.emitted[name]))}

    def is_copy(self, route: Route, weight: np.ndarray, shape: Shape) -> bool:
        """Whether a term is its source, in this shape and unchanged but for one delay."""
        if route.source is None or isinstance(route.delay, tuple) or self.emitted[route.source] != shape:
            return False
        return weight.ndim == 1 and bool((weight == 1).all())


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
    kept = {name: node for name, node in nodes.items() if node.kind not in _MAPS}
    wiring = Wiring(kept, *follow_shapes(nodes, links), {})

    cells = [name for name, node in nodes.items() if node.kind in CELLS]
    sent = {name: wiring.whole(name) for name in inputs + cells}
    stateless = links.subgraph(nodes.keys() - sent.keys())
    if cycle := find_cycle(stateless.edges):
        raise SnnError(f"a NIR loop has no neuron in it: {' -> '.join(cycle[:-1])}")

    def arriving(name: str) -> Terms:
        return _summed(item for source in sorted(links.predecessors(name)) for item in sent[source].items())

    for name in nx.lexicographical_topological_sort(stateless):
        sent[name] = _through(nodes[name], arriving(name), wiring, clock)
    ends = {name: arriving(name) for name, node in nodes.items() if node.kind in ("Output", *CELLS)}
    terms = ends | wiring.terms  # cells come first, so that no loop is closed at the edge into a pooling node
    _separate_undelayed(terms)
    _delay_loops(terms, inputs)
    return Wiring(wiring.nodes, wiring.taken, wiring.emitted, terms)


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


def _through(node: Node, terms: Terms, wiring: Wiring, clock: Clock) -> Terms:
    """What a stateless node emits. It joins the wiring if it pools, and so does a sum that it needs."""
    shape = wiring.taken[node.name]
    if node.kind in POOLS and node.window(shape).padding == (0, 0):
        wiring.nodes[node.name], wiring.terms[node.name] = node, terms
        return wiring.whole(node.name)
    if node.kind in WINDOWED:
        needs_sum = not all(wiring.is_copy(route, weight, shape) for route, weight in terms.items())
    else:  # only one delay for all can be folded into a convolution
        mixes = node.kind in ("Linear", "Affine", "Scale") or (node.kind == "Delay" and np.ptp(node.array("delay")) > 0)
        needs_sum = mixes and any(route.window for route in terms)
    if needs_sum:
        name = f"{node.name}_input"
        while name in wiring.emitted:
            name += "_"
        wiring.nodes[name], wiring.terms[name] = Node(name, "Sum", None), terms
        wiring.taken[name] = wiring.emitted[name] = shape
        terms = wiring.whole(name)
    return _summed(_mapped(node, terms, shape, clock))


def _mapped(node: Node, terms: Terms, shape: Shape, clock: Clock) -> Iterator[tuple[Route, np.ndarray]]:
    """The terms that a node makes of those that it can take as they are. `shape` is what arrives."""
    if node.kind in ("Linear", "Affine"):
        weight = node.array("weight").T
        yield from ((route, m @ weight if m.ndim == 2 else m[:, None] * weight) for route, m in terms.items())
        if node.kind == "Affine" and (bias := node.row("bias", weight.shape[1:])).any():
            yield BIAS, bias[None]
    elif node.kind in WINDOWED:
        window = node.window(shape)
        channels, pixels = window.shape[0], math.prod(window.shape[1:])
        if node.kind in POOLS:  # `ops.pool` has no padding, so this is a convolution of each channel with a constant
            area = math.prod(window.size)
            check_size(str(node), 8 * channels * area)
            kernel = np.full((channels, 1, *window.size), 1 / area if POOLS[node.kind] == "mean" else 1.0)
        else:
            kernel = node.array("weight")
            if node.content.bias is not None and (bias := node.row("bias", (channels,))).any():
                yield BIAS, bias.repeat(pixels)[None]
        yield from ((route._replace(window=window), kernel) for route in terms)
    elif node.kind == "Scale":
        yield from ((route, m * node.row("scale", shape)) for route, m in terms.items())
    elif node.kind == "Delay":
        yield from _delayed(node, terms, clock.steps(node.row("delay", shape), str(node)))
    else:
        yield from terms.items()


def _delayed(node: Node, terms: Terms, steps: np.ndarray) -> Iterator[tuple[Route, np.ndarray]]:
    """Before a matrix, delays belong to the sources. After one, each distinct delay takes its own columns."""
    distinct = np.unique(steps).tolist()
    size = sum(m.nbytes for m in terms.values() if m.ndim == 2)
    check_size(f"{node}, with a matrix for each of its {len(distinct)} delays,", size * len(distinct))
    for delay in distinct:
        for route, m in terms.items():
            if m.ndim == 2:
                yield _with_delay(route, np.add(route.delay, delay)), m * (steps == delay)
            elif delay == distinct[0]:
                yield _with_delay(route, np.add(route.delay, steps)), m


def _with_delay(route: Route, steps: np.ndarray) -> Route:
    return route._replace(delay=tuple(steps.tolist()) if np.ptp(steps) else int(steps.max()))


def _summed(items: Iterator[tuple[Route, np.ndarray]]) -> Terms:
    terms: Terms = {}
    for route, matrix in items:
        if route in terms:
            matrix = terms[route] + matrix if terms[route].ndim == matrix.ndim else dense(terms[route]) + dense(matrix)
        terms[route] = matrix
    return terms


def _separate_undelayed(terms: dict[str, Terms]) -> None:
    """On a loop, gives a route's undelayed sources a route of their own. The compiler would delay them by a step."""
    links = nx.DiGraph((route.source, name) for name in terms for route in terms[name] if route.source)
    loop = {name: i for i, names in enumerate(components(list(links), links.edges)) for name in names}

    def parts(name: str) -> Iterator[tuple[Route, np.ndarray]]:
        for route, m in terms[name].items():
            if (
                route.source
                and isinstance(route.delay, tuple)
                and 0 in route.delay
                and loop[route.source] == loop[name]
            ):
                steps = np.array(route.delay)
                yield Route(route.source), (m.T * (steps == 0)).T
                yield _with_delay(route, steps.clip(min=1)), (m.T * (steps > 0)).T
            else:
                yield route, m

    for name in terms:
        terms[name] = _summed(parts(name))


def _delay_loops(terms: dict[str, Terms], inputs: list[str]) -> None:
    """Gives one step to the edge that closes each undelayed loop, walking depth first from the inputs."""
    instant = nx.DiGraph()
    instant.add_nodes_from([*inputs, *terms])
    instant.add_edges_from((r.source, name) for name in terms for r in terms[name] if r.source and not np.min(r.delay))
    finished = {name: i for i, name in enumerate(nx.dfs_postorder_nodes(instant))}
    for source, target in instant.edges:
        if finished[source] <= finished[target]:
            terms[target] = _summed(
                (r._replace(delay=1) if (r.source, r.delay) == (source, 0) else r, m) for r, m in terms[target].items()
            )
