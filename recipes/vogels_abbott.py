"""Self-sustained irregular firing in a sparse conductance network: `python -m snn.recipes.vogels_abbott`.

The network of Vogels and Abbott (2005), at the size of the benchmark in Brette et al. (2007). Its input stops at 50 ms.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import snn
from snn.recipes.simulation_flags import run_simulation

DT_MS, CHANNELS, KICK_MS, KICK_HZ, SETTLE_MS = 0.1, 200, 50, 100, 100


class Statistics(NamedTuple):
    rate_hz: float
    variability: float
    """The coefficient of variation of a cell's intervals, averaged over the cells that have at least three."""


def network(seed: int = 0) -> snn.Network:
    net = snn.Network("vogels_abbott", dt=DT_MS * snn.ms)
    kick = net.input("kick", shape=("time", "batch", CHANNELS), signal_type="spikes")
    cell = snn.COBA_LIF(tau_mem=20 * snn.ms, capacitance_nf=0.2, resting_mv=-60, reset_mv=-60, refractory=5 * snn.ms)
    e, i = net.population("E", size=3200, neuron=cell), net.population("I", size=800, neuron=cell)
    ampa, gaba = snn.AMPA(tau=5 * snn.ms), snn.GABA(tau=10 * snn.ms)
    for post in e, i:
        wiring = (kick, post.excitatory, ampa, 6), (e.spikes, post.excitatory, ampa, 6)
        for pre, port, synapse, weight_ns in *wiring, (i.spikes, post.inhibitory, gaba, 67):
            name, rule, weight = f"{pre.owner}_{post.id}", snn.FixedProbability(0.02), weight_ns * snn.nS
            net.connect(pre, port, name=name, synapse=synapse, connectivity=rule, weight=weight, seed=seed)
    return net


def stimulus(duration_ms: float, seed: int = 0) -> torch.Tensor:
    """Poisson spikes that start the network, then silence."""
    chance = torch.rand(round(duration_ms / DT_MS), 1, CHANNELS, generator=torch.Generator().manual_seed(seed))
    chance[round(KICK_MS / DT_MS) :] = 1
    return chance < KICK_HZ * DT_MS / 1000


def statistics(populations: Iterable[snn.SpikeTimes]) -> Statistics:
    """Over all the cells of these populations, once the network has settled."""
    settled = [spikes.window(SETTLE_MS) for spikes in populations]
    rates = torch.hstack([spikes.rates_hz() for spikes in settled])
    variation = torch.hstack([spikes.cv_isi(min_intervals=3) for spikes in settled])
    return Statistics(rates.mean().item(), variation.nanmean().item())


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, print its results, and draw them."""
    bundle, inputs = snn.compile(network(seed)), {"kick": stimulus(duration_ms, seed)}
    spikes = snn.simulate(snn.ExecutionSpec(bundle=bundle, inputs=inputs, spike_times=["E", "I"])).spike_times
    found = statistics(spikes.values())
    print(f"mean rate {found.rate_hz:.1f} Hz; coefficient of variation of intervals {found.variability:.2f}")

    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    snn.plot.raster({name: value.select(cells=slice(None, None, 20)) for name, value in spikes.items()}, ax=top)
    top.set_title("One cell in 20", loc="left")
    top.label_outer()
    snn.plot.population_rate(spikes, ax=bottom)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("vogels_abbott", __doc__, argv, draw, "activity.png")


if __name__ == "__main__":
    main()
