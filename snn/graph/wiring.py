"""Turns the keywords of `Network.connect` that say which cells are joined into a connectivity."""

from typing import Any

from snn.errors import SnnError
from snn.graph.connectivity import Connectivity, from_keywords
from snn.graph.convolution import Conv2d, Convolution
from snn.graph.elements import Population, Signal
from snn.graph.matrices import edges_and_values
from snn.graph.rules import Rule
from snn.graph.sparse import Sparse
from snn.units import is_sparse


def choose_connectivity(
    source: Signal,
    target: Population,
    rule: Any,
    weight: Any,
    mask: Any,
    p: Any,
    seed: int,
    allow_autapses: bool,
    what: str,
) -> tuple[Connectivity, Any]:
    """The checked connections, and the weight that is left once a sparse matrix has given its connections."""
    skip_autapses = not allow_autapses and source.owner == target.id
    shape = source.width, target.size
    if is_sparse(weight) and rule is not None:
        raise SnnError(f"{what}: a sparse matrix of weights gives the connections too; leave out connectivity=")
    if is_sparse(weight) and mask is None and p is None:
        rule, weight = edges_and_values(weight, shape, f"the weight of {what}")
    joined: Connectivity
    if rule is None:
        joined = from_keywords(*shape, mask, p, seed, what)
        joined = joined.without_autapses() if skip_autapses else joined
    elif not isinstance(rule, Rule | Conv2d):
        raise SnnError(f"{what}: expected a connectivity, such as snn.FixedProbability(0.1), got {rule!r}")
    elif mask is not None or p is not None:
        raise SnnError(f"{what}: give only one of connectivity=, mask= and p=")
    elif isinstance(rule, Conv2d):
        joined = Convolution(*shape, rule, source.cell_shape, target.cell_shape, skip_autapses)
    else:
        joined = Sparse(*shape, rule, seed, skip_autapses)
    joined.check(what)
    return joined, weight
