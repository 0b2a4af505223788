"""The cells under a square millimetre of cortex: `python -m snn.recipes.microcircuit`.

The model of Potjans and Diesmann (2014): four layers, 77,169 cells and 299 million connections.
"""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

import snn
from snn import Hz, ms, mV, pA
from snn.recipes.simulation_flags import run_simulation

DT_MS, SYNAPSE_MS, SETTLE_MS = 0.1, 0.5, 500
# The reference integrates the decaying current exactly. Ours is held for each step, so it must start lower to deliver
# the same charge.
WEIGHT_PA = 87.81 * SYNAPSE_MS / DT_MS * -math.expm1(-DT_MS / SYNAPSE_MS)

NAMES = ("L23E", "L23I", "L4E", "L4I", "L5E", "L5I", "L6E", "L6I")
SIZES = (20683, 5834, 21915, 5479, 4850, 1065, 14395, 2948)
BACKGROUND_INPUTS = (1600, 1500, 2100, 1900, 2000, 1900, 2900, 2100)
START_MEAN_MV = (-68.28, -63.16, -63.33, -63.45, -63.11, -61.66, -66.72, -61.43)
START_STD_MV = (5.36, 4.57, 4.74, 4.94, 4.94, 4.55, 5.46, 4.48)
PUBLISHED_HZ = (0.903, 2.965, 4.414, 5.876, 7.569, 8.633, 1.105, 7.829)
PROBABILITIES = (  # that a pair of cells is connected at least once, with a row for each target
    (0.1009, 0.1689, 0.0437, 0.0818, 0.0323, 0.0000, 0.0076, 0.0000),
    (0.1346, 0.1371, 0.0316, 0.0515, 0.0755, 0.0000, 0.0042, 0.0000),
    (0.0077, 0.0059, 0.0497, 0.1350, 0.0067, 0.0003, 0.0453, 0.0000),
    (0.0691, 0.0029, 0.0794, 0.1597, 0.0033, 0.0000, 0.1057, 0.0000),
    (0.1004, 0.0622, 0.0505, 0.0057, 0.0831, 0.3726, 0.0204, 0.0000),
    (0.0548, 0.0269, 0.0257, 0.0022, 0.0600, 0.3158, 0.0086, 0.0000),
    (0.0156, 0.0066, 0.0211, 0.0166, 0.0572, 0.0197, 0.0396, 0.2252),
    (0.0364, 0.0010, 0.0034, 0.0005, 0.0277, 0.0080, 0.0658, 0.1443),
)


def network(scale: float = 1.0, seed: int = 0) -> snn.Network:
    """`scale` multiplies the numbers of cells and of connections, so each cell keeps its number of inputs."""
    if not 0.001 <= scale < math.inf:
        raise snn.SnnError(f"scale: expected at least 0.001, which leaves L5I one cell; got {scale!r}")
    net, synapse = snn.Network("microcircuit", dt=DT_MS * ms), snn.ExponentialCurrent(tau=SYNAPSE_MS * ms)
    populations = []
    for name, size, inputs, mean, std in zip(NAMES, SIZES, BACKGROUND_INPUTS, START_MEAN_MV, START_STD_MV, strict=True):
        start = snn.Normal(mean * mV, std * mV)
        cell = snn.LIF(tau_mem=10 * ms, capacitance_nf=0.25, refractory=2 * ms, initial_voltage_mv=start)
        populations.append(cells := net.population(name, size=round(scale * size), neuron=cell))
        label, weight = f"background_{name}", WEIGHT_PA * pA
        net.poisson(cells.excitatory, name=label, sources=inputs, rate=8 * Hz, weight=weight, synapse=synapse)
    for post, targets, row in zip(populations, SIZES, PROBABILITIES, strict=True):
        for pre, sources, p in zip(populations, SIZES, row, strict=True):
            if not (total := round(scale * math.log1p(-p) / math.log1p(-1 / (sources * targets)))):
                continue
            port, gain, delay_ms = (post.excitatory, 1, 1.5) if pre.id.endswith("E") else (post.inhibitory, 4, 0.75)
            weight_pa = WEIGHT_PA * (2 if (pre.id, post.id) == ("L4E", "L23E") else gain)
            net.connect(
                pre.spikes,
                port,
                name=f"{pre.id}_{post.id}",
                synapse=synapse,
                connectivity=snn.FixedTotal(total),
                weight=snn.Normal(weight_pa * pA, weight_pa / 10 * pA, low=0 * pA),
                # In the reference, a current starts at the end of the step in which its spike arrives. Ours starts
                # at the beginning, so the same timing takes one more step of delay.
                delay=snn.Normal((delay_ms + DT_MS) * ms, delay_ms / 2 * ms, low=2 * DT_MS * ms),
                allow_autapses=True,
                seed=seed,
            )
    return net


def draw(duration_ms: float, seed: int, scale: float) -> Figure:
    """Run the experiment, print its results, and draw them."""
    bundle, options = snn.compile(network(scale, seed)), {"duration_ms": SETTLE_MS + duration_ms}
    result = snn.simulate(
        snn.ExecutionSpec(bundle=bundle, spike_times=NAMES, seed=seed, options=options), progress=True
    )
    spikes = {name: found.window(SETTLE_MS) for name, found in result.spike_times.items()}
    rates = [spikes[name].rates_hz().mean().item() for name in NAMES]
    for name, rate, published in zip(NAMES, rates, PUBLISHED_HZ, strict=True):
        print(f"{name:<4} {rate:6.3f} Hz; published for the full size {published:.3f} Hz ({rate / published - 1:+.1%})")

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 1))
    some = slice(None, None, math.ceil(10 * scale))
    shown = {name: found.window(stop_ms=SETTLE_MS + 200).select(cells=some) for name, found in spikes.items()}
    snn.plot.raster(shown, ax=left).invert_yaxis()
    left.set_title(f"One cell in {some.step}", loc="left")
    right.barh(NAMES, rates, color=[f"C{i}" for i in range(len(NAMES))])
    right.plot(PUBLISHED_HZ, NAMES, "k|", markersize=24)
    right.set(title="Lines: as published", xlabel="Rate (Hz)", ylim=(len(NAMES) - 0.5, -0.5))
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("microcircuit", __doc__, argv, draw, "activity.png", scalable=True)


if __name__ == "__main__":
    main()
