"""Dataset snapshots: one NPZ file, checked once and encoded a batch at a time."""

import copy
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph, Input
from snn.graph.codec import stored_fields
from snn.inputs import checks
from snn.inputs.augment import Augmentation
from snn.inputs.bindings import DatasetEncoder, DatasetSnapshotBinding, ResolvedDenseInputs, TargetArrayBinding
from snn.inputs.binning import EventBin, EventCount
from snn.inputs.encoders import (
    Continuous,
    Encoder,
    Latency,
    PrebinnedCounts,
    PrebinnedSpikes,
    RatePoisson,
    Request,
    check_time_major,
)
from snn.inputs.protocol import file_source, input_row, make_protocol
from snn.inputs.resolve import BoundInputs, check_dense_size
from snn.inputs.streams import Value, in_shape, shifted, whole_tensor
from snn.inputs.targets import Target, snapshot_targets, target_row
from snn.inputs.transfer import send
from snn.settings import flag
from snn.storage import array_names, check_format, read_arrays, write_arrays

ENCODERS: dict[str, type[Encoder]] = {
    "rate_poisson": RatePoisson,
    "prebinned_spikes": PrebinnedSpikes,
    "event_bin": EventBin,
    "latency": Latency,
    "event_count": EventCount,
    "prebinned_counts": PrebinnedCounts,
    "continuous": Continuous,
}
SNAPSHOT_FORMAT = 1
_FORMAT_KEY = "snnfuse_format"
# A batch with up to this many (step, sample, channel) cells is drawn once and held; a larger one, window by window.
_EAGER_CELLS = 2**25


@dataclass(frozen=True, eq=False)
class Batch:
    """Some samples of a snapshot. `inputs` are ready for `snn.Model`; per-step targets are (time, batch, ...)."""

    inputs: dict[str, Value]
    targets: dict[str, Tensor]
    indices: Tensor
    """The samples' indices in the file, on the CPU."""
    mask: Tensor | None = None
    """The (time, batch) valid steps, if the snapshot has them."""

    def to(self, device: torch.device | str) -> "Batch":
        """Move to `device`, where the samples are encoded and augmented. A large batch stays a stream."""

        def place(value: Value) -> Value:
            if isinstance(value, Tensor):
                return send(value, device)
            return whole_tensor(value, device) if math.prod(value.shape) <= _EAGER_CELLS else value

        return replace(
            self,
            inputs={name: place(value) for name, value in self.inputs.items()},
            targets={name: send(value, device) for name, value in self.targets.items()},
            mask=None if self.mask is None else send(self.mask, device),
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The selected samples of a checked snapshot. Make one with `open_snapshot`."""

    inputs: dict[str, Input]
    dt_ms: float
    binding: DatasetSnapshotBinding
    source: dict[str, Any]
    sample_count: int
    selected: np.ndarray
    encoder: Encoder
    targets: dict[str, Target]
    mask: np.ndarray | None
    augmentation: Augmentation | None

    def __len__(self) -> int:
        return len(self.selected)

    @property
    def steps(self) -> int:
        return self.encoder.steps

    def batch(self, positions: Sequence[int] | np.ndarray | Tensor, *, epoch: int = 0, augment: bool = False) -> Batch:
        """Encode the samples at `positions` of the selection. A sample's input never depends on the others."""
        samples, epoch = self.selected[np.asarray(positions)], checks.whole("epoch", epoch)
        value = self.encoder.encode(samples, epoch)
        mask = None if self.mask is None else torch.from_numpy(self.mask.take(samples, axis=1))
        targets = {name: target.take(samples) for name, target in self.targets.items()}
        if augment and self.augmentation:
            shifts = self.augmentation.shifts(samples, epoch, None if mask is None else mask.numpy())
            value = self.augmentation.apply(value, samples, epoch, shifts)
            if self.augmentation.max_shift_steps:
                per_step = [name for name, target in self.targets.items() if target.sample_axis == 1]
                targets |= {name: shifted(targets[name], torch.from_numpy(shifts)) for name in per_step}
                mask = None if mask is None else shifted(mask, torch.from_numpy(shifts))
        inputs: dict[str, Value] = {} if mask is None else dict.fromkeys(self.inputs, mask)
        inputs[self.binding.input_id] = in_shape(value, self.inputs[self.binding.input_id].signal.cell_shape)
        return Batch(inputs, targets, torch.from_numpy(samples), mask)

    def target_source(self, target_id: str) -> dict[str, Any]:
        return copy.deepcopy({**self.source, "array": self.targets[target_id].key})

    def protocol(
        self, seed: int = 0, metadata: Mapping[str, Any] | None = None, batch_size: int | None = None
    ) -> dict[str, Any]:
        """The execution protocol of a run over the selection, with the caller's own `metadata`."""
        binding, settings, count = self.binding, self.binding.encoder, len(self)
        rows = [
            input_row(i, "dense_array", (self.steps, count, *map(int, i.shape[2:])), source=copy.deepcopy(self.source))
            for i in self.inputs.values()
        ]
        dataset = {
            "identity": binding.dataset_id,
            "split": binding.split,
            "sample_cap": count,
            "batch_size": min(batch_size or count, count),
            "shuffle": bool(binding.shuffle),
        }
        record = make_protocol(self.dt_ms, "dataset_snapshot", rows, (self.steps, count), seed, metadata, dataset)
        record["seeds"]["dataset_order"] = int(binding.order_seed)
        record["seeds"]["encoder"] = int(settings.seed) if "seed" in self.encoder.takes else None
        duration = None if settings.duration_ms is None else float(settings.duration_ms)
        record["dataset_binding"] = {
            "source": copy.deepcopy(self.source),
            "sample_count": self.sample_count,
            "selected_indices": self.selected.tolist(),
            "order_seed": int(binding.order_seed),
            "encoder": {"kind": settings.kind, "duration_ms": duration, "seed": int(settings.seed)}
            | dict(self.encoder.facts),
            "target_id": binding.target_id,
            **({"augmentation": stored_fields(self.augmentation, "augmentation")} if self.augmentation else {}),
        }
        if self.targets:
            record["targets"] = [
                target_row(name, target.shape(count), target.dtype, self.target_source(name))
                for name, target in sorted(self.targets.items())
            ]
        return record


def _encoder_type(settings: DatasetEncoder) -> type[Encoder]:
    if not isinstance(settings, DatasetEncoder) or settings.kind not in ENCODERS:
        raise SnnError(f"the encoder must be a DatasetEncoder of a kind in {list(ENCODERS)}, got {settings!r}")
    kind = ENCODERS[settings.kind]
    for name, default in (("duration_ms", None), ("max_rate_hz", None), ("seed", 0)):
        if name not in kind.takes and getattr(settings, name) != default:
            raise SnnError(f"the {settings.kind} encoder takes no {name}, got {getattr(settings, name)!r}")
    return kind


def _check_graph(graph: Graph, binding: DatasetSnapshotBinding, kind: type[Encoder]) -> tuple[int, ...]:
    """The shape of the channels of the input, having checked that the snapshot covers the whole graph."""
    masks = [i.id for i in graph.inputs.values() if i.signal_type == "mask" and i.id != binding.input_id]
    if {binding.input_id, *(masks if binding.mask_key else ())} != set(graph.inputs):
        raise SnnError(
            f"a snapshot feeds a single input (and masks, given mask_key): it is bound to {binding.input_id!r}, "
            f"and the graph has the inputs {sorted(graph.inputs)}"
        )
    declared = graph.inputs[binding.input_id]
    if declared.signal_type not in kind.signal_types:
        raise SnnError(
            f"input {declared.id!r}: the {binding.encoder.kind} encoder needs the signal type "
            f"{' or '.join(map(repr, kind.signal_types))}, but the graph declares {declared.signal_type!r}"
        )
    return declared.signal.cell_shape


def _as_rows(what: str, features: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    """The features for an input with several axes, which they may have too, with one axis of channels."""
    axes, width = len(channels), math.prod(channels)
    if features.ndim > axes and features.shape[-axes:] == channels:
        return features.reshape(*features.shape[:-axes], width)
    if features.shape[-1:] != (width,):
        expected = f"the input's shape {channels}, or in its {width} channels as one axis"
        raise SnnError(f"the features of {what} must end in {expected}; got shape {features.shape}")
    return features


def _sample_count(what: str, arrays: Mapping[str, np.ndarray], binding: DatasetSnapshotBinding) -> int:
    """The labels give the count. Without them, the features or the last event's sample do."""
    if binding.label_key is not None:
        labels = arrays["labels"]
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size:
            raise SnnError(
                f"the labels {binding.label_key!r} of {what} must be a non-empty, one-dimensional integer array, "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        return len(labels)
    if "features" in arrays:
        count = arrays["features"].shape[-2] if arrays["features"].ndim > 1 else 0
    else:
        count = int(checks.coordinates(f"event_sample of {what}", arrays["sample"], 2**62).max(initial=-1)) + 1
    return checks.whole(f"the number of samples in {what}", count, 1, 10**8)


def _select(binding: DatasetSnapshotBinding, what: str, total: int) -> np.ndarray:
    cap = total if binding.sample_cap is None else checks.whole(f"sample_cap for {what}", binding.sample_cap, 1, total)
    generator = torch.Generator().manual_seed(checks.whole("order_seed", binding.order_seed))
    shuffle = flag(binding.shuffle, f"shuffle for {what}")
    order = torch.randperm(total, generator=generator, device="cpu").numpy() if shuffle else np.arange(total)
    return order[:cap]


def open_snapshot(graph: Graph, binding: DatasetSnapshotBinding) -> Snapshot:
    """Read and check a snapshot against a graph, without encoding it."""
    if not isinstance(binding, DatasetSnapshotBinding):
        raise SnnError(f"expected a DatasetSnapshotBinding, got {type(binding).__name__}")
    graph, path, what = checks.as_graph(graph), binding.path, f"snapshot {binding.path}"
    for name in ("dataset_id", "split"):
        if not isinstance(text := getattr(binding, name), str) or not text.strip():
            raise SnnError(f"{what} needs a non-empty {name}, got {text!r}")
    if Path(path).suffix.lower() != ".npz":
        raise SnnError(f"{what} must be an .npz file")
    kind = _encoder_type(binding.encoder)
    channels = _check_graph(graph, binding, kind)
    if _FORMAT_KEY in array_names(path):
        version = checks.whole(f"the format of {what}", read_arrays(path, [_FORMAT_KEY])[_FORMAT_KEY])
        check_format(what, version, SNAPSHOT_FORMAT)

    optional = {"labels": binding.label_key, "mask": binding.mask_key}
    keys = kind.keys(binding.feature_key) | {role: key for role, key in optional.items() if key is not None}
    target_keys = {f"target:{name}": key for name, key in {**binding.sample_targets, **binding.step_targets}.items()}
    with ThreadPoolExecutor(1) as pool:  # hashing takes about as long as reading and checking
        source = pool.submit(file_source, path, "dataset_snapshot")
        stored = read_arrays(path, (keys | target_keys).values())
        stored = {key: checks.as_array(f"array {key!r} of {what}", array) for key, array in stored.items()}
        arrays = {role: stored[key] for role, key in (keys | target_keys).items()}
        if "features" in arrays and len(channels) > 1:
            arrays["features"] = _as_rows(what, arrays["features"], channels)
        total = _sample_count(what, arrays, binding)
        selected = _select(binding, what, total)
        encoder = kind(Request(binding.encoder, what, graph.dt_ms, math.prod(channels), total, selected), arrays)

    mask = arrays.get("mask")
    if mask is not None:
        name = f"the mask {binding.mask_key!r} of {what}"
        check_time_major(name, mask, (encoder.steps, total))
        if mask.ndim != 2:
            raise SnnError(f"{name} must have shape (time, samples), got {mask.shape}")
        mask = checks.binary(name, mask)
        if (empty := selected[mask.sum(axis=0)[selected] == 0]).size:
            raise SnnError(f"{name} leaves sample {empty[0]} with no valid step")
    targets = snapshot_targets(binding, stored, (encoder.steps, total), mask)
    augmentation = Augmentation.of(binding, graph.dt_ms, encoder.steps)
    record = {**source.result(), "arrays": keys}
    return Snapshot(
        dict(graph.inputs), graph.dt_ms, binding, record, total, selected, encoder, targets, mask, augmentation
    )


def resolve_dataset_snapshot_binding(
    graph: Graph, binding: DatasetSnapshotBinding, device: torch.device | str = "cpu", execution_seed: int = 0
) -> tuple[ResolvedDenseInputs, tuple[TargetArrayBinding, ...]]:
    """The whole selection as dense tensors, with its targets. The spikes are those of epoch 0 and of `snn.simulate`."""
    snapshot = open_snapshot(graph, binding)
    protocol = snapshot.protocol(execution_seed)
    for row in protocol["inputs"]:
        check_dense_size(row["input_id"], tuple(row["shape"]))
    batch = snapshot.batch(np.arange(len(snapshot)))
    targets = (TargetArrayBinding(k, v.to(device), snapshot.target_source(k)) for k, v in batch.targets.items())
    return BoundInputs(batch.inputs, protocol).dense(device), tuple(targets)


def write_snapshot(path: str | Path, **arrays: Any) -> None:
    """Write arrays or tensors as a snapshot, atomically. Equal arrays give an equal digest."""
    if Path(path).suffix.lower() != ".npz":
        raise SnnError(f"snapshot {path} must be an .npz file")
    stored = {k: checks.as_array(f"array {k!r}", v) if isinstance(v, Tensor) else v for k, v in arrays.items()}
    write_arrays(path, {**stored, _FORMAT_KEY: SNAPSHOT_FORMAT})
