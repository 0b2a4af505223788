"""Self-sustained irregular firing in a sparse conductance network: `python -m snn.recipes.vogels_abbott`.

The network of Vogels and Abbott (2005), at the size of the benchmark in Brette et al. (2007). Its input stops at 50 ms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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
        wiring = (kick, post.excitatory, ampa, 0.006), (e.spikes, post.excitatory, ampa, 0.006)
        for pre, port, synapse, weight_us in *wiring, (i.spikes, post.inhibitory, gaba, 0.067):
            weight = snn.Constant(weight_us, scaling="direct")
            net.connect(pre, port, name=f"{pre.owner}_{post.id}", synapse=synapse, weight=weight, p=0.02, seed=seed)
        net.expose(post.spikes, name=post.id)
    return net


def stimulus(duration_ms: float, seed: int = 0) -> torch.Tensor:
    """Poisson spikes that start the network, then silence."""
    chance = torch.rand(round(duration_ms / DT_MS), 1, CHANNELS, generator=torch.Generator().manual_seed(seed))
    chance[round(KICK_MS / DT_MS) :] = 1
    return chance < KICK_HZ * DT_MS / 1000


def statistics(spikes: np.ndarray) -> Statistics:
    """Of (time, cells) spikes, once the network has settled."""
    settled = spikes[round(SETTLE_MS / DT_MS) :]
    intervals = (np.diff(np.flatnonzero(train)) for train in settled.T)
    variation = [gaps.std() / gaps.mean() for gaps in intervals if len(gaps) >= 3]
    return Statistics(float(settled.mean(dtype=float) * 1000 / DT_MS), float(np.mean(variation or np.nan)))


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, print its results, and draw them."""
    with torch.no_grad():
        run = snn.Model(snn.compile(network(seed)))({"kick": stimulus(duration_ms, seed)})
    found = statistics(np.hstack([spikes[:, 0].bool() for spikes in run.recordings.values()]))
    print(f"mean rate {found.rate_hz:.1f} Hz; coefficient of variation of intervals {found.variability:.2f}")

    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    snn.plot.raster({name: value[..., ::20] for name, value in run.recordings.items()}, dt_ms=DT_MS, ax=top)
    top.set_title("One cell in 20", loc="left")
    top.label_outer()
    snn.plot.population_rate(run.recordings, dt_ms=DT_MS, ax=bottom)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("vogels_abbott", __doc__, argv, draw, "activity.png")


if __name__ == "__main__":
    main()
