"""Inhibitory plasticity brings a runaway network into balance: `python -m snn.recipes.vogels`.

The network of Vogels et al. (2011), with 8,000 excitatory and 2,000 inhibitory cells. Inhibition onto the excitatory
cells starts at zero, and is frozen for the first second. It then grows, and draws their rate down towards 3 Hz.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

import snn
from snn import ms, nS
from snn.recipes.simulation_flags import run_simulation

FROZEN_MS, PLASTIC_MS = 1000, 9000
RULE = snn.InhibitorySTDP(tau=20 * ms, rate=0.01 * nS, target_hz=3, w_max=100 * nS)


def network(seed: int = 0, rule: snn.Plasticity = RULE) -> snn.Network:
    net = snn.Network("vogels", dt=0.1 * ms)
    cell = snn.COBA_LIF(
        tau_mem=20 * ms,
        capacitance_nf=0.2,
        resting_mv=-60,
        reset_mv=-60,
        threshold_mv=-50,
        initial_voltage_mv=snn.Uniform(-60, -50),
        refractory=5 * ms,
        bias_na=0.2,
    )
    e, i = (net.population(name, size=size, neuron=cell, seed=seed) for name, size in (("E", 8000), ("I", 2000)))
    ampa, gaba = snn.AMPA(tau=5 * ms), snn.GABA(tau=10 * ms)
    connect = partial(net.connect, connectivity=snn.FixedProbability(0.02), seed=seed)
    connect(e.spikes, e.excitatory, name="E_E", synapse=ampa, weight=0.3 * nS)
    connect(e.spikes, i.excitatory, name="E_I", synapse=ampa, weight=0.3 * nS)
    connect(i.spikes, i.inhibitory, name="I_I", synapse=gaba, weight=3 * nS)
    connect(i.spikes, e.inhibitory, name="I_E", synapse=gaba, weight=0 * nS, plasticity=rule)
    return net


def experiment(plastic_ms: float = PLASTIC_MS, seed: int = 0) -> tuple[snn.ExecutionResult, snn.ExecutionResult]:
    """The frozen second, and the plastic run that continues it."""
    spec = snn.ExecutionSpec(bundle=snn.compile(network(seed)), spike_times=["E"])
    frozen = snn.simulate(replace(spec, interventions=[snn.FreezeWeights("I_E")], options={"duration_ms": FROZEN_MS}))
    plastic = replace(spec, weights_every=max(100, plastic_ms // 100) * ms, options={"duration_ms": plastic_ms})
    return frozen, snn.simulate(plastic, runtime_state=frozen.runtime_state, progress=True)


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, with plasticity for `duration_ms`, print its results, and draw them."""
    frozen, plastic = experiment(duration_ms, seed)
    before, after = frozen.spike_times["E"], plastic.spike_times["E"]
    end_ms = FROZEN_MS + duration_ms
    seconds = [before, *(after.window(t, min(t + 1000, end_ms)) for t in range(FROZEN_MS, int(end_ms), 1000))]
    print("excitatory rate in each second (Hz):", *(f"{second.rates_hz().mean():.1f}" for second in seconds))
    print(f"mean final weight {1000 * plastic.final_state['I_E.weight'].mean():.3f} nS")

    figure = Figure(figsize=(10, 8), layout="constrained")
    ax = figure.subplot_mosaic([["rate", "rate"], ["weights", "weights"], ["first", "last"]])
    snn.plot.population_rate({"E, frozen": before, "E, plastic": after}, smooth_ms=20, ax=ax["rate"])
    ax["rate"].set(ylim=(1, 300), yscale="log")
    snn.plot.weight_course(plastic.weights["I_E.weight"], ax=ax["weights"]).sharex(ax["rate"])
    for panel, spikes in ("first", before.window(FROZEN_MS - 200)), ("last", after.window(end_ms - 200)):
        snn.plot.raster({"100 cells of E": spikes.select(cells=slice(100))}, ax=ax[panel])
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("vogels", __doc__, argv, draw, "balance.png", duration_ms=PLASTIC_MS)


if __name__ == "__main__":
    main()
