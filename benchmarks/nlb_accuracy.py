"""The accuracy of the spiking rate models, on MC_Maze_Small, on a human recording and on generated dynamics.

python -m benchmarks.nlb_accuracy maze DATA.h5         # the validation trials, and five folds of the training trials
python -m benchmarks.nlb_accuracy human UNITS.nwb      # DANDI 000207
python -m benchmarks.nlb_accuracy lorenz               # or oscillators; both need `pip install elephant`
"""

import argparse
import contextlib
import io
import tempfile
from dataclasses import replace

import numpy as np
from scipy.integrate import solve_ivp
from scipy.stats import sem
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import r2_score

from snn import nlb
from snn.nlb.fitting.heldout import Split

BIN_MS, BINS, UNITS, TRAIN, TEST = 20, 50, 50, 300, 100
HUMAN_WINDOW_MS = (-500, 1500)
HUMAN_EVENTS = {"encoding_table": "boundary1_time", "recognition_table": "start_time"}


def maze(path: str, feedback: bool) -> None:
    data = nlb.read_data(path, "mc_maze_small")
    settings = replace(nlb.Settings.recipe("mc_maze_small"), feedback=feedback)
    folds = [report.scores[data.dataset] for report in nlb.cross_validate(data, 5, settings)]
    for name in folds[0]:
        values = [fold[name].value for fold in folds]
        print(f"five folds, {name}: {np.mean(values):.4f} ± {sem(values):.4f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        print("validation trials:", nlb.fit(data, folder, settings), sep="\n")


def human(path: str) -> None:
    """Beside the usual baseline stands the best of six, picked on the scored trials themselves, which flatters it."""
    recording = nlb.read_recording(path)
    for table, event in HUMAN_EVENTS.items():
        spikes = nlb.bin_spikes(recording, table, align=event, window=HUMAN_WINDOW_MS, bin_ms=BIN_MS)
        counts, spans = spikes.counts, spikes.event_times_s[:, None] + np.array(HUMAN_WINDOW_MS) / 1000
        fitted = nlb.fit_counts(counts, BIN_MS, spans=spans)
        split = Split.of(counts, np.arange(len(counts)), False, 0, spans)
        best = max(split.smoothing_co_bps(BIN_MS, sigma, alpha) for sigma in (10, 60, 200) for alpha in (0.1, 1))
        print(f"{table}: {fitted.co_bps:.4f} co-bps; smoothing {fitted.smoothing_co_bps:.4f}, at its best {best:.4f}")
        print(fitted.settings, flush=True)


def lorenz(rng: np.random.Generator) -> np.ndarray:
    """Each trial starts from its own point, settles onto the attractor, and then covers 1.5 units of time."""

    def slope(_: float, state: np.ndarray) -> np.ndarray:
        x, y, z = state.reshape(3, -1)
        return np.concatenate([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    start, times = rng.normal([[0], [0], [25]], 8, (3, TRAIN + TEST)), 5 + 0.03 * np.arange(BINS)
    path = solve_ivp(slope, (0, times[-1]), start.ravel(), t_eval=times, rtol=1e-6).y
    return path.reshape(3, -1, BINS).transpose(1, 2, 0)


def oscillators(rng: np.random.Generator) -> np.ndarray:
    """Rhythms near 1.5 and 4 Hz, whose frequencies, amplitudes and phases are drawn for each trial."""
    shape, seconds = (TRAIN + TEST, 1, 2), np.arange(BINS)[:, None] * BIN_MS / 1000
    phase = 2 * np.pi * ([1.5, 4] * rng.uniform(0.8, 1.2, shape) * seconds + rng.random(shape))
    return np.tile(rng.uniform(0.5, 1.5, shape), 2) * np.concatenate([np.cos(phase), np.sin(phase)], 2)


def generated(latents: np.ndarray, rng: np.random.Generator) -> None:
    """Both methods fit the training trials' spikes, and are scored against the true rates of the test trials."""
    latents = (latents - latents.mean((0, 1))) / latents.std((0, 1))
    loading = rng.normal(0, 0.7 / latents.shape[2] ** 0.5, (latents.shape[2], UNITS))
    rates = rng.lognormal(np.log(8), 0.5, UNITS) * BIN_MS / 1000 * np.exp(latents @ loading)
    counts = rng.poisson(rates).astype(np.float32)

    def score(found: np.ndarray) -> float:
        return r2_score(rates[TRAIN:].reshape(-1, UNITS), found.reshape(-1, UNITS))

    # GPFA is given the true dimension and one more, at two bin widths, and its best score on the test trials counts.
    scores = {}
    for dimension in latents.shape[2], latents.shape[2] + 1:
        for bins in 1, 2:
            scores[dimension, bins] = score(gpfa_rates(counts, dimension, bins))
            print(f"GPFA, {dimension} latents at {bins * BIN_MS} ms: R² {scores[dimension, bins]:.4f}", flush=True)
    fitted = nlb.fit_counts(counts[:TRAIN], BIN_MS)
    ours = score(fitted.predict(counts[TRAIN:]).main)
    print(f"snn.nlb: R² {ours:.4f}, which is {(1 - ours) / (1 - max(scores.values())):.2f} of the best GPFA's error")
    print(fitted.settings)


def gpfa_rates(counts: np.ndarray, dimension: int, bins: int) -> np.ndarray:
    """The test trials' rates. GPFA's own readout is linear, so it gets a Poisson regression, which is the true link."""
    import neo
    import quantities
    from elephant.gpfa import GPFA

    centres = (np.arange(BINS) + 0.5) * BIN_MS
    trains = [
        [neo.SpikeTrain(centres.repeat(unit), BINS * BIN_MS, "ms") for unit in trial.T] for trial in counts.astype(int)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        gpfa = GPFA(bins * BIN_MS * quantities.ms, dimension, em_max_iters=200).fit(trains[:TRAIN])
        found = gpfa.transform(trains)
    own_centres = centres.reshape(-1, bins).mean(1)
    latents = np.array([[np.interp(centres, own_centres, row) for row in trial] for trial in found]).swapaxes(1, 2)
    train, test = (part.reshape(-1, dimension) for part in np.split(latents, [TRAIN]))
    units = counts[:TRAIN].reshape(-1, UNITS).T.astype(float)
    return np.stack([PoissonRegressor(alpha=1e-5).fit(train, unit).predict(test) for unit in units], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["maze", "human", "lorenz", "oscillators"])
    parser.add_argument("path", nargs="?", help="the data, for maze and human")
    parser.add_argument("--feedback", action=argparse.BooleanOptionalAction, default=True, help="for maze")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    if arguments.case in ("lorenz", "oscillators"):
        generated(lorenz(rng) if arguments.case == "lorenz" else oscillators(rng), rng)
    elif arguments.path is None:
        parser.error(f"{arguments.case} needs the path of its data")
    elif arguments.case == "maze":
        maze(arguments.path, arguments.feedback)
    else:
        human(arguments.path)


if __name__ == "__main__":
    main()
