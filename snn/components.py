"""Circuits that are used often enough to have a name."""

from dataclasses import dataclass
from typing import Any

from snn.dynamics import AMPA, COBA_LIF, GABA
from snn.dynamics.keywords import strict_keywords
from snn.errors import SnnError
from snn.graph.elements import Population, Projection, SignalLike
from snn.graph.network import Network
from snn.graph.weights import Normal, Zeros
from snn.units import Quantity, ms

__all__ = ["Ping", "ping"]

# Each target's summed weight, in uS. With inputs at 25 Hz these give a rhythm of about 42 Hz.
_INPUT, _E_TO_I, _I_TO_E = Normal(3.0, 0.9), Normal(0.15, 0.015), Normal(2.0, 0.2)


@dataclass(frozen=True)
class Ping:
    """The populations and projections of a PING circuit."""

    E: Population
    I: Population  # noqa: E741
    projections: tuple[Projection, ...]

    @property
    def parameter_ids(self) -> tuple[str, ...]:
        return tuple(name for projection in self.projections for name in projection.parameter_ids)


@strict_keywords
def ping(
    net: Network,
    *,
    name: str,
    n_e: int,
    n_i: int,
    source: SignalLike | None = None,
    tau_gaba: Quantity = 9 * ms,
    include_silent_recurrence: bool = False,
    source_i: SignalLike | None = None,
    w_in: Any = _INPUT,
    w_in_i: Any = _INPUT,
    w_ei: Any = _E_TO_I,
    w_ie: Any = _I_TO_E,
    w_ee: Any = None,
    w_ii: Any = None,
    refractory_e: Quantity = 1.2 * ms,
    refractory_i: Quantity = 0.6 * ms,
    voltage_grad_dampen: float = 80.0,
) -> Ping:
    """Pyramidal-interneuron gamma: conductance cells `<name>_E` excite `<name>_I`, which inhibit them in turn.

    Args:
        source: Drives E through projection `<name>_input`; `source_i` drives I through `<name>_input_I`.
        include_silent_recurrence: Add `<name>_E_to_E` and `<name>_I_to_I` with weights that start at zero. Giving
            `w_ee` or `w_ii` also adds that projection.
        w_in: Like the other weights, an initialiser or an array.
    """
    if not isinstance(net, Network):
        raise SnnError(f"ping {name!r}: expected a Network as the first argument, got {net!r}")
    if include_silent_recurrence:
        w_ee, w_ii = (Zeros() if weight is None else weight for weight in (w_ee, w_ii))
    with net.all_or_nothing():
        e, i = (
            net.population(
                f"{name}_{label}",
                size=size,
                neuron=COBA_LIF(tau_mem=tau, refractory=refractory, voltage_grad_dampen=voltage_grad_dampen),
            )
            for label, size, tau, refractory in (("E", n_e, 20 * ms, refractory_e), ("I", n_i, 5 * ms, refractory_i))
        )
        ampa, gaba, delay = AMPA(tau=2 * ms), GABA(tau=tau_gaba), 0.1 * ms
        wiring = (
            ("input", source, e.excitatory, ampa, w_in, None),
            ("input_I", source_i, i.excitatory, ampa, w_in_i, None),
            ("E_to_I", e.spikes, i.excitatory, ampa, w_ei, delay),
            ("I_to_E", i.spikes, e.inhibitory, gaba, w_ie, delay),
            ("E_to_E", None if w_ee is None else e.spikes, e.excitatory, ampa, w_ee, delay),
            ("I_to_I", None if w_ii is None else i.spikes, i.inhibitory, gaba, w_ii, delay),
        )
        projections = tuple(
            net.connect(signal, port, name=f"{name}_{label}", synapse=synapse, weight=weight, delay=lag)
            for label, signal, port, synapse, weight, lag in wiring
            if signal is not None
        )
    return Ping(e, i, projections)
