"""The PING gamma rhythm slows as inhibition decays more slowly: `python -m snn.recipes.gamma`.

Excitatory cells fire, recruit the inhibitory ones, and cannot fire again until the GABA conductance has worn off.
"""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure

import snn
from snn.recipes.simulation_flags import run_simulation

DT_MS, CHANNELS, INPUT_HZ, SETTLE_MS = 0.1, 256, 25, 100
DECAYS_MS = (4.5, 6, 9, 13.5, 18)


def spikes(tau_gaba_ms: float, duration_ms: float = 1000, seed: int = 0) -> dict[str, torch.Tensor]:
    """The E and I spikes of a circuit under Poisson drive, once it has settled."""
    net = snn.Network("gamma", dt=DT_MS * snn.ms)
    drive = net.input("drive", shape=("time", "batch", CHANNELS), signal_type="spikes")
    circuit = snn.components.ping(net, name="ping", n_e=256, n_i=64, source=drive, tau_gaba=tau_gaba_ms * snn.ms)
    net.expose(circuit.E.spikes, name="E")
    net.expose(circuit.I.spikes, name="I")
    chance = torch.rand(
        round((SETTLE_MS + duration_ms) / DT_MS), 1, CHANNELS, generator=torch.Generator().manual_seed(seed)
    )
    with torch.no_grad():
        run = snn.Model(snn.compile(net), seed=seed)({"drive": chance < INPUT_HZ * DT_MS / 1000})
    return {name: value[round(SETTLE_MS / DT_MS) :].bool() for name, value in run.recordings.items()}


def draw(duration_ms: float, seed: int) -> Figure:
    """Run the experiment, print its results, and draw them."""
    runs, peaks = {}, []
    for tau in DECAYS_MS:
        runs[tau] = spikes(tau, duration_ms, seed)
        peaks.append(snn.plot.peak_frequency(runs[tau]["E"], dt_ms=DT_MS))
        print(f"GABA decay {tau:4.1f} ms: rhythm at {peaks[-1]:.1f} Hz")

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    ax = figure.subplot_mosaic("AAC;BBC")
    for panel, tau in ("A", DECAYS_MS[0]), ("B", DECAYS_MS[-1]):
        shown = {name: value[: round(300 / DT_MS)] for name, value in runs[tau].items()}
        snn.plot.raster(shown, dt_ms=DT_MS, ax=ax[panel]).set_title(f"GABA decay {tau:g} ms", loc="left")
    ax["C"].plot(DECAYS_MS, peaks, "o-")
    ax["C"].set(xlabel="GABA decay (ms)", ylabel="Frequency of the rhythm (Hz)", ylim=(0, None))
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run_simulation("gamma", __doc__, argv, draw, "gamma.png")


if __name__ == "__main__":
    main()
