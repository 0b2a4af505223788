"""Checks that a projection can have the plasticity that it is given."""

from typing import Any

from snn.dynamics import Plasticity, TsodyksMarkram
from snn.dynamics.rule_probe import probe_rule
from snn.errors import SnnError
from snn.graph.connectivity import Connectivity
from snn.graph.convolution import Convolution
from snn.graph.elements import Population, Projection, Signal

PLASTIC_BYTES = 40
"""For each connection: its places in the two lists that the kernels keep, and a copy of its weight."""


def checked_models(plasticity: Any, short_term: Any, unit: str, what: str) -> Plasticity | None:
    """The rule of a projection whose weights are in `unit`."""
    if not isinstance(short_term, TsodyksMarkram | None):
        raise SnnError(f"{what}: short_term must be a snn.TsodyksMarkram(), got {short_term!r}")
    if not isinstance(plasticity, Plasticity | None):
        raise SnnError(f"{what}: plasticity must be a rule, such as snn.STDP(...), got {plasticity!r}")
    return plasticity and plasticity.for_weights_in(unit, what)


def check_plasticity(
    projection: Projection, source: Signal | None, target: Population, joined: Connectivity, modulator: Signal | None
) -> None:
    """Refuses what plasticity, long-term or short-term, cannot be combined with."""
    what, rule = f"projection {projection.id!r}", projection.plasticity
    if (rule or projection.short_term) and (source is None or source.signal_type != "spikes"):
        raise SnnError(f"{what}: plasticity follows spikes, which {projection.source or 'its source'} does not hold")
    if bool(modulator) != bool(rule and probe_rule(rule).modulated):
        if modulator:
            raise SnnError(f"{what} has a modulator, but no plasticity rule that reads target.modulator")
        raise SnnError(f"{what}: {type(rule).__name__} reads target.modulator, so it needs modulator=")
    if rule is None:
        return
    obstacles = {
        f"a target that never fires, as {target.id!r}": not target.spiking,
        "a convolution, whose connections share their weights": isinstance(joined, Convolution),
        "a weight that is shared": projection.weight != f"{projection.id}.weight",
        "learned delays, which need gradients": projection.learned_delay,
        "dropout": projection.dropout,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise SnnError(f"{what}: plasticity cannot be combined with {obstacle}")
    fits = modulator and modulator.is_sequence and modulator.signal_type != "mask"
    if modulator and not (fits and modulator.width in (1, target.size)):
        raise SnnError(
            f"the modulator of {what}: expected the shape (time, batch, 1), or a value for each of the {target.size} "
            f"cells of {target.id!r}; {modulator.id} is {modulator.shape}"
        )
