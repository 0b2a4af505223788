"""Labelled samples, their stratified splits, and the folder of snapshots that holds them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from snn.errors import SnnError
from snn.inputs import write_snapshot
from snn.storage import PROVENANCE_FILE, OutputFolder, array_names, provenance, read_json, write_json
from snn.storage.files import PathLike

SPLITS = ("train", "validation", "test")
_LAYOUTS = (
    ("labels", "features", "snnfuse_format"),
    ("labels", "event_sample", "event_channel", "event_time_ms", "snnfuse_format"),
)
"""The keys of the snapshots that release 0.1 converted, in their order in the file."""


@dataclass(frozen=True)
class Features:
    """One row of `features` a sample, or one (time, channels) sequence."""

    labels: np.ndarray
    features: np.ndarray

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.labels[indices], self.features[indices])

    def arrays(self) -> dict[str, np.ndarray]:
        time_first = self.features.swapaxes(0, 1) if self.features.ndim == 3 else self.features
        return {"labels": self.labels, "features": time_first}


@dataclass(frozen=True)
class PaddedSequences:
    """One (time, channels) sequence a sample, with zeros after its length. The snapshot's mask has the key "valid"."""

    labels: np.ndarray
    features: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, sequences: Sequence[np.ndarray], steps: int) -> Self:
        """Pad each sequence to `steps`."""
        features = np.stack([np.pad(sequence, ((0, steps - len(sequence)), (0, 0))) for sequence in sequences])
        return cls(labels, features, np.array([len(sequence) for sequence in sequences]))

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.labels[indices], self.features[indices], self.lengths[indices])

    def arrays(self) -> dict[str, np.ndarray]:
        valid = np.arange(self.features.shape[1])[:, None] < self.lengths
        return {**Features(self.labels, self.features).arrays(), "valid": valid}


@dataclass(frozen=True)
class Events:
    """One array of times (ms) and one of channels a sample."""

    labels: np.ndarray
    times: Sequence[np.ndarray]
    channels: Sequence[np.ndarray]

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.labels[indices], [self.times[i] for i in indices], [self.channels[i] for i in indices])

    def arrays(self) -> dict[str, np.ndarray]:
        counts = [len(times) for times in self.times]
        return {
            "labels": self.labels,
            "event_sample": np.repeat(np.arange(len(counts), dtype=np.int32), counts),
            "event_channel": np.concatenate(self.channels),
            "event_time_ms": np.concatenate(self.times),
        }


Splits = Mapping[str, Features | PaddedSequences | Events]


def integer_labels(labels: np.ndarray, samples: int, source: object) -> np.ndarray:
    """`labels` as int64, given one whole number of 0 or more a sample."""
    if labels.shape not in ((samples,), (samples, 1)) or not samples:
        raise SnnError(f"{source}: expected one label for each of {samples} samples, got shape {labels.shape}")
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels % 1).any() or labels.min() < 0:
        raise SnnError(f"{source}: labels must be whole numbers from 0; got {labels.dtype} like {labels.flat[0]}")
    return labels.reshape(samples).astype(np.int64)


def write_splits(
    splits: Splits,
    out_dir: PathLike,
    *,
    validation_fraction: float = 0.1,
    test_fraction: float = 0.2,
    seed: int = 0,
    overwrite: bool = False,
    check: Callable[[Path], None] | None = None,
    sources: Iterable[PathLike] = (),
) -> dict[str, int]:
    """Write `train.npz`, `validation.npz` and `test.npz`, and return their sample counts.

    A split that the source lacks is drawn from `train`, class by class: first the test fraction, then the validation
    fraction of what is left. A fraction of 0 leaves that file out. `check` is given a folder with the new
    snapshots before they are put in place, and refuses them by raising an error. `provenance.json` gets the digests
    of the snapshots, and of those `sources` that are files.
    """
    parts = dict(splits)
    generator = np.random.default_rng(seed)
    for name, fraction in (("test", test_fraction), ("validation", validation_fraction)):
        if not 0 <= fraction < 1:
            raise SnnError(f"the {name} fraction must be at least 0 and below 1; got {fraction}")
        if "train" in parts and name not in parts and fraction:
            whole = parts["train"]
            held = _stratified(whole.labels, fraction, generator)
            if held.all() or not held.any():
                raise SnnError(f"{len(held)} samples are too few for a {name} fraction of {fraction}; 0 skips it")
            parts["train"], parts[name] = whole.take(np.flatnonzero(~held)), whole.take(np.flatnonzero(held))
    read = {f"source {number}": source for number, source in enumerate(sources, 1) if Path(source).is_file()}
    with splits_folder(out_dir, overwrite=overwrite, sources=read.values()) as folder, folder.writing() as draft:
        written = {name: snapshot_path(draft, name) for name in SPLITS if name in parts}
        for name, path in written.items():
            write_snapshot(path, **parts[name].arrays())
        if check is not None:
            check(draft)
        write_json(draft / PROVENANCE_FILE, {"provenance": provenance(seeds={"split": seed}, data=read | written)})
    return {name: len(parts[name].labels) for name in SPLITS if name in parts}


def splits_folder(out_dir: PathLike, *, overwrite: bool, sources: Iterable[PathLike] = ()) -> OutputFolder:
    """The claim on a folder of snapshots.

    It covers all three splits, even if fewer are written, because an older one could share samples with the new ones.
    `train.npz` arrives last, so training never finds it without the others.
    """
    names = [PROVENANCE_FILE, *(snapshot_path("", split).name for split in reversed(SPLITS))]
    return OutputFolder(out_dir, names, overwrite=overwrite, sources=sources, recognise=_has_converted_layout)


def _has_converted_layout(file: Path) -> bool:
    if file.name != PROVENANCE_FILE:
        return array_names(file) in _LAYOUTS
    match read_json(file):
        case {"provenance": {"versions": {"snnfuse": _}, "seeds": {"split": _}}}:
            return True
    return False


def snapshot_path(folder: PathLike, split: str) -> Path:
    return Path(folder, f"{split}.npz")


def _stratified(labels: np.ndarray, fraction: float, generator: np.random.Generator) -> np.ndarray:
    """A mask of evenly spaced picks from the samples, sorted by label and shuffled within each."""
    order = np.lexsort((generator.random(len(labels)), labels))
    held = np.zeros(len(labels), dtype=bool)
    count = round(fraction * len(labels))
    held[order[(2 * np.arange(count) + 1) * len(labels) // max(1, 2 * count)]] = True
    return held
