"""From DANDI's NWB files to the benchmark's tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.data.datasets import DATASETS, FORWARD_MS, BinnedDataset, Dataset, Phase
from snn.nlb.data.files import PathLike, naming, ragged
from snn.nlb.data.trials import Data, Trials
from snn.nlb.nwb.psth import build_psth
from snn.nlb.nwb.session import Session, Units, open_session, session_files
from snn.nlb.nwb.windows import Windows, scored_windows, select

_SPLITS = {"val": (("train",), ("val",)), "test": (("train", "val"), ("test",))}
_TIMING_COLUMNS = ("is_eye", "theta", "is_short", "ts", "tp")


def prepare(
    path: PathLike, dataset: str | None = None, bin_ms: int = 5, phase: Phase | None = None, prefer: Phase = "val"
) -> Data:
    """Cut an NWB file, or a folder of them, into trials by the official rules.

    The phase "val" fits on the train split and evaluates the val split; "test" fits on both and evaluates the test
    split. The default is the phase whose trials the files hold, and `prefer` if they hold both. Held-out test spikes
    are not in the public files, so their test phase has no target.
    """
    files = session_files(path)
    if dataset is None:
        raise SnnError(f"{path}: name its dataset, one of {', '.join(DATASETS)}")
    binned = BinnedDataset(dataset, bin_ms)
    if dataset not in DATASETS:
        raise SnnError(f"NWB files are prepared for {', '.join(DATASETS)}; give other trials to from_arrays")
    if phase is not None and phase not in _SPLITS:
        raise SnnError(f"phase must be 'val' or 'test', got {phase!r}")
    spec = DATASETS[dataset]
    with open_session(files) as session, naming(path):
        phase = phase or (prefer if prefer in session.split else "val" if "val" in session.split else "test")
        train, evaluated = (_Cut(session, spec, bin_ms, *select(session, spec, s, bin_ms)) for s in _SPLITS[phase])
        if not len(evaluated.rows):
            raise SnnError(
                f"no trial has split {phase!r} and a {spec.event}; the splits are {set(session.split.tolist())}"
            )
        series = session.behavior(spec.behavior, bin_ms) if spec.behavior and len(train.rows) else None
        fitted = train.trials(series, spec.inputs_overlap) if len(train.rows) else None
        inputs = evaluated.spikes(session.heldin, evaluated.windows(spec.inputs_overlap))
        if fitted is None or not session.heldout.observed.covers(evaluated.first * bin_ms).any():
            return Data(binned, fitted, Trials(inputs))
        trials = evaluated.trials(series, spec.inputs_overlap)
        return Data(binned, fitted, trials, _target(train, evaluated, trials, series))


@dataclass(frozen=True)
class _Cut:
    """Some rows of the trials table, as windows on the recording."""

    session: Session
    dataset: Dataset
    bin_ms: int
    rows: np.ndarray
    jitter: np.ndarray

    def windows(self, overlap: bool, lag: int = 0) -> Windows:
        event = self.session.times(self.dataset.event)[self.rows] + self.jitter * self.bin_ms + lag
        return Windows.between(event + self.dataset.window[0], event + self.dataset.window[1], self.bin_ms, overlap)

    @cached_property
    def first(self) -> np.ndarray:
        return self.windows(overlap=True).first

    @property
    def bins(self) -> int:
        return self.dataset.bins(self.bin_ms)

    def spikes(self, units: Units, windows: Windows) -> np.ndarray:
        counts = units.counts(self.first, self.bins, self.bin_ms)
        counts[windows.outside(self.first, self.bins)] = np.nan
        return counts

    def behavior(self, series: np.ndarray | None, overlap: bool) -> np.ndarray:
        if series is None:
            columns = np.stack([self.session.column(name)[self.rows] for name in _TIMING_COLUMNS], 1)
            columns[self.session.column("is_outlier")[self.rows] != 0] = np.nan
            return columns.astype(np.float32)
        windows = self.windows(overlap, self.dataset.lag)
        index = windows.first[:, None] + np.arange(self.bins)
        values = series.take(index, axis=0, mode="clip").astype(np.float32)
        values[windows.outside(windows.first, self.bins) | (index < 0) | (index >= len(series))] = np.nan
        return values

    def trials(self, series: np.ndarray | None, overlap: bool) -> Trials:
        sets = self.session.heldin, self.session.heldout
        heldin, heldout = (self.spikes(units, self.windows(overlap)) for units in sets)
        ahead = (units.counts(self.first + self.bins, FORWARD_MS // self.bin_ms, self.bin_ms) for units in sets)
        return Trials(heldin, heldout, next(ahead), next(ahead), self.behavior(series, overlap))


def _target(train: _Cut, evaluated: _Cut, trials: Trials, series: np.ndarray | None) -> dict[str, Any]:
    session, dataset, bin_ms = train.session, train.dataset, train.bin_ms
    scored = scored_windows(session, dataset, evaluated.rows, bin_ms, dataset.targets_overlap)
    target: dict[str, Any] = {
        "eval_spikes_heldout": evaluated.spikes(session.heldout, scored),
        "eval_spikes_heldin_forward": trials.heldin_forward,
        "eval_spikes_heldout_forward": trials.heldout_forward,
    }
    members: list[np.ndarray] = []
    if dataset.conditions:
        psth, members = build_psth(session, dataset, np.union1d(train.rows, evaluated.rows), bin_ms)
        target |= {"psth": psth} if members else {}
    for split, cut in (("train", train), ("eval", evaluated)):
        target[f"{split}_behavior"] = cut.behavior(series, dataset.targets_overlap)
        if dataset.decode_by:
            target[f"{split}_decode_mask"] = session.column(dataset.decode_by)[cut.rows, None] == np.array([0, 1])
        if members:
            target[f"{split}_cond_idx"] = ragged(np.flatnonzero(np.isin(cut.rows, own)) for own in members)
        if members and dataset.timing:
            target[f"{split}_jitter"] = cut.jitter
    return target
