"""From a declared network to a bundle: cycles, delays in steps, and default weights."""

from dataclasses import replace
from itertools import pairwise

import networkx as nx

from snn.dynamics.keywords import strict_keywords
from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.defaults import default_initializers
from snn.graph.graph import Graph
from snn.graph.learned_delays import from_one_step
from snn.graph.network import Network
from snn.graph.recipe import TrainSpec
from snn.kernels.cycles import components, find_cycle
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
    graph = network.declared()
    graph.samples  # noqa: B018  (it refuses stimuli that disagree on the number of samples)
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
    between_cells = [(k.source, k.target) for k in graph.projections.values() if k.enabled and k.source]
    wiring.add_edges_from((graph.origin(source), target) for source, target in between_cells)
    return wiring


def _with_delays(graph: Graph, wiring: nx.DiGraph) -> Graph:
    component = {name: i for i, names in enumerate(components(list(wiring), wiring.edges)) for name in names}
    # The element behind each (source, target) edge that acts within one step.
    instant = {(graph.origin(op.source), op.id): op.id for op in graph.operations.values()}
    projections, parameters = {}, dict(graph.parameters)
    for name, projection in graph.projections.items():
        if projection.source is None:
            projections[name] = replace(projection, connection="feedforward")
            continue
        if not graph.is_stepwise(projection.source):
            raise SnnError(
                f"projection {name!r}: {projection.source} is computed after the run, so it cannot be a source"
            )
        if projection.modulator and not graph.is_stepwise(projection.modulator):
            raise SnnError(
                f"projection {name!r}: {projection.modulator} is computed after the run, so it cannot modulate"
            )
        source, width = graph.origin(projection.source), graph.signals[projection.source].width
        recurrent = component[source] == component[projection.target]
        least = (recurrent or projection.connection in ("recurrent", "feedback")) and projection.delay_ms != 0
        projection = replace(
            projection,
            connection="recurrent" if recurrent else "feedforward",
            delay_steps=max(int(least), int(nearest_steps(projection.delay_ms or 0.0, graph.dt_ms))),
            delays=projection.delays and replace(projection.delays, least_steps=int(least)),
        )
        if projection.learned_delay and least:
            parameters[projection.learned_delay] = from_one_step(parameters[projection.learned_delay], graph.dt_ms)
            graph = replace(graph, parameters=dict(parameters))
        steps, longest = graph.delay_limits(projection)
        check_size(f"the delay of projection {name!r}", 4 * max(longest * width, (longest - steps) * projection.size))
        projections[name] = replace(projection, delay_steps=steps)
        if steps == 0 and projection.enabled:
            instant[source, projection.target] = name
    if cycle := find_cycle(instant):
        names = ", ".join(repr(instant[edge]) for edge in pairwise(cycle))
        path = " -> ".join(cycle)
        raise SnnError(f"the cycle {path} has zero delay: give one of {names} a delay, or leave its delay out")
    return replace(graph, projections=projections)
