"""The two spiking networks of a rate model.

Each has an encoder: LIF cells that read the evidence of the spikes, and feed slow integrators, its memory. The reverse
network reads the trial backwards, so its memory holds the future. The forward network adds a generator: LIF cells
that read both memories and a clock, and whose filtered spikes are the latents. The latents feed back to the generator,
which gives it recurrent weights whose rank is the number of latents.
"""

import math

import numpy as np

from snn.dynamics import CUBA_LIF, Direct, LeakyIntegrator, Learnable
from snn.graph import Bundle, Network, Normal, compile
from snn.graph.elements import Population, SignalLike
from snn.nlb.models.settings import Settings
from snn.units import ms

_MEMORY_SIZE = 32
# Time constants start at these values, and are learned. They have no bounds, which would cost a tenth of an update.
_TAU_MEM_MS, _MEMORY_MS, _LATENT_MS = 20, (40, 800), (20, 120)
_LONGEST_PLAIN_STEP_MS = 40  # With longer steps, the starting time constants grow in proportion.


def reverse_network(step_ms: float, settings: Settings) -> Bundle:
    net = Network("reverse", dt=step_ms * ms)
    net.output("memory", _encoder(net, settings))
    return compile(net)


def forward_network(step_ms: float, settings: Settings) -> Bundle:
    net = Network("forward", dt=step_ms * ms)
    memory, generator = _encoder(net, settings), _cells(net, "generator", settings.cells)
    _connect(net, "memory", memory, generator, 0.3)
    if settings.clock:
        _connect(net, "clock", _input(net, "clock", settings.clock), generator, 0.7)
    if not settings.causal:
        _connect(net, "future", _input(net, "future", _MEMORY_SIZE), generator, 0.3)
    latents = _integrators(net, "latents", settings.latents, generator, _LATENT_MS)
    if settings.feedback:
        _connect(net, "latents", latents, generator, 0.05)
    net.output("latents", latents)
    return compile(net)


def _input(net: Network, name: str, width: int) -> SignalLike:
    return net.input(name, shape=("time", "batch", width), signal_type="continuous")


def _connect(net: Network, label: str, source: SignalLike, target: Population, spread: float) -> None:
    """`spread` is the standard deviation of the starting weights."""
    weight = Normal(0, spread, scaling="direct")
    net.connect(source, target.excitatory, name=f"{label}_{target.id}", synapse=Direct(), weight=weight)


def _encoder(net: Network, settings: Settings) -> SignalLike:
    """Adds an encoder, and returns its memory."""
    encoder = _cells(net, "encoder", -(-settings.cells // 2))
    _connect(net, "evidence", _input(net, "evidence", settings.latents), encoder, settings.latents**-0.5)
    return _integrators(net, "memory", _MEMORY_SIZE, encoder, _MEMORY_MS)


def _stretch(net: Network) -> float:
    return max(1, net.dt_ms / _LONGEST_PLAIN_STEP_MS)


def _cells(net: Network, name: str, size: int) -> Population:
    """Cells on a scale where one step of unit input takes them from rest to threshold."""
    tau_ms = _TAU_MEM_MS * _stretch(net)
    neuron = CUBA_LIF(
        tau_mem=Learnable(tau_ms * ms),
        capacitance_nf=tau_ms * -math.expm1(-net.dt_ms / tau_ms),
        resting_mv=0,
        reset_mv=0,
        threshold_mv=1,
        reset="subtract",
        bias_na=Learnable(0.3),
    )
    return net.population(name, size=size, neuron=neuron)


def _integrators(net: Network, name: str, size: int, cells: Population, taus_ms: tuple[int, int]) -> SignalLike:
    neuron = LeakyIntegrator(tau=Learnable(np.geomspace(*taus_ms, size) * _stretch(net) * ms))
    filters = net.population(name, size=size, neuron=neuron)
    _connect(net, cells.id, cells.spikes, filters, 0.3)
    return filters.voltage
