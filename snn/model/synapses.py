"""Which projections share one synapse for each target cell.

A built-in synapse is linear in what arrives, so equal ones on one port can be fed the sum of their projections. A cell
of a large circuit then keeps one current rather than one for each population that reaches it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from snn.dynamics.base import is_built_in
from snn.graph.elements import Projection
from snn.graph.graph import Graph
from snn.model.names import Internal, Purpose


@dataclass(frozen=True)
class SynapseUse:
    """One synapse model on every cell of a population, and the equal projections that feed it."""

    projections: tuple[Projection, ...]
    only_recorded: bool = False
    """It repeats one projection's part of a shared synapse, for a recording. The cell never sees it, so that asking
    for a recording changes no spike."""

    @property
    def first(self) -> Projection:
        return self.projections[0]

    @property
    def name(self) -> str:
        """That of its drive, and the owner of its state. No projection's own name has a space."""
        return " + ".join(projection.id for projection in self.projections)

    @property
    def links(self) -> dict[str | Internal, Projection]:
        """The name of each projection's link."""
        if self.only_recorded:
            return {Internal(Purpose.RECORDED_PART, self.first.id): self.first}
        return {projection.id: projection for projection in self.projections if projection.enabled}


def synapse_uses(graph: Graph, stopped: Collection[str], recorded: Collection[str]) -> list[SynapseUse]:
    """For a call that records these signals. What is shared depends only on the graph and its stopped gradients."""
    read = {*stopped, *(signal.id for signal in (*graph.outputs.values(), *graph.observables.values()))}
    read |= {k.modulator for k in graph.plastic.values() if k.modulator}
    read |= {op.source for op in graph.operations.values()} | {k.source or "" for k in graph.projections.values()}
    sets: dict[object, list[Projection]] = {}
    for k in graph.projections.values():
        is_plain = is_built_in(type(k.synapse)) and not (k.constant_ids or k.synapse.drawn or k.learned_delay)
        is_plain &= not k.plasticity
        shares = is_plain and k.enabled and graph.connectivity(k.weight).shares_synapse and k.signal.id not in read
        sets.setdefault((k.target, k.port, k.synapse) if shares else k.id, []).append(k)
    uses = [SynapseUse(tuple(members)) for members in sets.values()]
    shared = (k for members in sets.values() if len(members) > 1 for k in members)
    return uses + [SynapseUse((k,), only_recorded=True) for k in shared if k.signal.id in recorded]
