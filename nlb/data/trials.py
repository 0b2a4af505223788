"""Trials to fit and to evaluate: from the official tensors, or from a lab's own arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snn.errors import SnnError
from snn.nlb.data.datasets import BIN_WIDTHS_MS, CUSTOM, DATASETS, BinnedDataset, Phase
from snn.nlb.data.files import PathLike, Source, load, naming, opened, write_h5
from snn.nlb.scoring.metrics import as_trials, check_counts
from snn.storage import check_format

FORMAT = 1
_KEYS = {
    "heldin": "spikes_heldin",
    "heldout": "spikes_heldout",
    "heldin_forward": "spikes_heldin_forward",
    "heldout_forward": "spikes_heldout_forward",
    "behavior": "behavior",
}


@dataclass(frozen=True)
class Trials:
    """(trial, bin, channel) arrays, with NaN as padding. The timing task's behaviour is (trial, 5)."""

    heldin: np.ndarray
    heldout: np.ndarray | None = None
    heldin_forward: np.ndarray | None = None
    heldout_forward: np.ndarray | None = None
    behavior: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.heldin)

    def __getitem__(self, trials: np.ndarray | slice) -> "Trials":
        return Trials(**{name: array[trials] for name, array in vars(self).items() if array is not None})

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        """The arrays under their official keys."""
        return {f"{split}_{_KEYS[name]}": array for name, array in vars(self).items() if array is not None}

    def join(self, other: "Trials") -> "Trials":
        """These trials, then `other`. What only these have is NaN for the others."""
        joined = {}
        for name, array in vars(self).items():
            if array is not None:
                more = getattr(other, name)
                padding = np.full((len(other), *array.shape[1:]), np.nan, np.float32)
                joined[name] = np.concatenate([array, padding if more is None else more])
        return Trials(**joined)

    def check(self, split: str, like: "Trials") -> None:
        """Refuse arrays that are not counts, or that disagree with each other or with those of `like`."""
        if (self.heldin_forward is None) != (self.heldout_forward is None):
            raise SnnError(f"{split}_spikes_heldin_forward and {split}_spikes_heldout_forward come as a pair")
        for name, array in vars(self).items():
            if array is None:
                continue
            key = f"{split}_{_KEYS[name]}"
            if name != "behavior":
                check_counts(as_trials(array, key), key)
            elif array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or np.isinf(array).any():
                raise SnnError(f"{key}: expected finite numbers or NaN, shaped (trial, bin, channel)")
            timeline = like.heldin_forward if name.endswith("_forward") else like.heldin
            channels = getattr(like, name.removesuffix("_forward"))
            bins, width = (array if timeline is None else timeline).shape[1], (array if channels is None else channels)
            expected = (len(self), bins, width.shape[-1]) if array.ndim == 3 else (len(self), width.shape[-1])
            if array.shape != expected:
                raise SnnError(f"{key} is shaped {array.shape}, but the other arrays call for {expected}")


@dataclass(frozen=True)
class Data:
    """One dataset's trials. `train` is absent from a file of test trials alone."""

    dataset: BinnedDataset
    train: Trials | None
    eval: Trials
    official_target: Mapping[str, Any] | None = None
    """The full target, where the source has more to score against than the trials hold, such as PSTHs."""

    def __post_init__(self) -> None:
        if self.train is not None:
            self.train.check("train", like=self.train)
        self.eval.check("eval", like=self.train or self.eval)

    @property
    def target(self) -> dict[str, Mapping[str, Any]]:
        """What `evaluate` scores against."""
        if self.official_target is not None:
            return {str(self.dataset): self.official_target}
        if self.eval.heldout is None:
            raise SnnError("there is no target: the evaluation trials lack 'eval_spikes_heldout'")
        known = {} if self.train is None or self.train.behavior is None else {"train_behavior": self.train.behavior}
        scored = {key: array for key, array in self.eval.arrays("eval").items() if key != "eval_spikes_heldin"}
        return {str(self.dataset): known | scored}

    def training_trials(self) -> Trials:
        if self.train is None or self.train.heldout is None:
            raise SnnError("fitting needs 'train_spikes_heldin' and 'train_spikes_heldout'")
        return self.train

    def training_spikes(self) -> tuple[np.ndarray, np.ndarray]:
        """The training trials' held-in and held-out counts."""
        trials = self.training_trials()
        assert trials.heldout is not None
        return trials.heldin, trials.heldout

    def folds(self, count: int, seed: int = 0) -> list["Data"]:
        """Cross-validation splits of the training trials alone, for choosing settings."""
        trials = self.training_trials()
        if not 2 <= count <= len(trials):
            raise SnnError(f"{len(trials)} training trials cannot be split into {count} folds")
        fold = np.random.default_rng(seed).permutation(len(trials)) % count
        return [Data(self.dataset, trials[fold != k], trials[fold == k]) for k in range(count)]

    def write(self, path: PathLike) -> None:
        """Write the train and eval input keys to one file, with the dataset and bin width as attributes."""
        arrays = (self.train.arrays("train") if self.train else {}) | self.eval.arrays("eval")
        write_h5(path, arrays, {"snnfuse_format": FORMAT, "group": str(self.dataset)})


def read_data(source: Source, dataset: str | None = None, bin_ms: int | None = None, prefer: Phase = "val") -> Data:
    """Read input tensors under their official keys, or prepare an NWB file or folder.

    The dataset may be left out for a file that `Data.write` made. A benchmark dataset's bin width follows from the
    number of bins, and is 5 ms by default for NWB. `prefer` picks the phase of a folder that holds both.
    """
    if not isinstance(source, Mapping) and Path(source).is_dir():
        return _prepare(source, dataset, bin_ms, prefer)
    with opened(source) as tree:
        if not isinstance(source, Mapping) and ("units" in tree or "session_start_time" in tree):
            return _prepare(source, dataset, bin_ms, prefer)
        with naming("the data" if isinstance(source, Mapping) else source):
            attributes = getattr(tree, "attrs", {})
            check_format("the file", int(attributes.get("snnfuse_format", FORMAT)), FORMAT)
            train = _read_trials(tree, "train") if any(key.startswith("train_spikes") for key in tree) else None
            evaluated = _read_trials(tree, "eval")
            stored = BinnedDataset.parse(attributes["group"]) if "snnfuse_format" in attributes else None
            return Data(_binned_dataset(stored, dataset, bin_ms, evaluated.heldin.shape[1]), train, evaluated)


def _prepare(path: PathLike, dataset: str | None, bin_ms: int | None, prefer: Phase) -> Data:
    from snn.nlb.nwb.preparation import prepare

    return prepare(path, dataset, 5 if bin_ms is None else bin_ms, prefer=prefer)


def _read_trials(tree: Mapping[str, Any], split: str) -> Trials:
    keys = {name: f"{split}_{key}" for name, key in _KEYS.items() if name == "heldin" or f"{split}_{key}" in tree}
    arrays = {name: load(tree, key) for name, key in keys.items()}
    return Trials(**{n: np.asarray(a) if n == "behavior" else as_trials(a, keys[n]) for n, a in arrays.items()})


def _binned_dataset(stored: BinnedDataset | None, dataset: str | None, bin_ms: int | None, bins: int) -> BinnedDataset:
    if stored is not None:
        asked = BinnedDataset(dataset or stored.name, stored.bin_ms if bin_ms is None else bin_ms)
        if asked != stored:
            raise SnnError(f"it holds {stored.name} at {stored.bin_ms} ms, not {asked.name} at {asked.bin_ms} ms")
        return stored
    if dataset is None:
        raise SnnError(f"name its dataset, one of {', '.join(DATASETS)}, or {CUSTOM!r} with a bin width")
    binned = BinnedDataset(dataset, 5 if bin_ms is None else bin_ms)
    if dataset == CUSTOM:
        if bin_ms is None:
            raise SnnError("a custom dataset needs its bin width")
        return binned
    widths = {DATASETS[dataset].bins(width): width for width in BIN_WIDTHS_MS if bin_ms in (None, width)}
    if bins not in widths:
        expected = " or ".join(f"{count} at a bin width of {width} ms" for count, width in widths.items())
        raise SnnError(f"eval_spikes_heldin has {bins} bins, but {dataset} has {expected}")
    return replace(binned, bin_ms=widths[bins])


def _held_out(count: int, fraction: float, rng: np.random.Generator, what: str) -> np.ndarray:
    """A random mask over `count` things that picks `fraction` of them, and leaves at least one on each side."""
    if not 0 < fraction < 1 or count < 2:
        raise SnnError(f"holding out {what} needs two or more and a fraction in (0, 1), got {count} and {fraction}")
    return rng.permutation(count) < min(max(round(fraction * count), 1), count - 1)


def from_arrays(
    spikes: ArrayLike,
    bin_ms: int,
    behavior: ArrayLike | None = None,
    *,
    forward_bins: int = 0,
    heldout_fraction: float = 0.25,
    eval_fraction: float = 0.25,
    seed: int = 0,
) -> Data:
    """Split a lab's own (trial, bin, neuron) counts into held-in and held-out neurons, and train and eval trials.

    The last `forward_bins` bins become the forward window. `behavior` is (trial, bin, channel), with any lag already
    applied. Neurons and trials keep their order within each set; `split_masks` tells which went where.
    """
    counts = as_trials(spikes, "spikes")
    check_counts(counts, "spikes")
    bins = counts.shape[1] - forward_bins
    if not 0 <= forward_bins < counts.shape[1]:
        raise SnnError(f"forward_bins must be from 0 to {counts.shape[1] - 1}, got {forward_bins}")
    if behavior is not None:
        behavior = as_trials(behavior, "behavior")
        if len(behavior) != len(counts) or behavior.shape[1] not in (bins, counts.shape[1]):
            raise SnnError(f"behavior is shaped {behavior.shape}, but spikes {counts.shape}")
        behavior = behavior[:, :bins]
    evaluated, out = split_masks(len(counts), counts.shape[2], heldout_fraction, eval_fraction, seed)
    trials = Trials(counts[:, :bins, ~out], counts[:, :bins, out], behavior=behavior)
    if forward_bins:
        trials = replace(trials, heldin_forward=counts[:, bins:, ~out], heldout_forward=counts[:, bins:, out])
    return Data(BinnedDataset(CUSTOM, bin_ms), trials[~evaluated], trials[evaluated])


def split_masks(
    trials: int, neurons: int, heldout_fraction: float = 0.25, eval_fraction: float = 0.25, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The evaluation trials and the held-out neurons that `from_arrays` picks, as boolean masks."""
    for_trials, for_neurons = np.random.default_rng(seed).spawn(2)
    return _held_out(trials, eval_fraction, for_trials, "trials"), _held_out(
        neurons, heldout_fraction, for_neurons, "neurons"
    )
