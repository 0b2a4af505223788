"""Cycles in a directed graph, which is given as its edges."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import networkx as nx

Node = TypeVar("Node", bound=Hashable)


def find_cycle(edges: Iterable[tuple[Node, Node]]) -> list[Node]:
    """The nodes along one cycle, with the first repeated at the end. The list is empty if there is no cycle."""
    try:
        cycle = nx.find_cycle(nx.DiGraph(list(edges)))
    except nx.NetworkXNoCycle:
        return []
    return [cycle[0][0], *(target for _, target in cycle)]


def components(nodes: Sequence[Node], edges: Iterable[tuple[Node, Node]]) -> list[list[Node]]:
    """The strongly connected components, each after those that feed it. Nodes share one if they share a cycle.

    Within a component the nodes keep their order.
    """
    index = {node: i for i, node in enumerate(nodes)}
    graph = nx.empty_graph(len(nodes), nx.DiGraph)
    graph.add_edges_from((index[source], index[target]) for source, target in edges)
    parts = nx.condensation(graph)
    members = (sorted(parts.nodes[part]["members"]) for part in nx.lexicographical_topological_sort(parts))
    return [[nodes[i] for i in part] for part in members]
