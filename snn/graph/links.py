"""The link of the kernels that computes a projection. One between slices is a link between the whole populations."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from snn import kernels
from snn.graph.connectivity import Connectivity
from snn.graph.elements import Projection, Signal
from snn.graph.slices import between_wholes
from snn.graph.sparse import Background, Sparse

_MOST_PADDING = 16  # a dense product is about so much quicker than a sparse one, for each connection
_MOST_PADDED_WEIGHTS = 2**26


class Surroundings(Protocol):
    """What a link depends on in its `Graph`. That class keeps the links, so this file cannot import it."""

    @property
    def dt_ms(self) -> float: ...

    @property
    def signals(self) -> Mapping[str, Signal]: ...

    def connectivity(self, weight: str) -> Connectivity: ...

    def delay_limits(self, projection: Projection) -> tuple[int, int]: ...


def make_link(graph: Surroundings, projection: Projection) -> tuple[int, kernels.LinkKind]:
    """A projection's shortest delay in steps, and its kind of link."""
    connectivity, steps = graph.connectivity(projection.weight), projection.delay_steps
    if projection.learned_delay:
        spread = graph.delay_limits(projection)[1] - steps
        return steps, kernels.Interpolated(sparse_link(graph, projection)[1], spread)
    if projection.plasticity:  # a model wraps these connections in a `kernels.Plastic`
        return sparse_link(graph, projection)
    if projection.delays or counts_ahead(graph, projection) or (projection.is_sliced and not _pads(graph, projection)):
        steps, listed = sparse_link(graph, projection)
        if listed.spread or projection.is_sliced or projection.source is None or isinstance(connectivity, Sparse):
            return steps, listed
    kind = connectivity.link_kind()
    if projection.is_sliced and isinstance(kind, kernels.Masked):
        kind = kernels.Masked(padded(projection, kind.mask))
    return steps, kind


def sparse_link(graph: Surroundings, projection: Projection) -> tuple[int, kernels.Sparse]:
    """The shortest delay, and the connections of any projection but a convolution, between the whole populations.

    The link takes the weight as the parameter holds it, whatever the slices and the layout.
    """
    connectivity = graph.connectivity(projection.weight)
    rows = connectivity.rows()
    steps, beyond = projection.delays.steps(rows, graph.dt_ms) if projection.delays else (projection.delay_steps, None)
    return steps, between_wholes(connectivity.sparse_kind(rows, beyond), projection.source_cells, projection.cells)


def link_weight(graph: Surroundings, projection: Projection, kind: kernels.LinkKind) -> Callable[[Tensor], Tensor]:
    """What turns the projection's parameter into the weight of a link of this kind."""
    if projection.is_sliced and type(kind) in (kernels.Dense, kernels.Masked, kernels.Poisson):
        return lambda weight: padded(projection, weight)
    return graph.connectivity(projection.weight).link_weight


def counts_ahead(graph: Surroundings, projection: Projection) -> bool:
    """Whether it is a background whose counts are drawn before the kernels run, and reach them as an input.

    The kernels themselves draw for every cell of a population, at one constant rate.
    """
    background = graph.connectivity(projection.weight)
    if not isinstance(background, Background):
        return False
    return background.stimulus is not None or not _pads(graph, projection)


def padded(projection: Projection, values: Tensor) -> Tensor:
    """A [source, target] or [target] tensor of a projection, with zeros for the cells outside its slices."""
    if projection.source_cells and values.dim() == 2:
        values = projection.source_cells.select.place(values, 0)
    return projection.cells.select.place(values) if projection.cells else values


def _pads(graph: Surroundings, projection: Projection) -> bool:
    """Whether its slices are so large that it is quickest to fill its weight up with zeros."""
    connectivity = graph.connectivity(projection.weight)
    own, whole = connectivity.targets, projection.size
    if projection.source is None:
        return whole <= _MOST_PADDING * own
    own, whole = own * connectivity.sources, whole * graph.signals[projection.source].width
    return len(connectivity.weight_shape) == 2 and whole <= min(_MOST_PADDING * own, _MOST_PADDED_WEIGHTS)
