"""The four regimes of a sparse network of excitatory and inhibitory cells: `python -m snn.recipes.brunel`.

Model A of Brunel (2000), with 12,500 cells and 15.6 million connections. Inhibition is `g` times as strong as
excitation, and the Poisson background is `eta` times the rate that would just bring a cell to threshold.
"""

from collections.abc import Sequence

from matplotlib.figure import Figure

import snn
from snn import Hz, ms, mV
from snn.recipes.simulation_flags import run_simulation

JUMP_MV, SETTLE_MS = 0.1, 200
DURATION_MS = 2000  # a shorter run has too few intervals in the slow regime, and underestimates their variability
REGIMES = {
    "synchronous regular": (3, 2),
    "synchronous irregular, fast": (6, 4),
    "asynchronous irregular": (5, 2),
    "synchronous irregular, slow": (4.5, 0.9),
}
"""Each regime's `g` and `eta`."""


def network(g: float = 5, eta: float = 2, seed: int = 0) -> snn.Network:
    net = snn.Network("brunel", dt=0.1 * ms)
    cell = snn.LIF(tau_mem=20 * ms, resting_mv=0, threshold_mv=20, reset_mv=10, refractory=2 * ms)
    e, i = net.population("E", size=10_000, neuron=cell), net.population("I", size=2_500, neuron=cell)
    for post in e, i:
        for pre, port, inputs, jump_mv in (e, post.excitatory, 1000, JUMP_MV), (i, post.inhibitory, 250, g * JUMP_MV):
            net.connect(
                pre.spikes,
                port,
                name=f"{pre.id}_{post.id}",
                synapse=snn.Delta(),
                connectivity=snn.FixedIndegree(inputs, allow_repeats=True),
                weight=jump_mv * mV,
                delay=1.5 * ms,
                allow_autapses=True,
                seed=seed,
            )
        name, rate = f"background_{post.id}", eta * 10 * Hz
        net.poisson(post.excitatory, name=name, sources=1000, rate=rate, weight=JUMP_MV * mV, synapse=snn.Delta())
    return net


def spikes(g: float, eta: float, duration_ms: float = DURATION_MS, seed: int = 0) -> snn.SpikeTimes:
    """Those of the excitatory cells, once the network has settled. The inhibitory ones get the same input."""
    bundle, options = snn.compile(network(g, eta, seed)), {"duration_ms": SETTLE_MS + duration_ms}
    spec = snn.ExecutionSpec(bundle=bundle, spike_times=["E"], seed=seed, options=options)
    return snn.simulate(spec, progress=True).spike_times["E"].window(SETTLE_MS)


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, print its results, and draw them."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    panels = figure.subfigures(2, 2, squeeze=False)
    for panel, (regime, (g, eta)) in zip(panels.flat, REGIMES.items(), strict=True):
        found = spikes(g, eta, duration_ms, seed)
        rate, cv = found.rates_hz().mean(), found.cv_isi().nanmean()
        print(f"{regime:<28} g {g:<3g} eta {eta:<3g} {rate:5.1f} Hz, CV of intervals {cv:.2f}")
        top, bottom = panel.subplots(2, sharex=True, height_ratios=(2, 1))
        shown = found.window(stop_ms=SETTLE_MS + (100 if rate > 10 else 200))
        snn.plot.raster({"50 cells of E": shown.select(cells=slice(50))}, ax=top).label_outer()
        top.set_title(f"{regime.capitalize()}: g = {g:g}, η = {eta:g}", loc="left")
        snn.plot.population_rate({"E": shown}, smooth_ms=0.2, ax=bottom).set_ylabel("Rate (Hz)")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("brunel", __doc__, argv, draw, "regimes.png", duration_ms=DURATION_MS)


if __name__ == "__main__":
    main()
