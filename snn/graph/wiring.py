"""Turns the keywords of `Network.connect` that say which cells are joined into a connectivity."""

from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.graph.connectivity import Connectivity, Masked, from_keywords
from snn.graph.convolution import Conv2d, Convolution
from snn.graph.elements import Population, Signal
from snn.graph.matrices import edges_and_values
from snn.graph.rules import Rule
from snn.graph.slices import Slice, indices_of
from snn.graph.sparse import Sparse
from snn.units import is_sparse


def choose_connectivity(
    source: Signal,
    target: Population,
    cells: Slice | None,
    rule: Any,
    weight: Any,
    mask: Any,
    p: Any,
    seed: int,
    allow_autapses: bool,
    what: str,
) -> tuple[Connectivity, Any]:
    """The checked connections onto these `cells` of the target. Between slices, they number the cells of the slices.

    It also returns the weight that is left once a sparse matrix has given its connections.
    """
    shape = source.width, len(cells) if cells else target.size
    skip_autapses, own = not allow_autapses and source.owner == target.id, None
    if skip_autapses and source.cells != cells:
        skip_autapses, own = False, _own_targets(source.cells, cells, target.size)
    if is_sparse(weight) and rule is not None:
        raise SnnError(f"{what}: a sparse matrix of weights gives the connections too; leave out connectivity=")
    if is_sparse(weight) and mask is None and p is None:
        rule, weight = edges_and_values(weight, shape, f"the weight of {what}")
    joined: Connectivity
    if rule is None:
        joined = from_keywords(*shape, mask, p, seed, what)
        joined = joined.without_autapses() if skip_autapses else joined
        if own is not None:
            others = own[:, None] != np.arange(shape[1])
            joined = Masked(*shape, others & joined.mask if isinstance(joined, Masked) else others)
    elif not isinstance(rule, Rule | Conv2d):
        raise SnnError(f"{what}: expected a connectivity, such as snn.FixedProbability(0.1), got {rule!r}")
    elif mask is not None or p is not None:
        raise SnnError(f"{what}: give only one of connectivity=, mask= and p=")
    elif not isinstance(rule, Conv2d):
        joined = Sparse(*shape, rule, seed, skip_autapses, own)
    elif source.cells or cells:
        raise SnnError(f"{what}: a convolution joins whole feature maps, and a slice is a row of cells")
    else:
        joined = Convolution(*shape, rule, source.cell_shape, target.cell_shape, skip_autapses)
    joined.check(what)
    return joined, weight


def _own_targets(sources: Slice | None, targets: Slice | None, size: int) -> np.ndarray | None:
    """For each source, the target that is the same cell, or -1. It is None if the slices share no cell."""
    places, cells = np.full(size, -1, np.int32), indices_of(targets, size)
    places[cells] = np.arange(len(cells))
    own = places[indices_of(sources, size)]
    return own if own.max() >= 0 else None
