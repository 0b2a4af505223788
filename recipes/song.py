"""Competition between synapses under spike-timing-dependent plasticity: `python -m snn.recipes.song`.

The model of Song, Miller and Abbott (2000): 1,000 Poisson inputs drive one cell. Their weights start uniform, and
gather at both bounds.
"""

from collections.abc import Sequence

from matplotlib.figure import Figure

import snn
from snn import ms, nS
from snn.recipes.simulation_flags import run_simulation

DT_MS, INPUTS, INPUT_HZ, DURATION_MS = 0.1, 1000, 15, 100_000
W_MAX = 0.1 * nS  # a hundredth of the cell's leak
RULE = snn.STDP(tau_pre=20 * ms, tau_post=20 * ms, a_plus=0.01 * W_MAX, a_minus=0.0105 * W_MAX, w_max=W_MAX)


def network(rule: snn.Plasticity = RULE) -> snn.Network:
    net = snn.Network("song", dt=DT_MS * ms)
    x = net.input("x", shape=("time", "batch", INPUTS), signal_type="spikes")
    neuron = snn.COBA_LIF(
        tau_mem=10 * ms, capacitance_nf=0.1, resting_mv=-74, threshold_mv=-54, reset_mv=-60, refractory=0 * ms
    )
    cell, start = net.population("cell", size=1, neuron=neuron), snn.Uniform(0 * nS, W_MAX)
    net.connect(x, cell.excitatory, name="x_cell", synapse=snn.AMPA(tau=5 * ms), weight=start, plasticity=rule)
    return net


def experiment(duration_ms: float = DURATION_MS, seed: int = 0) -> snn.ExecutionSpec:
    """It keeps the cell's spikes, and the weights at 100 times."""
    steps = round(duration_ms / DT_MS / 100) * 100
    return snn.ExecutionSpec(
        bundle=snn.compile(network()),
        poisson_bindings=[snn.PoissonInputBinding("x", steps, batch_size=1, rates_hz=(INPUT_HZ,), seed=seed)],
        seed=seed,
        spike_times=["cell"],
        weights_every=steps // 100 * DT_MS * ms,
    )


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, print its results, and draw them."""
    result = snn.simulate(experiment(duration_ms, seed), progress=True)
    weights = result.weights["x_cell.weight"]
    final = weights.values[-1].cpu() / W_MAX.to(weights.unit)
    print(f"mean rate {result.metrics['rates_hz']['cell']:.1f} Hz; mean final weight {final.mean():.3f} of its bound")
    print("weights in each tenth of their range:", *final.clamp(0, 1).histc(10, 0, 1).int().tolist())

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    snn.plot.weight_course(weights, ax=left)
    snn.plot.weight_histogram(weights, bins=20, ax=right)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("song", __doc__, argv, draw, "weights.png", duration_ms=DURATION_MS)


if __name__ == "__main__":
    main()
