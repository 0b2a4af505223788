"""The two spiking networks of a rate model.

Each has an encoder: LIF cells that read the counts and a clock, and feed slow integrators, its memory. The reverse
network reads the trial backwards, so its memory holds the future. The forward network adds a generator: LIF cells
that read both memories and the clock, and whose filtered spikes are the latents.
"""

import math

import numpy as np

from snn.dynamics import CUBA_LIF, Direct, LeakyIntegrator, Learnable
from snn.graph import Bundle, Network, Normal, compile
from snn.graph.elements import Population, SignalLike
from snn.nlb.models.settings import Settings
from snn.units import ms

_TAU_MEM_MS = 20
_MEMORY_SIZE, _MEMORY_MS = 32, (40, 800)
_LATENT_MS = (20, 120)


def reverse_network(heldin: int, step_ms: int, settings: Settings) -> Bundle:
    net = Network("reverse", dt=step_ms * ms)
    net.output("memory", _encoder(net, heldin, settings)[0])
    return compile(net)


def forward_network(heldin: int, step_ms: int, settings: Settings) -> Bundle:
    net = Network("forward", dt=step_ms * ms)
    memory, clock = _encoder(net, heldin, settings)
    sources = {"memory": (memory, 0.3), **clock}
    if not settings.causal:
        sources["future"] = _input(net, "future", _MEMORY_SIZE), 0.3
    generator = _layer(net, "generator", settings.cells, sources)
    net.output("latents", _integrators(net, "latents", settings.latents, generator, _LATENT_MS))
    return compile(net)


Sources = dict[str, tuple[SignalLike, float]]
"""What a layer reads, by name, each with the standard deviation of its starting weights."""


def _input(net: Network, name: str, width: int) -> SignalLike:
    return net.input(name, shape=("time", "batch", width), signal_type="continuous")


def _encoder(net: Network, heldin: int, settings: Settings) -> tuple[SignalLike, Sources]:
    """The memory, and the clock if there is one."""
    counts = _input(net, "counts", heldin)
    clock: Sources = {"clock": (_input(net, "clock", settings.clock), 0.7)} if settings.clock else {}
    encoder = _layer(net, "encoder", settings.cells, {"counts": (counts, 0.15), **clock})
    return _integrators(net, "memory", _MEMORY_SIZE, encoder, _MEMORY_MS), clock


def _layer(net: Network, name: str, size: int, sources: Sources) -> Population:
    """Cells on a scale where one step of unit input takes them from rest to threshold."""
    neuron = CUBA_LIF(
        tau_mem=Learnable(_TAU_MEM_MS * ms, 5 * ms, 1000 * ms),
        capacitance_nf=_TAU_MEM_MS * -math.expm1(-net.dt_ms / _TAU_MEM_MS),
        resting_mv=0,
        reset_mv=0,
        threshold_mv=1,
        reset="subtract",
        bias_na=Learnable(0.3),
    )
    cells = net.population(name, size=size, neuron=neuron)
    for label, (source, spread) in sources.items():
        weight = Normal(0, spread, scaling="direct")
        net.connect(source, cells.excitatory, name=f"{label}_{name}", synapse=Direct(), weight=weight)
    return cells


def _integrators(net: Network, name: str, size: int, cells: Population, taus_ms: tuple[int, int]) -> SignalLike:
    neuron = LeakyIntegrator(tau=Learnable(np.geomspace(*taus_ms, size) * ms, 5 * ms, 5000 * ms))
    filters = net.population(name, size=size, neuron=neuron)
    weight = Normal(0, 0.3, scaling="direct")
    net.connect(cells.spikes, filters.excitatory, name=f"{cells.id}_{name}", synapse=Direct(), weight=weight)
    return filters.voltage
