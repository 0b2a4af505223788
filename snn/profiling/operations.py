"""From a source's activity and a projection's weights to its number of synaptic operations.

An operation is a value that is not zero, arriving through a connection whose weight is not zero. So it is enough to
know how many such values each source sent: no product has to be repeated step by step.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.graph.connectivity import Connectivity
from snn.graph.convolution import Convolution
from snn.graph.elements import Operation, Projection
from snn.graph.graph import Graph
from snn.graph.rules import Rows
from snn.graph.sparse import Sparse
from snn.model.delays import in_steps
from snn.profiling.activity import Activity
from snn.profiling.report import share_of_zeros

_PIECE = 2**20  # connections to work on at a time, so that temporaries stay small


class Counts(NamedTuple):
    """A projection's figures, with its operations summed over all samples."""

    operations: float
    only_spikes: bool
    dense_operations: float
    activation_sparsity: float
    connections: int
    possible_connections: int
    parameter_bytes: int
    index_bytes: int = 0
    """What lists the connections and their fixed delays."""

    @classmethod
    def of(cls, source: Activity, operations: float, dense_each_step: float, *weights: int) -> "Counts":
        sparsity = share_of_zeros(source.nonzero, source.values)
        return cls(operations, source.only_spikes, dense_each_step * source.rows, sparsity, *weights)


def projection_counts(
    graph: Graph, element: Projection | Operation, values: Mapping[str, Tensor], source: Activity
) -> Counts:
    """Those of a projection from cells or of a linear operation, given the parameters as they act, by id."""
    counts = _weight_counts(graph, element, values, source)
    # Short-term plasticity scales each spike by the share of its resources that the synapse releases.
    return counts._replace(only_spikes=False) if isinstance(element, Projection) and element.short_term else counts


def _weight_counts(
    graph: Graph, element: Projection | Operation, values: Mapping[str, Tensor], source: Activity
) -> Counts:
    assert element.weight
    connectivity, weight = graph.connectivity(element.weight), values[element.weight].cpu()
    projection = element if isinstance(element, Projection) else None
    ids = [*element.parameter_ids, *([projection.learned_delay] if projection and projection.learned_delay else [])]
    size = sum(values[name].nbytes for name in ids)
    live = connectivity.link_weight(weight != 0)
    if projection and not projection.enabled:
        live = torch.zeros_like(live)
    elif projection and projection.plasticity:  # a weight that is zero now may not stay so
        live = torch.ones_like(live)
    arrivals = source.arrivals(*graph.delay_limits(projection)) if projection else source.arrivals()

    if isinstance(connectivity, Convolution):
        link, ones = connectivity.link_kind(), torch.ones_like(live, dtype=arrivals.dtype)
        found, dense = link.product(arrivals, live.double()).sum(), link.product(torch.ones_like(arrivals), ones).sum()
        return Counts.of(source, float(found), float(dense), int(live.sum()), live.numel(), size)
    possible = connectivity.sources * connectivity.targets
    if isinstance(connectivity, Sparse) or (projection and (projection.delays or projection.learned_delay)):
        operations, pairs, index_bytes = _listed(graph, connectivity, projection, values, live, arrivals.numpy())
        return Counts.of(source, operations, possible, pairs, possible, size, index_bytes)
    fan_out = connectivity.to_dense(live).count_nonzero(1)
    return Counts.of(source, float(arrivals[0] @ fan_out.double()), possible, int(fan_out.sum()), possible, size)


def _listed(
    graph: Graph,
    connectivity: Connectivity,
    projection: Projection | None,
    values: Mapping[str, Tensor],
    live: Tensor,
    arrivals: np.ndarray,
) -> tuple[float, int, int]:
    """Goes through the connections one by one: their operations, the pairs of cells they join, and their bytes."""
    rows, is_live = connectivity.rows(), live.flatten().numpy()
    index_bytes = rows.starts.nbytes + rows.targets.nbytes if isinstance(connectivity, Sparse) else 0
    first_row, fixed, learned = 0, None, None
    if projection and projection.delays:
        shortest, fixed = projection.delays.steps(rows, graph.dt_ms)
        first_row = shortest - graph.delay_limits(projection)[0]
        index_bytes += 0 if fixed is None else fixed.nbytes
    elif projection and projection.learned_delay:
        learned = in_steps(values[projection.learned_delay].cpu().double(), graph.dt_ms).numpy()
        learned = (learned - projection.delay_steps).clip(0, len(arrivals) - 1)

    operations, pairs, last_pair = 0.0, 0, -1
    for indices, sources, places in _live_connections(rows, is_live):
        if learned is None:
            operations += arrivals[first_row + (0 if fixed is None else fixed[indices].astype(int)), sources].sum()
        else:  # a delay between two steps delivers a part of the weight at each
            steps = learned.ravel()[places if learned.shape == live.shape else sources]
            early, late = np.floor(steps).astype(int), np.ceil(steps).astype(int)
            operations += arrivals[early, sources].sum() + arrivals[late, sources][late > early].sum()
        # Several connections may join one pair of cells. The rows are sorted, so those are neighbours.
        pair = np.append(last_pair, sources * connectivity.targets + rows.targets[indices])
        pairs, last_pair = pairs + int(np.count_nonzero(np.diff(pair))), pair[-1]
    return float(operations), pairs, index_bytes


def _live_connections(rows: Rows, is_live: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """In pieces, each live connection's index in `rows`, its source, and its place in the flattened weight."""
    for first in range(0, len(rows.targets), _PIECE):
        indices = np.arange(first, min(first + _PIECE, len(rows.targets)))
        places = indices if rows.places is None else rows.places[indices]
        indices, places = indices[is_live[places]], places[is_live[places]]
        yield indices, rows.starts.searchsorted(indices, "right") - 1, places
