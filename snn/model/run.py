"""What a call of a model returns."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from snn.model.spike_times import SpikeTimes
from snn.model.state import State
from snn.model.weight_samples import WeightSamples


@dataclass(frozen=True, eq=False)
class Run:
    """What a call returns. Gradients flow from all of it."""

    outputs: dict[str, Tensor]
    recordings: dict[str, Tensor]
    state: State
    counts: dict[str, Tensor]
    """Each cell's number of spikes, shaped (batch, *cells), for the populations in `count`."""
    spike_times: dict[str, SpikeTimes] = field(default_factory=dict)
    """For the populations in `spike_times`. They carry no gradient."""
    weights: dict[str, WeightSamples] = field(default_factory=dict)
    """With `weights_every`, those of the plastic projections over time, by the id of the parameter."""


torch.export.register_dataclass(Run, serialized_type_name="snn.Run")
