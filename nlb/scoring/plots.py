"""Pictures of any submission: its rates, their latent trajectories, and the behaviour decoded from them."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from snn.nlb.data.files import PathLike, Source, load, naming, opened
from snn.nlb.scoring.evaluation import Pair, pairs
from snn.plot.files import made_by_matplotlib, save_figures
from snn.storage import OutputFolder

_TRIALS = 60  # More lines than this hide each other.
_EXAMPLES = 4


def plot_submission(target: Source, submission: Source, folder: PathLike) -> list[Path]:
    """Write `<group>_rates.png`, `<group>_latents.png` and, given behaviour, `<group>_behavior.png`."""
    figures: dict[str, Figure | None] = {}
    with opened(target) as targets, opened(submission) as submissions:
        for pair in pairs(targets, submissions, notes=[]):
            with naming(pair.dataset):
                for name, draw in ("rates", _rates), ("latents", _latents), ("behavior", _behavior):
                    figures[f"{pair.dataset}_{name}.png"] = draw(pair)
    # Only these groups' pictures are claimed, so the folder may also hold those of other datasets.
    with OutputFolder(folder, list(figures), overwrite=True, recognise=made_by_matplotlib) as claim:
        return save_figures(claim, {name: figure for name, figure in figures.items() if figure is not None}, dpi=130)


def _figure(title: str, pair: Pair, size: tuple[float, float]) -> Figure:
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{pair.dataset}: {title}")
    return figure


def _rates(pair: Pair) -> Figure:
    """The most active held-out neurons: predicted rates, with the spikes that they predict."""
    figure = _figure("held-out rates and spikes", pair, (12, 4))
    neurons = np.argsort(-np.nansum(pair.spikes, (0, 1)))[:_EXAMPLES]
    width, bins = pair.dataset.bin_ms, pair.spikes.shape[1]
    for ax, neuron in zip(figure.subplots(1, len(neurons), sharey=True, squeeze=False)[0], neurons, strict=True):
        spikes = pair.spikes[:_TRIALS, :, neuron]
        hertz = np.where(np.isnan(spikes), np.nan, pair.rates[1][:_TRIALS, :, neuron] * (1000 / width))
        order = np.argsort(np.nan_to_num(hertz).argmax(1), kind="stable")
        image = ax.imshow(hertz[order], aspect="auto", cmap="Blues", vmin=0, extent=(0, bins * width, len(order), 0))
        trial, time = np.nonzero(spikes[order] > 0)
        ax.plot((time + 0.5) * width, trial + 0.5, "|", color="darkorange", markersize=3)
        ax.set(title=f"neuron {neuron}", xlabel="time (ms)")
        figure.colorbar(image, ax=ax, label="Hz", location="bottom")
    figure.axes[0].set_ylabel("trial, by time of peak rate")
    return figure


def _latents(pair: Pair) -> Figure:
    """The leading principal components of the log rates, which a log-linear model's latents span."""
    figure = _figure("latent trajectories", pair, (10, 4.5))
    rates = np.concatenate([part[:_TRIALS] for part in pair.rates], 2, dtype=float)
    valid: np.ndarray = (np.isfinite(rates) & (rates >= 0)).min(2)
    logs = np.log(rates[valid] + 0.1 * rates[valid].mean() + 1e-9)
    logs -= logs.mean(0)
    components = np.linalg.eigh(logs.T @ logs)[1][:, :-4:-1]
    paths = np.full((*valid.shape, 3), np.nan)
    paths[valid, : components.shape[1]] = logs @ components
    ends = np.array([path[kept][-1] if kept.any() else path[-1] for path, kept in zip(paths, valid, strict=True)])
    for ax, (x, y) in zip(figure.subplots(1, 2), ((0, 1), (1, 2)), strict=True):
        for path, colour in zip(
            paths, colormaps["viridis"](np.argsort(np.argsort(ends[:, 1])) / len(ends)), strict=True
        ):
            ax.plot(path[:, x], path[:, y], color=colour, linewidth=0.8, marker="o", markersize=3, markevery=[0])
        ax.set(xlabel=f"component {x + 1} of log rates", ylabel=f"component {y + 1}")
    return figure


def _behavior(pair: Pair) -> Figure | None:
    if pair.dataset.timing:
        return _timing(pair)
    decoding = pair.decoding()
    if decoding is None:
        return None
    truth = np.asarray(load(pair.target, "eval_behavior"))[:_EXAMPLES, :, :_EXAMPLES]
    figure = _figure("measured (grey) and decoded behaviour", pair, (12, 1 + 2 * truth.shape[2]))
    grid = figure.subplots(truth.shape[2], len(truth), sharex=True, sharey="row", squeeze=False)
    time = (np.arange(truth.shape[1]) + 0.5) * pair.dataset.bin_ms
    for (channel, trial), ax in np.ndenumerate(grid):
        ax.plot(time, truth[trial, :, channel], color="grey")
        ax.plot(time, decoding.decoded[trial, :, channel])
        ax.set(title="" if channel else f"trial {trial}", xlabel="time (ms)", ylabel=f"channel {channel}")
        ax.label_outer()
    return figure


def _timing(pair: Pair) -> Figure | None:
    timing = pair.timing()
    if timing is None:
        return None
    figure = _figure("neural speed against the produced interval", pair, (6, 4.5))
    ax = figure.subplots()
    kept = ~np.isnan(timing.behavior[:, 4])
    task = np.unique(timing.behavior[kept, :3], axis=0, return_inverse=True)[1]
    ax.scatter(timing.behavior[kept, 4], timing.speed[kept], s=10, c=task, cmap="tab10")
    ax.set(xlabel="tp (ms)", ylabel="mean change in rates per bin")
    return figure
