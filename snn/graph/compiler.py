"""From a declared network to a bundle: cycles, delays in steps, and default weights."""

from dataclasses import replace
from typing import Any

import networkx as nx

from snn.dynamics.keywords import strict_keywords
from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.defaults import default_initializers
from snn.graph.elements import Graph
from snn.graph.network import Network
from snn.graph.recipe import TrainSpec
from snn.storage import check_size
from snn.units import nearest_steps


@strict_keywords
def compile(network: Network, *, training: TrainSpec | None = None) -> Bundle:
    """Checks a network as a whole and freezes it, with its training recipe, into a bundle."""
    if not isinstance(network, Network):
        raise SnnError(f"snn.compile: expected a Network, got {type(network).__name__}")
    if not isinstance(training, TrainSpec | None):
        raise SnnError(f"snn.compile: training must be a TrainSpec, got {type(training).__name__}")
    if not network.populations and not network.operations:
        raise SnnError(f"network {network.name!r} has no population or operation")
    tables: dict[str, Any] = {
        table: {name: replace(element, network=None) for name, element in getattr(network, table).items()}
        for table in ("inputs", "populations", "projections", "operations", "parameters", "outputs", "observables")
    }
    graph = Graph(network.name, network.dt_ms, **tables)
    wiring = _wiring(graph)
    graph = _with_delays(graph, wiring)
    defaults = default_initializers(graph, wiring)
    parameters = {name: replace(w, initializer=w.initializer or defaults[name]) for name, w in graph.parameters.items()}
    graph = replace(graph, parameters=parameters)
    return Bundle(graph, training and training.resolve(graph))


def _wiring(graph: Graph) -> nx.DiGraph:
    wiring = nx.DiGraph()
    wiring.add_nodes_from([*graph.inputs, *graph.populations, *graph.operations])
    wiring.add_edges_from((graph.origin(op.source), op.id) for op in graph.operations.values())
    wiring.add_edges_from((graph.origin(k.source), k.target) for k in graph.projections.values() if k.enabled)
    return wiring


def _with_delays(graph: Graph, wiring: nx.DiGraph) -> Graph:
    component = {name: i for i, names in enumerate(nx.strongly_connected_components(wiring)) for name in names}
    instant = nx.DiGraph((graph.origin(op.source), op.id, {"name": op.id}) for op in graph.operations.values())
    projections = {}
    for name, projection in graph.projections.items():
        if not graph.is_stepwise(projection.source):
            raise SnnError(
                f"projection {name!r}: {projection.source} is computed after the run, so it cannot be a source"
            )
        source = graph.origin(projection.source)
        recurrent = component[source] == component[projection.target]
        least = (recurrent or projection.connection in ("recurrent", "feedback")) and projection.delay_ms != 0
        steps = max(int(least), int(nearest_steps(projection.delay_ms or 0.0, graph.dt_ms)))
        check_size(f"the delay of projection {name!r}", 4 * steps * graph.signals[projection.source].width)
        projections[name] = replace(
            projection, delay_steps=steps, connection="recurrent" if recurrent else "feedforward"
        )
        if steps == 0 and projection.enabled:
            instant.add_edge(source, projection.target, name=name)
    if not nx.is_directed_acyclic_graph(instant):
        cycle = nx.find_cycle(instant)
        names = ", ".join(repr(instant.edges[edge]["name"]) for edge in cycle)
        path = " -> ".join([cycle[0][0], *(target for _, target in cycle)])
        raise SnnError(f"the cycle {path} has zero delay: give one of {names} a delay, or leave its delay out")
    return replace(graph, projections=projections)
