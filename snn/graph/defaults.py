"""Default weights: random draws sized so that a first network fires, and its gradients stay bounded."""

import math
from dataclasses import dataclass

import networkx as nx

from snn.dynamics.unitless import Unitless
from snn.graph.elements import Operation, Projection, Signal
from snn.graph.graph import Graph
from snn.graph.sparse import Background
from snn.graph.weights import Constant, Initializer, LowerClampedNormal, Normal

NOMINAL_RATE = 0.025
"""Spikes per ms expected of a source: the 25 Hz that inputs default to."""

_POPULATION_RATE = 0.04  # about what default weights make a population fire at
_SPIKES_A_TIME_CONSTANT = 0.8  # the same, for a membrane of 20 ms

# Positive weights from many sources average out, leaving the cells alike, so only about this many start above zero.
_ACTIVE_SOURCES = 24


@dataclass(frozen=True)
class _Aim:
    """The depolarisation that a projection should cause, in spans from rest to threshold."""

    mean: float
    spread: float
    """Of signed weights, which drive a cell by fluctuations."""
    one_signed: float
    """The mean, where weights are non-negative and must do all the work."""


_DRIVE = _Aim(mean=0.4, spread=1.0, one_signed=1.6)
_RECURRENCE = _Aim(mean=0.0, spread=0.2, one_signed=0.1)
_INHIBITION = _Aim(mean=0.0, spread=0.0, one_signed=0.3)
# An output need not fire, and larger random weights add spike noise that training is slow to remove.
_OUTPUT = _Aim(mean=0.0, spread=0.1, one_signed=0.1)


def default_initializers(graph: Graph, wiring: nx.DiGraph) -> dict[str, Initializer]:
    """An initialiser for every parameter that was given none."""
    backgrounds = {k.id: k.target for k in graph.projections.values() if k.source is None}
    backgrounds |= {injection.id: injection.target for injection in graph.injections.values()}
    wiring = nx.DiGraph(wiring)
    wiring.add_edges_from(backgrounds.items())  # activity starts at them, as it does at inputs
    depth = {name: i for i, layer in enumerate(nx.bfs_layers(wiring, [*graph.inputs, *backgrounds])) for name in layer}
    silent = (name for name, population in graph.populations.items() if not population.spiking)
    outputs = {name for name in silent if nx.descendants(wiring, name).isdisjoint(graph.populations)}

    def aim(projection: Projection) -> _Aim:
        if projection.port == "inhibitory":
            return _INHIBITION
        if projection.target in outputs:
            return _OUTPUT
        source = graph.origin(projection.source) if projection.source else projection.id
        onward = depth.get(source, math.inf) < depth.get(projection.target, math.inf)
        return _DRIVE if onward or projection.connection == "feedforward" else _RECURRENCE

    peers: dict[tuple[str, _Aim], list[Projection]] = {}
    for projection in graph.projections.values():
        peers.setdefault((projection.target, aim(projection)), []).append(projection)
    chosen = {
        projection.weight: _for_projection(graph, projection, goal, max(1, sum(peer.enabled for peer in group)))
        for (_, goal), group in peers.items()
        for projection in group
    }
    chosen |= {op.weight: _for_linear(graph, op) for op in graph.operations.values() if op.weight}
    unused = (name for name, w in graph.parameters.items() if w.initializer is None and name not in chosen)
    return chosen | {name: Normal(0.0, 1 / math.sqrt(graph.connectivity(name).mean_fan_in)) for name in unused}


def _unsliced(graph: Graph, signal: Signal) -> Signal:
    operation = graph.operations.get(signal.owner)
    return _unsliced(graph, graph.signals[operation.source]) if operation and operation.cells else signal


def _size(graph: Graph, signal: Signal) -> float:
    """The typical size of a signal that is not spikes."""
    signal = _unsliced(graph, signal)
    if (operation := graph.operations.get(signal.owner)) and (pooling := operation.pooling):
        return _size(graph, graph.signals[operation.source]) * (pooling.area if pooling.operation == "sum" else 1)
    if signal.signal_type == "voltage":
        scale = graph.populations[signal.owner].neuron.scale()
        return max(abs(scale.rest_mv), scale.span_mv)
    return 1.0


def _spike_train(graph: Graph, signal: Signal) -> tuple[float, float]:
    """The events per ms expected of one channel of spikes, and the size of each event."""
    signal = _unsliced(graph, signal)
    if (operation := graph.operations.get(signal.owner)) and (pooling := operation.pooling):
        rate, size = _spike_train(graph, graph.signals[operation.source])
        if pooling.operation == "max":  # neighbours often fire in the same step, and then count once
            return rate * math.sqrt(pooling.area), size
        return rate * pooling.area, size / (pooling.area if pooling.operation == "mean" else 1)
    if signal.owner not in graph.populations:
        return NOMINAL_RATE, 1.0
    if isinstance(neuron := graph.populations[signal.owner].neuron, Unitless):  # it may leak within a few steps
        return _SPIKES_A_TIME_CONSTANT / neuron.scale_at(graph.dt_ms).tau_ms, 1.0
    return _POPULATION_RATE, 1.0


def _for_linear(graph: Graph, operation: Operation) -> Initializer:
    source = graph.signals[operation.source]
    return Normal(0.0, 1 / (_size(graph, source) * math.sqrt(source.width)), scaling="direct")


def _for_projection(graph: Graph, projection: Projection, aim: _Aim, sharing: int) -> Initializer:
    neuron, synapse = graph.populations[projection.target].neuron, projection.synapse
    parameter, connectivity = graph.parameters[projection.weight], graph.connectivity(projection.weight)
    source, cell = graph.signals[projection.source] if projection.source else None, neuron.scale_at(graph.dt_ms)
    # The voltage that one spike of weight 1 would add, were there no leak.
    kick = 1.0 if synapse.output == "jump" else synapse.area(graph.dt_ms) / cell.capacitance_nf
    if synapse.output == "conductance":
        midway = cell.rest_mv + cell.span_mv / 2
        reversal = neuron.typical(f"{projection.port}_reversal_mv", 0.0 if projection.port == "excitatory" else -80.0)
        kick *= max(abs(reversal - midway), cell.span_mv)
    # The mean depolarisation per unit of summed weight, and its spread per unit of root summed square weight, in spans.
    if source is None or source.signal_type == "spikes" or source.unit == "spike":
        filtered = cell.tau_ms + synapse.typical("tau", synapse.typical("tau_decay", 0.0))
        rate, size = _spike_train(graph, source) if source else (NOMINAL_RATE, 1.0)
        kick *= size
        if isinstance(connectivity, Background) and connectivity.mean:
            rate = connectivity.rate_hz / 1000
        mean = kick * cell.tau_ms * rate / cell.span_mv
        spread = kick * cell.tau_ms * math.sqrt(rate / (2 * filtered)) / cell.span_mv
    else:
        mean = kick * cell.tau_ms / graph.dt_ms * _size(graph, source) / cell.span_mv
        spread = mean / 4  # features in [0, 1] vary by about a quarter
    fan_in = connectivity.mean_fan_in
    if source is None:  # a cell's sources share one weight, so a signed draw would silence half of the cells
        return Constant(aim.one_signed / (mean * fan_in * sharing), scaling="direct")
    if aim is _INHIBITION or (parameter.constraint and parameter.constraint.limits[0] >= 0):
        each = aim.one_signed / (mean * fan_in * sharing)
        absent = max(0.0, 1 - _ACTIVE_SOURCES / fan_in) if aim is _DRIVE else 0.0
        return LowerClampedNormal(each, each / 2, initial_zero_fraction=absent, scaling="direct")
    std = aim.spread / (spread * math.sqrt(fan_in * sharing))
    # With a handful of sources, a signed draw could leave every cell without excitation.
    offset = aim.mean + (aim.one_signed / fan_in if aim is _DRIVE else 0.0)
    return Normal(offset / (mean * fan_in * sharing), std * (1 - 1 / (2 * fan_in)), scaling="direct")
