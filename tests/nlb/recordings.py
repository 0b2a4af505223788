"""A generated NWB session, and the official preparation done the plain way, on a dense table of milliseconds."""

import math
from collections import defaultdict
from dataclasses import dataclass

import h5py
import numpy as np
from scipy.signal import firwin
from scipy.signal.windows import gaussian

IDS = np.array([30, 10, 50, 20, 40])
HELDOUT = np.array([False, False, True, True, False])
HELDIN_THEN_HELDOUT = [1, 0, 4, 3, 2]


@dataclass
class Session:
    spikes: list
    observed: np.ndarray
    trials: dict
    velocity: np.ndarray

    @classmethod
    def generate(cls, seed=0, count=24):
        rng = np.random.default_rng(seed)
        start = 100 + 2400 * np.arange(count) + rng.integers(40, size=count)
        end = int(start[-1]) + 2400
        tp = rng.integers(900, 1450, count)
        tp[2] = 500
        order = np.arange(count)
        times = {
            "start_time": start,
            "move_onset_time": start + 271,
            "go_time": start + 1600,
            "set_time": start + 1600 - tp,
        }
        trials = {name: ms / 1000 for name, ms in times.items()} | {
            "split": np.array(["train", "val", "train", "train", "val", "none"] * (count // 6), "S"),
            "tp": tp,
            "is_outlier": order == 7,
            **dict.fromkeys(("trial_type", "cond_dir", "ts"), order % 2 * 45.0),
            **dict.fromkeys(("trial_version", "ctr_hold_bump", "is_eye"), order // 12),
            **dict.fromkeys(("theta", "is_short"), np.zeros(count)),
        }
        observed = np.stack([start - 20.5, start + 2200.5], 1) / 1000
        spikes = [np.sort(rng.integers(end * 4, size=1500)) / 4000 for _ in IDS]
        velocity = rng.normal(size=(end, 2)).cumsum(0)
        velocity[start[1] + 400 : start[1] + 430] = np.nan
        return cls(spikes, observed, trials, velocity)

    def write(self, path, units=slice(None), behavior=True):
        with h5py.File(path, "w") as file:
            chosen = np.arange(len(IDS))[units]
            file["units/id"], file["units/heldout"] = IDS[chosen], HELDOUT[chosen]
            for name, rows in (
                ("spike_times", [self.spikes[u] for u in chosen]),
                ("obs_intervals", [self.observed] * len(chosen)),
            ):
                file[f"units/{name}"] = np.concatenate(rows)
                file[f"units/{name}_index"] = np.cumsum([len(row) for row in rows]).astype(np.uint16)
            for name, column in self.trials.items():
                file[f"intervals/trials/{name}"] = column
            if behavior:
                hand = file.create_group("processing/behavior/hand_vel")
                hand["data"], hand["timestamps"] = self.velocity[:, ::-1], np.arange(len(self.velocity)) / 1000
                hand.attrs["comments"] = "columns=[y,x]"
                finger = file.create_group("processing/behavior/finger/vel")
                finger["data"], finger["starting_time"] = self.velocity, 0.0
                finger["starting_time"].attrs["rate"] = 1000.0
        return path

    def ms(self, column):
        return np.round(self.trials[column] * 1000).astype(int)

    def binned(self, width, sigma=None):
        """(bin, neuron) counts, smoothed first if `sigma` is given."""
        table = np.full((round(self.observed.max() * 1000) // width * width + width, len(IDS)), np.nan)
        for column, unit in enumerate(HELDIN_THEN_HELDOUT):
            counts = np.bincount(np.round(self.spikes[unit] * 1000, 6).astype(int), minlength=len(table))
            for start, stop in self.observed * 1000:
                stretch = slice(int(np.ceil(start)), int(stop))
                kernel = gaussian(6 * sigma, sigma) if sigma else np.ones(1)
                table[stretch, column] = np.convolve(counts[stretch], kernel / kernel.sum(), "same")
        blocks = table.reshape(-1, width, len(IDS))
        return np.where(np.isnan(blocks[:, 0]), np.nan, np.nansum(blocks, 1))

    def resampled(self, width):
        values = self.velocity[: round(self.observed.max() * 1000)]
        known, grid = ~np.isnan(values[:, 0]), np.arange(len(values))
        filled = [np.interp(grid, grid[known], channel[known]) for channel in values.T]
        filtered = np.stack([np.convolve(channel, firwin(501, 1 / width), "same") for channel in filled], 1)
        return np.where(known[:, None], filtered, np.nan)[::width]


def cut(table, width, start, stop):
    """The rows of `table` whose first millisecond is in `[start, stop)`."""
    labels = np.arange(len(table)) * width
    return table[(labels >= start) & (labels < stop)]


def aligned_mean(table, width, events, before, after):
    """The mean over trials at each distance from the event's bin, cut to the length of one trial."""
    by_distance = defaultdict(list)
    for event in events:
        for row in cut(np.arange(len(table)), width, event + before, event + after):
            by_distance[row - math.ceil(event / width)].append(table[row])
    return np.array([np.mean(by_distance[key], 0) for key in sorted(by_distance)])[: (after - before) // width]
