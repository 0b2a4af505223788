"""What a caller says about data. Bindings are plain records: they are checked when they meet a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class DenseArrayBinding:
    """A (time, batch, ...) array for one input. `source` is provenance, and must be JSON-serialisable."""

    input_id: str
    value: Tensor
    source: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class EventStreamBinding:
    """Spikes for one input, as zero-based coordinates ordered by step, then batch, then channel."""

    input_id: str
    steps: Tensor
    batches: Tensor
    channels: Tensor
    steps_count: int
    batch_size: int
    source: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PoissonInputBinding:
    """Seeded Poisson spikes at one rate or, if `categorical`, at a rate drawn from `rates_hz` for each presentation."""

    input_id: str
    steps_count: int
    batch_size: int
    rates_hz: tuple[float, ...]
    seed: int
    categorical: bool = False


@dataclass(frozen=True, eq=False)
class TargetArrayBinding:
    """The values of one training target."""

    target_id: str
    value: Tensor
    source: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DatasetEncoder:
    """How a snapshot's samples become input.

    Args:
        kind: rate_poisson, prebinned_spikes, event_bin, latency, event_count, prebinned_counts or continuous.
        duration_ms: The length of a presentation, a whole number of steps, where the data does not fix it.
        max_rate_hz: The rate of a feature of 1, for rate_poisson.
        seed: The seed of rate_poisson.
    """

    kind: str
    duration_ms: float | None = None
    max_rate_hz: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class DatasetSnapshotBinding:
    """An NPZ file of samples for one input, with its identity, encoder and selection.

    Args:
        target_id: The training target that the labels become.
        label_key: The array of integer labels; None for a snapshot without any.
        sample_cap: How many samples to keep, after the shuffle.
        sample_targets: Further targets, as target id -> key of a (samples, ...) array.
        step_targets: Further targets, as target id -> key of a (time, samples, ...) array.
        mask_key: A (time, samples) array of valid steps. It feeds the graph's mask input, if there is one.
        time_shift_ms: In training, move each sample by up to this much, either way.
        channel_dropout: In training, the chance that a channel is silent for a whole sample.
        augmentation_seed: The seed of those two.
    """

    path: str | Path
    input_id: str
    dataset_id: str
    split: str
    encoder: DatasetEncoder
    target_id: str | None = None
    feature_key: str = "features"
    label_key: str | None = "labels"
    sample_cap: int | None = None
    shuffle: bool = False
    order_seed: int = 0
    sample_targets: dict[str, str] = field(default_factory=dict)
    step_targets: dict[str, str] = field(default_factory=dict)
    mask_key: str | None = None
    time_shift_ms: float = 0.0
    channel_dropout: float = 0.0
    augmentation_seed: int = 0


@dataclass(frozen=True, eq=False)
class ResolvedDenseInputs:
    """Checked tensors by input id (masks as bool, all else as float32), and the protocol that describes them."""

    tensors: dict[str, Tensor]
    protocol: dict[str, Any]
